// Each member's frame, and its rows packed for the float32 product.
//
// |a|² + |b|² - 2 a·b keeps its digits only if a and b are not much longer than a - b. So a row is
// packed as (row - centre) scale, where the centre is a median of nine rows and the scale is a
// power of two near 1/sigma. A block packs one slice of a strip, a tile at a time, or surveys one
// slice of a member, which is to find its centre, its unit and its typical value.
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

// A centred coordinate is cut off here, so that no sum of squares overflows. The pairs of such a
// row are measured by differences.
template <class T>
constexpr T kFar = T(kSingle<T> ? 0x1p48 : 0x1p500);
// A float32 sum of squares is at least this unless all its terms are zero, so that no underflow
// makes two rows look equal.
constexpr float kLeastSquare = 0x1p-120f;

// The last term turns an infinity into NaN, which nothing later mistakes for a far row.
template <class T>
HSIC_DEVICE T centre_and_scale(T raw, T centre, T scale, bool radial) {
  const T limit = radial ? kFar<T> : T(INFINITY);
  return at_least(at_most((raw - centre) * scale, limit), -limit) + raw * 0;
}

// An input's columns, cut into slices so that a few tiles give work to many blocks. One block takes
// a group of consecutive slices.
struct Slices {
  Index width;
  int count, per_group;

  static Slices of_width(Index d, Index width) { return {width, int(divide_up(d, width)), 1}; }
  static Slices whole(Index d) { return of_width(d, round_up(d + 1, kSide<float>)); }

  // How many blocks should share each of so many tiles. If that is above 1, the input is wide.
  static Index sharing(Index d, Index tiles, Resources resources) {
    return d > resources.columns ? divide_up(2 * resources.blocks, tiles) : 1;
  }
  static Slices of(Index d, Index tiles, Resources resources) {
    const Index groups = sharing(d, tiles, resources), most = resources.columns;
    Slices slices = of_width(d, round_up(std::clamp(divide_up(d, groups), most / 4, most), kStep));
    slices.per_group = int(divide_up(slices.count, groups));
    return slices;
  }

  HSIC_INLINE int groups() const { return (count + per_group - 1) / per_group; }
  HSIC_DEVICE Columns columns(Index d, int first, int slices = 1) const {
    return {first * width, at_most((first + slices) * width, d)};
  }
};

// What the survey finds of one member: its unit in each type, and its kernel's typical value.
struct Frame {
  Unit<float> narrow;
  Unit<double> wide;
  // Centring removes any constant. Taking this one off the kernel first, and 1 off each of the
  // widest `ones` of its scales, leaves the digits that centring would cancel.
  double typical;
  int ones;
  double stored_inverse;  // A stored pair times the square of this is s.

  template <class T>
  HSIC_DEVICE Unit<T> unit() const {
    if constexpr (kSingle<T>) {
      return narrow;
    } else {
      return wide;
    }
  }
};

template <class T>
HSIC_DEVICE T ninther_of(const T (&nine)[9]) {
  return ninther([&](int i) { return nine[i]; });
}

// An input, and what its survey finds. Unless `centred`, the kernel's values are left as they are.
struct Framed {
  Input input;
  bool centred;
  Frame* frames;
  double* centres;  // (count, d)
  // A survey in slices leaves its nine distances here, for `settle`: (count, slices, 9).
  Slices slices;
  double* samples;

  static Framed of(const Input& input, bool centred, Launcher& launcher) {
    Framed x{input, centred, input.store.frames, input.store.centres, Slices::whole(input.d)};
    if (x.frames || input.kernel.given()) return x;
    x.frames = launcher.take<Frame>(input.count);
    x.centres = launcher.take<double>(input.count * input.d);
    return x;
  }

