// Each member's frame, and its rows packed for the float32 product.
//
// |a|² + |b|² - 2 a·b keeps its digits only if a and b are not much longer than a - b. So a row is
// packed as (row - centre) scale, where the centre is a median of nine rows and the scale is a
// power of two near 1/sigma. A block packs one strip, a tile at a time, or surveys one member,
// which is to find its unit, and its typical value or its centre.
#pragma once

#include "../shared/digits.h"
#include "launcher.h"
#include "product.h"

namespace hsic::gpu {

template <class T>
struct Unit {
  T scale;
  double to_s;  // Turns a squared distance in this unit into s = |a - b|² / sigma².

  static HSIC_DEVICE Unit of(double sigma) {
    // float64 scales its numbers before it subtracts them, so there they must not overflow.
    constexpr int kRange = kSingle<T> ? 126 : 600;
    if (kSingle<T>) sigma = at_least(sigma, 0x1p-126);
    const double scale = power_of_two(-at_least(at_most(exponent_of(sigma), kRange), -kRange));
    return {T(scale), 1 / (sigma * scale) / (sigma * scale)};
  }
};

// Squared distances are cut off here, where every kernel and its slope have long since vanished.
template <class T>
constexpr T kFarthest = T(kSingle<T> ? 0x1p120 : 0x1p1000);

// What the survey finds of one member: its unit in each type, and its kernel's typical value.
struct Frame {
  Unit<float> narrow;
  Unit<double> wide;
  // Centring removes any constant. Taking this one off the kernel first, and 1 too if `less_one`,
  // leaves the digits that centring would cancel.
  double typical;
  bool less_one;

  template <class T>
  HSIC_DEVICE Unit<T> unit() const {
    if constexpr (kSingle<T>) {
      return narrow;
    } else {
      return wide;
    }
  }
};

// An input, and what its survey finds. Unless `centred`, the kernel's values are left as they are.
struct Framed {
  Input input;
  bool centred;
  Frame* frames;
  double* centres;  // (count, d), for the linear kernel.

  static Framed of(const Input& input, bool centred, Launcher& launcher) {
    const Index count = input.kernel.given() ? 0 : input.count;
    return {input, centred, launcher.take<Frame>(count),
            launcher.take<double>(input.radial() ? 0 : count * input.d)};
  }

  template <class Stored>
  HSIC_DEVICE auto centre(const Stored* data, Index member, Index col) const {
    const auto median =
        ninther([&](int i) { return widen(data[input.at(member, sample_row(i, input.n), col)]); });
    return (centred || input.radial()) && median * 0 == 0 ? median : 0;
  }
};

// Room for the strips of one region, for a batch of members. Any part may be null.
struct Packed {
  Vec<float>* columns;  // For each strip, a line for each column, padded to whole steps.
  float* norms;
  float* rows;  // For each strip, its rows, padded to whole tiles.
  Batch members;

  static Index strip_bytes(const Input& x, bool columns, bool rows) {
    return 4 * kSide<float> * (columns * (depth(x) + 1) + rows * width(x));
  }
  static Packed take(const Input& x, Index strips, bool columns, bool rows, Launcher& launcher) {
    return {launcher.take<Vec<float>>(columns * strips * depth(x) * kChunks),
            launcher.take<float>(columns * strips * kSide<float>),
            launcher.take<float>(rows * strips * kSide<float> * width(x)),
            {}};
  }

  static HSIC_INLINE Index depth(const Input& x) { return round_up(x.d, kStep); }
  static HSIC_INLINE Index width(const Input& x) { return round_up(x.d, kSide<float>); }
  HSIC_DEVICE Index place(const Region& region, Index member, int strip) const {
    return (member - members.first) * region.slots() + region.slot(strip);
  }
};

struct Prepare {
  static constexpr int kResident = 4;
  union Shared {
    Tile<float> tile;
    BlockSums<9> sums;
  };

  // One operand's tasks. Its surveys come first.
  struct Part {
    Framed x;
    Packed packed;
    Index surveys, strips;
  };

  Part parts[2];
  Region region;
  Float64Flags flags;  // The first launch of a call clears them.

  HSIC_DEVICE void operator()(Index task, Shared& shared) const {
    if (task == 0 && thread() == 0 && flags.any) *flags.any = 0;
    if (task == 0 && thread() == 0 && flags.gradients) *flags.gradients = 0;
    const Index first = parts[0].surveys + parts[0].strips;
    const Part& part = parts[task >= first];
    if (task >= first) task -= first;
    with_type(part.x.input.type, part.x.input.data, [&](const auto* data) {
      if (task < part.surveys) return survey(part.x, data, task, shared.sums);
      pack(part, data, task - part.surveys, shared.tile);
    });
  }

 private:
  // A coordinate is cut off here, so that no sum of squares overflows. Two rows that are both cut
  // off look close, and get measured directly.
  static constexpr float kFar = 0x1p48f;

