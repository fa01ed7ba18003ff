// A tile of pairs, which are a·b for the linear kernel and s = |a - b|² / sigma² for the others,
// and from them the tile of the Gram matrix, less its typical value.
//
// The pairs are computed by pairs.h, or read from where an earlier pass left them. Either way, the
// s of a near pair has its sign bit set.
#pragma once

#include "pairs.h"
#include "store.h"

namespace hsic::gpu {

// The sum of several members' matrices over a region, in parts that are still to be added.
struct PartialSum {
  double* parts;  // (tiles, groups, side, side)
  int groups;
  double factor;
};

// Where the tiles of one matrix come from: an input's rows, its store, kept tiles, a sum, or a
// given matrix.
struct Source {
  enum Kind { rows, stored, kept_pairs, kept_values, summed, symmetric_matrix, any_matrix };

  Kind kind;
  Framed x;
  Packed packed;
  PartialSum partial_sum;
  // Float32 tiles, for each member or for their weighted sum. Other kinds than the kept ones fill
  // them.
  float* kept;

  template <class T>
  static Source of(const Framed& x) {
    const Kind of_rows = x.input.store.pairs[!kSingle<T>] ? stored : rows;
    const Kind of_matrix = x.input.kernel.precomputed() ? any_matrix : symmetric_matrix;
    return {x.input.kernel.given() ? of_matrix : of_rows, x, {}, {}, nullptr};
  }

  // Makes room to pack `members` members at once, if this type and this kind need it.
  template <class T>
  void take_room(Index members, Index slots, bool with_rows, Launcher& launcher) {
    if (!kSingle<T>) return;
    // Rows alone have no norms to add up, so any number of blocks can share them.
    const Index d = x.input.d, width = round_up(launcher.resources.columns / 4, kSide<float>);
    packed =
        Packed::take(x.input, std::min(members, x.input.count) * slots, kind == rows, with_rows,
                     kind == rows ? Slices::whole(d) : Slices::of_width(d, width), launcher);
  }
  template <class T>
  Index strip_bytes(bool with_rows) const {
    return kSingle<T> ? Packed::strip_bytes(x.input, kind == rows, with_rows) : 0;
  }
  void select(Batch outputs) { packed.members = x.input.count == 1 ? Batch{0, 1} : outputs; }