  // The whole block writes a member's frame, from each thread's share of the nine distances. They
  // were scaled by `scale`.
  HSIC_DEVICE void write_frame(Index member, double sigma, double scale, double (&distances)[9],
                               BlockSums<9>& sums) const {
    Frame frame{Unit<float>::of(sigma), Unit<double>::of(sigma), 0, 0,
                input.by_median ? 1 / sigma : 1};
    if (centred && input.radial()) {
      sums.add_up(distances);
      const double distance = ninther_of(distances), unit = sigma * scale;
      const double s = at_most(distance / unit / unit, kFarthest<double>);
      frame.ones = input.kernel.scales_near_one(s);
      frame.typical = Mixture<SingleLane>{input.kernel}.at<double>(s, frame.ones).value;
    }
    if (thread() == 0) frames[member] = frame;
  }

  // The same in a later launch than a survey in slices, when the median rule has found sigma.
  HSIC_DEVICE void settle(Index member, double sigma, BlockSums<9>& sums) const {
    double distances[9] = {};
#pragma unroll 1
    for (int slice = thread(); slice < slices.count; slice += kThreads) {
      HSIC_UNROLL
      for (int i = 0; i < 9; ++i) distances[i] += samples[(member * slices.count + slice) * 9 + i];
    }
    write_frame(member, sigma, Unit<double>::of(input.bandwidth(member)).scale, distances, sums);
  }

  // A column's centre, from the median of its nine sampled numbers.
  template <class T>
  HSIC_DEVICE T centre(T median) const {
    return (centred || input.radial()) && median * 0 == 0 ? median : 0;
  }
  template <class Stored>
  HSIC_DEVICE auto centre(const Stored* data, Index member, Index col) const {
    return centre(
        ninther([&](int i) { return widen(data[input.at(member, sample_row(i, input.n), col)]); }));
  }
};

// Room for the strips of one region, for a batch of members. Any part may be null.
struct Packed {
  Vec<float>* columns;  // For each strip, a line for each column, padded to whole steps.
  float* norms;         // For each strip and each slice.
  float* rows;          // For each strip, its rows, padded to whole tiles.
  Batch members;
  Slices slices;

  static Index strip_bytes(const Input& x, bool columns, bool rows) {
    return 4 * kSide<float> * (columns * (depth(x) + 1) + rows * width(x));
  }
  static Packed take(const Input& x, Index strips, bool columns, bool rows, Slices slices,
                     Launcher& launcher) {
    return {launcher.take<Vec<float>>(columns * strips * depth(x) * kChunks),
            launcher.take<float>(columns * strips * slices.count * kSide<float>),
            launcher.take<float>(rows * strips * kSide<float> * width(x)),
            {},
            slices};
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
    Index surveys, packings;
  };

  Part parts[2];
  Region region;
  Float64Flags flags;  // The first launch of a call clears them.

  HSIC_DEVICE void operator()(Index task, Shared& shared) const {
    if (task == 0 && thread() == 0 && flags.any) *flags.any = 0;
    if (task == 0 && thread() == 0 && flags.gradients) *flags.gradients = 0;
    const Index first = parts[0].surveys + parts[0].packings;
    const Part& part = parts[task >= first];
    if (task >= first) task -= first;
    with_type(part.x.input.type, part.x.input.data, [&](const auto* data) {
      if (task < part.surveys) return survey(part.x, data, task, shared.sums);
      pack(part, data, task - part.surveys, shared.tile);
    });
  }

 private:
  template <class Stored>
  static HSIC_DEVICE void survey(const Framed& x, const Stored* data, Index task,
                                 BlockSums<9>& sums) {
    const Input& input = x.input;
    const Index member = task / x.slices.count;
    const Columns columns = x.slices.columns(input.d, int(task % x.slices.count));
    const double sigma = input.bandwidth(member), scale = Unit<double>::of(sigma).scale;
    double distances[9] = {};
#pragma unroll 1
    for (Index col = columns.begin + thread(); col < columns.end; col += kThreads) {
      double samples[9];
      HSIC_UNROLL
      for (int i = 0; i < 9; ++i)
        samples[i] = widen(data[input.at(member, sample_row(i, input.n), col)]);
      x.centres[member * input.d + col] = x.centre(ninther_of(samples));
      if (!x.centred || !input.radial()) continue;
      HSIC_UNROLL
      for (int i = 0; i < 9; ++i) {
        const double gap = (samples[i] - samples[(i + 4) % 9]) * scale;
        distances[i] += gap * gap;
      }
    }
    if (!x.samples) return x.write_frame(member, sigma, scale, distances, sums);
    sums.add_up(distances);
    HSIC_UNROLL
    for (int i = 0; i < 9; ++i)
      if (thread() == 0) x.samples[task * 9 + i] = distances[i];
  }

