// The squared distances of some pairs of a tile, by differences of the input's own numbers.
//
// Each thread names a set of its own entries. If the sets are small, a warp measures one pair at a
// time, with its lanes along the columns. Otherwise the two strips pass through shared memory, and
// each thread measures its own pairs. Either way, the other pairs of the tile cost no arithmetic.
#pragma once

#include "prepare.h"

namespace hsic::gpu {

template <class T>
HSIC_DEVICE bool has_sign(T v) {
  return same_bits<std::make_signed_t<Bits<T>>>(v) < 0;
}

// A short sum of squared differences. Float32 has no range to spare, so there the difference comes
// before the scale.
template <class T>
class SquaredGaps {
 public:
  HSIC_DEVICE explicit SquaredGaps(T scale) : scale_(scale) {}

  template <class Stored>
  HSIC_DEVICE T read(Stored number) const {
    return kSingle<T> ? T(widen(number)) : T(widen(number)) * scale_;
  }
  HSIC_DEVICE void add(T a, T b) {
    const T gap = a - b, scaled = kSingle<T> ? gap * scale_ : gap;
    sum_ += scaled * scaled;
    if constexpr (kSingle<T>) gap_bits_ |= same_bits<unsigned>(gap);
  }
  HSIC_DEVICE T sum() const { return gap_bits_ << 1 ? at_least(sum_, T(kLeastSquare)) : sum_; }

 private:
  T scale_, sum_ = 0;
  unsigned gap_bits_ = 0;  // Apart from the sign, these are zero only if all gaps are.
};

template <class T>
struct Differences {
  const Input& input;
  Index member;
  TileIndex where;
  Columns columns;
  T scale;

  // The whole block calls this. It writes the chosen entries, whose rows must be finite.
  HSIC_DEVICE void measure(unsigned chosen, SharedTiles<T>& space, Tile<T>& tile) const {
    constexpr int kFew = 6;
    const unsigned lanes = __ballot_sync(~0u, chosen != 0);
    if (__syncthreads_or(__popc(lanes) > kFew || __popc(chosen) > kFew)) {
      by_threads(chosen, space, tile);
    } else {
      by_warps(lanes, chosen, tile);
    }
  }

 private:
  // Some columns of both strips, one for each lane.
  static constexpr int kVectors = kWarp / kLanes<T>;
  using Strips = Vec<T>[2][kSide<T>][kVectors];

  // A row beyond the last reads the last.
  HSIC_DEVICE Index start_of(int strip, int i, Index col) const {
    return input.at(member, at_most(Index(strip) * kSide<T> + i, input.n - 1), col);
  }

  HSIC_DEVICE void by_warps(unsigned lanes, unsigned chosen, Tile<T>& tile) const {
    constexpr int kAtOnce = 4;  // Their loads are in flight together.
#pragma unroll 1
    for (; lanes; lanes &= lanes - 1) {
      const int lane = __ffs(lanes) - 1, owner = thread() / kWarp * kWarp + lane;
#pragma unroll 1
      for (unsigned set = __shfl_sync(~0u, chosen, lane); set; set &= set - 1) {
        const OwnEntry<T> entry = OwnEntry<T>::of(owner, __ffs(set) - 1);
        const Index first = columns.begin + thread() % kWarp, step = kWarp * input.col_stride;
        Index a = start_of(where.row, entry.i, first), b = start_of(where.col, entry.j, first);
        double sum = 0;
        with_type(input.type, input.data, [&](const auto* data) {
#pragma unroll 1
          for (Index col = first; col < columns.end; col += kAtOnce * kWarp) {
            const int left = int(at_most<Index>(columns.end - col, kAtOnce * kWarp));
            HSIC_COUNT_TERMS(T, true, divide_up(left, kWarp));
            SquaredGaps<T> gaps(scale);
            HSIC_UNROLL
            for (int k = 0; k < kAtOnce; ++k, a += step, b += step) {
              const bool inside = k * kWarp < left;
              gaps.add(inside ? gaps.read(data[a]) : 0, inside ? gaps.read(data[b]) : 0);
            }
            sum += gaps.sum();
          }
        });
        sum = warp_sum(sum);
        if (thread() == owner) tile.entry(entry.i, entry.j) = T(at_most<double>(sum, kFarthest<T>));
      }
    }
  }

  HSIC_DEVICE void by_threads(unsigned chosen, SharedTiles<T>& space, Tile<T>& tile) const {
    Strips& strips = space.template spare<Strips>();
    each_of<T>(chosen, [&](int i, int j) { tile.entry(i, j) = 0; });
#pragma unroll 1
    for (Index left = columns.begin; left < columns.end; left += kWarp) {
      with_type(input.type, input.data, [&](const auto* data) {
        const int k = thread() % kWarp, first = thread() / kWarp;
        const SquaredGaps<T> gaps(scale);
#pragma unroll 1
        for (int side = 0; side < 2; ++side) {
          const Index top = Index(side ? where.col : where.row) * kSide<T> + first;
          const int rows =
              left + k < columns.end ? int(at_most<Index>(input.n - top, kSide<T>)) : 0;
          Index at = input.at(member, top, left + k);
#pragma unroll 8
          for (int i = 0; i < kSide<T>; i += kWarps, at += kWarps * input.row_stride)
            strips[side][first + i][k / kLanes<T>][k % kLanes<T>] =
                i < rows ? gaps.read(data[at]) : 0;
        }
      });
      __syncthreads();
      if (columns.end - left <= 2 * kLanes<T>) {
        add_vectors<2>(chosen, strips, tile);
      } else {
        add_vectors<kVectors>(chosen, strips, tile);
      }
      __syncthreads();
    }
  }

  template <int Count>
  HSIC_DEVICE void add_vectors(unsigned chosen, const Strips& strips, Tile<T>& tile) const {
    // Neighbouring lanes start at different vectors, and so read different banks.
    const int turn = thread() % at_most(Count, 8);
    each_of<T>(chosen, [&](int i, int j) {
      HSIC_COUNT_TERMS(T, true, Count * kLanes<T>);
      SquaredGaps<T> gaps(scale);
#pragma unroll 8
      for (int step = 0; step < Count; ++step) {
        const Vec<T> a = strips[0][i][step ^ turn], b = strips[1][j][step ^ turn];
        HSIC_UNROLL
        for (int lane = 0; lane < kLanes<T>; ++lane) gaps.add(a[lane], b[lane]);
      }
      tile.entry(i, j) = at_most(tile.entry(i, j) + gaps.sum(), kFarthest<T>);
    });
  }
};

}  // namespace hsic::gpu