  HSIC_DEVICE bool gives_pairs() const {
    return kind == rows || kind == stored || kind == kept_pairs;
  }
};

template <class T>
HSIC_DEVICE void read_partial_sum(const PartialSum& partial_sum, int index, Tile<T>& tile) {
  constexpr int kEntries = kSide<T> * kSide<T>, kPieces = kLanes<T> / kLanes<double>;
  const double* const parts = partial_sum.parts + Index(index) * partial_sum.groups * kEntries;
  each_vector<T>([&](int i, int chunk) {
    double sums[kLanes<T>] = {};
#pragma unroll 4
    for (int group = 0; group < partial_sum.groups; ++group) {
      const auto* const from = reinterpret_cast<const Vec<double>*>(parts + group * kEntries);
      HSIC_UNROLL
      for (int piece = 0; piece < kPieces; ++piece) {
        const Vec<double> v = from[(i * kChunks + chunk) * kPieces + piece];
        sums[2 * piece] += v[0], sums[2 * piece + 1] += v[1];
      }
    }
    Vec<T> v;
    HSIC_UNROLL
    for (int lane = 0; lane < kLanes<T>; ++lane) v[lane] = T(sums[lane] * partial_sum.factor);
    tile.vector(i, chunk) = v;
  });
}

// Matrices are float32 or float64. One that may not be symmetric is averaged with its transpose.
template <class T>
HSIC_DEVICE void read_matrix(const Framed& x, bool symmetric, Index member, TileIndex where,
                             Tile<T>& tile) {
  const Input& matrix = x.input;
  const Numbers numbers{const_cast<void*>(matrix.data), matrix.type == Storage::float64};
  const auto entry = [&](Index i, Index j) { return numbers.get(matrix.at(member, i, j)); };
  const double typical =
      x.centred && matrix.kernel.precomputed() ? typical_entry(matrix.n, entry) : 0;
  each_vector<T>([&](int i, int chunk) {
#pragma unroll 1
    for (int j = chunk * kLanes<T>; j < (chunk + 1) * kLanes<T>; ++j) {
      const Index row = where.top<T>() + i, col = where.left<T>() + j;
      double v = 0;
      if (row < matrix.n && col < matrix.n) {
        v = entry(row, col) - typical;
        if (!symmetric) v = v / 2 + (entry(col, row) - typical) / 2;
      }
      tile.entry(i, j) = T(v);
    }
  });
}

// Puts pairs or values into the thread's own vectors of `tile`. Entries beyond the matrix hold
// anything. Stored pairs are marked as near only if `Marks`.
template <bool Marks = false, class T>
HSIC_DEVICE void fetch(const Source& source, const Region& region, Index output, TileIndex where,
                       SharedTiles<T>& space, Tile<T>& tile) {
  const Framed& x = source.x;
  const Input& input = x.input;
  const Index member = source.gives_pairs() || input.kernel.given() ? input.member_for(output) : 0;
  if (source.kind == Source::rows) {
    const Product<T> how{
        {0, input.d}, 0, kRun, x.frames[member].unit<T>(), T(input.kernel.harmless), false};
    compute_pairs(x, source.packed, region, member, where, how, space, tile);
  } else if (source.kind == Source::stored) {
    read_stored<Marks>(x, member, where, tile);
  } else if (source.kind == Source::summed) {
    read_partial_sum(source.partial_sum, region.index(where), tile);
  } else if (input.kernel.given()) {
    read_matrix(x, source.kind == Source::symmetric_matrix, member, where, tile);
  }
  if constexpr (kSingle<T>) {
    if (!source.kept) return;
    const Index index =
        member * triangle(divide_up(input.n, kSide<T>)) + triangle(where.col) + where.row;
    Vec<T>* const kept = reinterpret_cast<Vec<T>*>(source.kept) + index * kTileVectors<T>;
    if (source.kind == Source::kept_pairs || source.kind == Source::kept_values) {
      each_vector<T>([&](int i, int chunk) { tile.vector(i, chunk) = kept[i * kChunks + chunk]; });
    } else if (member == output) {
      each_vector<T>([&](int i, int chunk) { kept[i * kChunks + chunk] = tile.vector(i, chunk); });
    }
  }
}

// The values and slopes for a vector of pairs. The linear kernel's values are the pairs.
template <class T>
class Evaluator {
 public:
  HSIC_DEVICE Evaluator(const Framed& x, Index output) : kernel_(x.input.kernel) {
    if (!kernel_.radial()) return;
    const Frame& frame = x.frames[x.input.member_for(output)];
    typical_ = T(frame.typical), ones_ = frame.ones;
  }

  HSIC_DEVICE ValueAndSlope<Vec<T>> operator()(Vec<T> pairs) const {
    ValueAndSlope<Vec<T>> found{pairs, {}};
    with_function<SingleLane>(kernel_, [&](auto function) {
      HSIC_UNROLL
      for (int lane = 0; lane < kLanes<T>; ++lane) {
        const ValueAndSlope<T> one = function.template at<T>(std::abs(pairs[lane]), ones_);
        found.value[lane] = one.value - typical_, found.slope[lane] = one.slope;
      }
    });
    return found;
  }