  template <class Stored>
  HSIC_DEVICE void pack(const Part& part, const Stored* data, Index task, Tile<float>& tile) const {
    constexpr int kRows = kSide<float>;
    const Framed& x = part.x;
    const Packed& packed = part.packed;
    const Input& input = x.input;
    const Index place = task / packed.slices.count;
    const Index member = packed.members.first + place / region.slots();
    const Index top = Index(region.strip(int(place % region.slots()))) * kRows;
    const Columns columns = packed.slices.columns(input.d, int(task % packed.slices.count));
    const Index depth = Packed::depth(input), width = Packed::width(input);
    const float scale = Unit<float>::of(input.bandwidth(member)).scale;
    double norm = 0;
    bool is_zero = true;
    for (Index left = columns.begin; left < columns.end; left += kRows) {
      const int j = thread() % kRows;
      const Index col = left + j;
      const int rows = col < columns.end ? int(at_most<Index>(input.n - top, kRows)) : 0;
      const float centre = rows ? float(x.centre(data, member, col)) : 0;
#pragma unroll 8
      for (int i = thread() / kRows; i < kRows; i += kThreads / kRows) {
        const float raw = i < rows ? exactly<float>(data[input.at(member, top + i, col)]) : centre;
        tile.entry(i, j) = centre_and_scale(raw, centre, scale, input.radial());
      }
      __syncthreads();
      each_vector<float>([&](int i, int chunk) {
        if (packed.rows)
          reinterpret_cast<Vec<float>*>(packed.rows + (place * kRows + i) * width + left)[chunk] =
              tile.vector(i, chunk);
        if (packed.columns && left + i < round_up(columns.end, kStep))
          packed.columns[(place * depth + left + i) * kChunks + chunk] = tile.transposed(i, chunk);
      });
      for (int chunk = 0; packed.norms && thread() < kRows && chunk < kChunks; ++chunk) {
        const Vec<float> v = tile.vector(thread(), chunk);
        norm += (v[0] * v[0] + v[1] * v[1]) + (v[2] * v[2] + v[3] * v[3]);
        is_zero &= (v[0] == 0) & (v[1] == 0) & (v[2] == 0) & (v[3] == 0);
      }
      __syncthreads();
    }
    if (packed.norms && thread() < kRows)
      packed.norms[task * kRows + thread()] = is_zero ? 0 : at_least(float(norm), kLeastSquare);
  }
};

// A call's operands. The first packing also surveys them, which saves a launch.
class Preparer {
 public:
  // Stored inputs have been surveyed already.
  Preparer(Launcher& launcher, bool centred, const Input& x, const Input* y = nullptr,
           Float64Flags flags = {})
      : Preparer(launcher, flags) {
    for (int side = 0; side < (y ? 2 : 1); ++side) {
      const Input& input = side ? *y : x;
      add(side, Framed::of(input, centred, launcher), !input.store.frames);
    }
  }
  Preparer(const Launcher& launcher, Float64Flags flags)
      : launcher_(launcher), job_{{}, {}, flags} {}

  void add(int side, const Framed& x, bool surveys) {
    job_.parts[side] = {x, {}, surveys && x.frames ? x.input.count * x.slices.count : 0, 0};
  }
  const Framed& operand(int side) const { return job_.parts[side].x; }

  // Launches nothing if there is nothing to do.
  void pack(const Region& region, const Packed& x, const Packed& y = {}) {
    Index tasks = 0;
    job_.region = region;
    for (int side = 0; side < 2; ++side) {
      Prepare::Part& part = job_.parts[side];
      const Packed& packed = part.packed = side ? y : x;
      const bool wanted = packed.columns || packed.rows;
      part.packings = wanted ? packed.members.size * region.slots() * packed.slices.count : 0;
      tasks += part.surveys + part.packings;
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