  template <class Stored>
  static HSIC_DEVICE void survey(const Framed& x, const Stored* data, Index member,
                                 BlockSums<9>& sums) {
    const Input& input = x.input;
    const double sigma = input.bandwidth(member);
    Frame frame{Unit<float>::of(sigma), Unit<double>::of(sigma), 0, false};
    if (!input.radial()) {
      for (Index col = thread(); col < input.d; col += kThreads)
        x.centres[member * input.d + col] = x.centre(data, member, col);
    } else if (x.centred) {
      double distances[9] = {};
#pragma unroll 1
      for (Index col = thread(); col < input.d; col += kThreads) {
        double samples[9];
        HSIC_UNROLL
        for (int i = 0; i < 9; ++i)
          samples[i] = widen(data[input.at(member, sample_row(i, input.n), col)]);
        HSIC_UNROLL
        for (int i = 0; i < 9; ++i) {
          const double gap = (samples[i] - samples[(i + 4) % 9]) * frame.wide.scale;
          distances[i] += gap * gap;
        }
      }
      sums.add_up(distances);
      const double distance = ninther([&](int i) { return distances[i]; });
      const double s = at_most(distance * frame.wide.to_s, kFarthest<double>);
      with_function<SingleLane>(input.kernel, [&](auto function) {
        frame.less_one = function.template at<double>(s, false).value > 0.5;
        frame.typical = function.template at<double>(s, frame.less_one).value;
      });
    }
    if (thread() == 0) x.frames[member] = frame;
  }

  template <class Stored>
  HSIC_DEVICE void pack(const Part& part, const Stored* data, Index place,
                        Tile<float>& tile) const {
    constexpr int kRows = kSide<float>;
    const Framed& x = part.x;
    const Packed& packed = part.packed;
    const Input& input = x.input;
    const Index member = packed.members.first + place / region.slots();
    const Index top = Index(region.strip(int(place % region.slots()))) * kRows;
    const Index depth = Packed::depth(input), width = Packed::width(input);
    const float scale = Unit<float>::of(input.bandwidth(member)).scale;
    const float limit = input.radial() ? kFar : INFINITY;
    double norm = 0;
    for (Index left = 0; left < input.d; left += kRows) {
      const int j = thread() % kRows;
      const Index col = left + j;
      const int rows = col < input.d ? int(at_most<Index>(input.n - top, kRows)) : 0;
      const float centre = rows ? float(x.centre(data, member, col)) : 0;
#pragma unroll 8
      for (int i = thread() / kRows; i < kRows; i += kThreads / kRows) {
        const float raw = i < rows ? exactly<float>(data[input.at(member, top + i, col)]) : centre;
        // The last term turns an infinity into NaN, which nothing later mistakes for a far row.
        tile.entry(i, j) = at_least(at_most((raw - centre) * scale, limit), -limit) + raw * 0;
      }
      __syncthreads();
      each_vector<float>([&](int i, int chunk) {
        if (packed.rows)
          reinterpret_cast<Vec<float>*>(packed.rows + (place * kRows + i) * width + left)[chunk] =
              tile.vector(i, chunk);
        if (packed.columns && left + i < depth)
          packed.columns[(place * depth + left + i) * kChunks + chunk] = tile.transposed(i, chunk);
      });
      for (int chunk = 0; packed.norms && thread() < kRows && chunk < kChunks; ++chunk) {
        const Vec<float> v = tile.vector(thread(), chunk);
        norm += (v[0] * v[0] + v[1] * v[1]) + (v[2] * v[2] + v[3] * v[3]);
      }
      __syncthreads();
    }
    if (packed.norms && thread() < kRows) packed.norms[place * kRows + thread()] = float(norm);
  }
};

// A call's operands. The first packing also surveys them, which saves a launch.
class Preparer {
 public:
  Preparer(Launcher& launcher, bool centred, const Input& x, const Input* y = nullptr,
           Float64Flags flags = {})
      : launcher_(launcher), job_{{}, {}, flags} {
    for (int side = 0; side < (y ? 2 : 1); ++side) {
      Prepare::Part& part = job_.parts[side];
      part.x = Framed::of(side ? *y : x, centred, launcher);
      part.surveys = part.x.frames ? part.x.input.count : 0;
    }
  }

  const Framed& operand(int side) const { return job_.parts[side].x; }

  // Launches nothing if there is nothing to do.
  void pack(const Region& region, const Packed& x, const Packed& y = {}) {
    Index tasks = 0;
    job_.region = region;
    for (int side = 0; side < 2; ++side) {
      Prepare::Part& part = job_.parts[side];
      part.packed = side ? y : x;
      const bool wanted = part.packed.columns || part.packed.rows;
      part.strips = wanted ? part.packed.members.size * region.slots() : 0;
      tasks += part.surveys + part.strips;
    }
    launcher_.launch(job_, tasks);
    job_.parts[0].surveys = job_.parts[1].surveys = 0;
    job_.flags = {};
  }

 private:
  const Launcher launcher_;
  Prepare job_;
};

}  // namespace hsic::gpu