 private:
  const Kernel& kernel_;
  T typical_ = 0;
  int ones_ = 0;
};

// Turns what `fetch` gave into values.
template <class T>
HSIC_DEVICE void evaluate(const Source& source, Index output, Tile<T>& tile) {
  if (!source.gives_pairs() || !source.x.input.radial()) return;
  const Evaluator<T> function(source.x, output);
  // Float64 has no registers for two vectors at once.
  each_vector<T, kSingle<T> ? 2 : 1>(
      [&](int i, int chunk) { tile.vector(i, chunk) = function(tile.vector(i, chunk)).value; });
}

// Takes offsets i and j off entry (i, j). In float64: a wild row's offset is far larger than what
// is left of its entries. Null offsets are zeros.
template <class T>
class Centring {
 public:
  HSIC_DEVICE Centring(const double* offsets, TileIndex where, Index n)
      : offsets_(offsets), top_(where.top<T>()), last_(n - 1) {
    HSIC_UNROLL
    for (int lane = 0; lane < kLanes<T>; ++lane)
      cols_[lane] = offset(where.left<T>() + thread() % kChunks * kLanes<T> + lane);
  }

  // For one of the thread's own vectors, in row i.
  HSIC_DEVICE Vec<T> operator()(Vec<T> v, int i, double weight) const {
    const double row = offset(top_ + i);
    HSIC_UNROLL
    for (int lane = 0; lane < kLanes<T>; ++lane)
      v[lane] = T(weight * (v[lane] - (row + cols_[lane])));
    return v;
  }

 private:
  HSIC_DEVICE double offset(Index i) const { return offsets_ ? offsets_[at_most(i, last_)] : 0; }

  const double* offsets_;
  Index top_, last_;
  double cols_[kLanes<T>];
};

// The offsets and the weight that go with each output.
struct Weighting {
  const double* offsets;  // If this is null, nothing is taken off.
  Index offset_stride;
  Numbers weights;  // With no data, every weight is 1.
  Index weight_stride, first_weight;
  double factor;

  HSIC_DEVICE double weight(Index output) const {
    return weights.data ? factor * weights.get(first_weight + output * weight_stride) : 1;
  }
  template <class T>
  HSIC_DEVICE Centring<T> centring(Index output, TileIndex where, Index n) const {
    return {offsets ? offsets + output * offset_stride : nullptr, where, n};
  }
  template <class T>
  HSIC_DEVICE void apply(Index output, TileIndex where, Index n, Tile<T>& tile) const {
    if (!offsets && !weights.data) return;
    const Centring<T> centre = centring<T>(output, where, n);
    const double by = weight(output);
    each_vector<T>(
        [&](int i, int chunk) { tile.vector(i, chunk) = centre(tile.vector(i, chunk), i, by); });
  }
};

// Rows `top` to `bottom` and columns `left` to `right` of each member's matrix, contiguous.
struct Window {
  Numbers numbers;
  Index top, bottom, left, right;

  // The whole block writes a tile times a factor, and its mirror image.
  template <class T>
  HSIC_DEVICE void write(Index member, TileIndex where, Tile<T>& tile, double factor = 1) const {
    __syncthreads();
    const auto put = [&](Index row, Index col, T v) {
      if (row >= top && row < bottom && col >= left && col < right)
        numbers.set((member * (bottom - top) + row - top) * (right - left) + col - left,
                    factor * v);
    };
#pragma unroll 2
    for (int at = thread(); at < kSide<T> * kSide<T>; at += kThreads) {
      put(where.top<T>() + at / kSide<T>, where.left<T>() + at % kSide<T>,
          tile.entry(at / kSide<T>, at % kSide<T>));
      // A warp takes 8 rows by 4 columns: whole sectors of the output, and no bank twice.
      const int i = at % 8 + at / (8 * kSide<T>)*8, j = at / 8 % kSide<T>;
      if (!where.diagonal()) put(where.left<T>() + j, where.top<T>() + i, tile.entry(i, j));
    }
  }
};

// Zeros what lies beyond the matrix, and its diagonal unless that counts.
template <class T>
HSIC_DEVICE void clear_margin(TileIndex where, Index n, bool diagonal, Tile<T>& tile) {
  const Index rows = n - where.top<T>(), cols = n - where.left<T>();
  const bool hollow = where.diagonal() && !diagonal;
  if (cols >= kSide<T> && !hollow) return;
  each_entry(tile, [&](int i, int j, T& v) {
    if (i >= rows || j >= cols || (hollow && i == j)) v = 0;
  });
}

}  // namespace hsic::gpu
