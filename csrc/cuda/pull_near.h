// The share of near pairs in a tile of dX: the sum over j of W_ij (x_j - x_i), by differences of
// the input's own numbers.
#pragma once

#include "weights.h"

namespace hsic::gpu {

// For one strip, and the columns from `left` on. The sums go to the first of the shared tiles.
template <class T>
struct PullNear {
  const Input& input;
  Index member;
  int strip;
  Index left;
  T scale;

  // For a run of tiles with many near pairs: all their pairs, in place of the product.
  HSIC_DEVICE void add_all(PackedLines<T> w, Index first, Index depth, bool fresh,
                           SharedTiles<T>& space) const {
    Rows& origins = space.tiles[1].vectors;
    read_rows(strip, ~std::uint64_t(0), origins);
    __syncthreads();
    const ThreadPosition position;
    Square<T> own;
    HSIC_UNROLL
    for (int i = 0; i < Square<T>::kSize; ++i) {
      const Vec<T>* const row =
          origins[position.row_chunks[i / kLanes<T>] * kLanes<T> + i % kLanes<T>];
      HSIC_UNROLL
      for (int j = 0; j < Square<T>::kSize; ++j)
        own.entries[i][j] = row[position.col_chunk + j / kLanes<T> * 8][j % kLanes<T>];
    }
    const auto map = [scale = scale](T v, Index, int, int) { return scaled(v, scale); };
    multiply(
        w,
        InputLines<T, false, decltype(map)>(input, input.at(member, first, left), depth, cols(),
                                            map),
        depth, [&](T weight, T v, int i, int j) { return weight * (v - own.entries[i][j]); }, fresh,
        space, space.tiles[0]);
  }

  // For the tiles of a panel that have few: those that the product left out. Eight threads share a
  // row, and go through its near pairs. The caller needs a barrier before it reads the sums.
  HSIC_DEVICE void add_few(const Panels<T>& panels, Index panel, Span others,
                           SharedTiles<T>& space) const {
    constexpr int kStride = kThreads / 8, kRows = kSide<T> / kStride;
    Rows &weights = space.tiles[1].vectors, &rows = space.template spare<Rows>();
    const int first = thread() / 8, chunk = thread() % 8;
    Share<T> own[kRows], sums[kRows] = {};
    read_rows(strip, ~std::uint64_t(0), rows);
    __syncthreads();
    HSIC_UNROLL
    for (int r = 0; r < kRows; ++r)
      own[r] = {{rows[first + r * kStride][chunk], rows[first + r * kStride][chunk + 8]}};
    __syncthreads();
#pragma unroll 1
    for (int other = 0; other < others.size; ++other) {
      const Index place = panel + other;
      const std::uint64_t partners = panels.near[place].few();
      if (!partners) continue;
      std::uint64_t near_to[kRows];
      HSIC_UNROLL
      for (int r = 0; r < kRows; ++r)
        near_to[r] = panels.near_to[place * kSide<T> + first + r * kStride];
      read_rows(others.begin + other, partners, rows);
      each_vector<T>([&](int j, int part) {
        if (partners >> j & 1)
          weights[j][part] = panels.tiles[place * kTileVectors<T> + j * kChunks + part];
      });
      __syncthreads();
      HSIC_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const int i = first + r * kStride;
        HSIC_UNROLL
        for (int half = 0; half < kSide<T>; half += 32) {
#pragma unroll 1
          for (unsigned set = unsigned(near_to[r] >> half); set; set &= set - 1) {
            HSIC_COUNT_TERMS(T, true, 2 * kLanes<T>);
            const int j = half + __ffs(set) - 1;
            const T weight = reinterpret_cast<const T*>(weights[j])[i];
            HSIC_UNROLL
            for (int v = 0; v < 2; ++v) {
              const Vec<T> partner = rows[j][chunk + 8 * v];
              HSIC_UNROLL
              for (int lane = 0; lane < kLanes<T>; ++lane)
                sums[r].vectors[v][lane] += weight * (partner[lane] - own[r].vectors[v][lane]);
            }
          }
        }
      }
      __syncthreads();
    }
    HSIC_UNROLL
    for (int r = 0; r < kRows; ++r) {
      HSIC_UNROLL
      for (int v = 0; v < 2; ++v) {
        Vec<T>& to = space.tiles[0].vector(first + r * kStride, chunk + 8 * v);
        HSIC_UNROLL
        for (int lane = 0; lane < kLanes<T>; ++lane) to[lane] += sums[r].vectors[v][lane];
      }
    }
  }

  HSIC_DEVICE int cols() const { return int(at_most<Index>(input.d - left, kSide<T>)); }

 private:
  // A tile in plain order, which is the cheapest to address along its rows.
  using Rows = Vec<T>[kSide<T>][kChunks];

  // A coordinate is cut off so that no difference overflows. That far out, two that differ at all
  // have no weight. A row that is not finite has weights that are NaN.
  static HSIC_DEVICE T scaled(T v, T scale) {
    constexpr T kLimit = T(kSingle<T> ? 0x1p100 : 0x1p1000);
    return std::fmax(std::fmin(v * scale, kLimit), -kLimit);
  }

  // Reads the rows of a strip that have their bit set in `wanted`. The others are zeros. Each
  // thread takes a run of rows in one column.
  HSIC_DEVICE void read_rows(int from, std::uint64_t wanted, Rows& rows) const {
    constexpr int kEach = OwnEntry<T>::kCount, kAtOnce = 8;
    const int first = thread() / kSide<T> * kEach, j = thread() % kSide<T>;
    const Index top = Index(from) * kSide<T> + first;
    const int count =
        j < cols() ? int(at_least<Index>(at_most<Index>(input.n - top, kEach), 0)) : 0;
    const unsigned bits = unsigned(wanted >> first & ((std::uint64_t(1) << count) - 1));
    with_type(input.type, input.data, [&](const auto* data) {
      Index at = input.at(member, top, left + j);
#pragma unroll 1
      for (int start = 0; start < kEach; start += kAtOnce) {
        HSIC_UNROLL
        for (int i = 0; i < kAtOnce; ++i, at += input.row_stride)
          reinterpret_cast<T*>(rows[first + start + i])[j] =
              scaled(bits >> start & 1 << i ? T(widen(data[at])) : 0, scale);
      }
    });
  }
};

}  // namespace hsic::gpu
