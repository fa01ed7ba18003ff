// The one matrix product: out[i][j] = sum over k of a(i, k) b(j, k), for a tile of i and j.
//
// It gives the inner products of rows in the forward pass, and W X in the backward pass. A block of
// kRegisterRows x kRegisterVecs vectors of `out` stays in registers while k runs over a chunk.
//
// Some processors have adders that would stand idle beside their multipliers. Winograd's identity
//
//   (a0 - b1)(b0 - a1) = a0 b0 + a1 b1 - a0 a1 - b0 b1
//
// gives them work. A "paired" product takes it for two of every three k, which keeps both kinds of
// unit busy and needs a third fewer multiplications. It leaves the last two terms in the result.
// They depend on one row each, so a distance takes them off along with the norms.
#pragma once

#include "tiles.h"

namespace hsic {

constexpr Index kPanel = 16;

// What is summed over k: a b, the same by Winograd's identity, or (a - b)² for direct rows.
enum class Terms { plain, paired, differences };

// A matrix stored as panels of 16 values of i, with k running slowest inside each panel.
template <class T>
struct Panels {
  static constexpr Index kDown = 1, kAlong = kPanel;  // The steps for i and for k.

  T* data;
  Index stride;

  // One spare line keeps panels of a power-of-two depth out of each other's cache sets.
  static Index stride_for(Index depth) { return (depth + 1) * kPanel; }
  static Index size_for(Index width, Index depth) {
    return divide_up(width, kPanel) * stride_for(depth);
  }

  T* at(std::size_t i, Index k) const {
    return data + i / kPanel * stride + k * kPanel + i % kPanel;
  }
  Panels from(Index i, Index k = 0) const { return {at(i, k), stride}; }
};

// A tile as the left factor, which is read one number at a time and so needs no packing.
template <class T, bool Transposed>
struct TileFactor {
  static constexpr Index kDown = Transposed ? 1 : kTile, kAlong = Transposed ? kTile : 1;

  const T* data;

  const T* at(Index i, Index k) const { return data + i * kDown + k * kAlong; }
};

template <class T, int Vecs, Terms Kind, Index Down, Index Along>
HSIC_INLINE void multiply_registers(const T* a, Panels<T> b, Index col, Index vecs, Index depth,
                                    bool add, T* out) {
  if constexpr (Vecs > 1) {
    if (vecs < Vecs)
      return multiply_registers<T, Vecs - 1, Kind, Down, Along>(a, b, col, vecs, depth, add, out);
  }
  const T* columns[Vecs];
  Vec<T> sums[kRegisterRows][Vecs] = {};
  HSIC_UNROLL
  for (int v = 0; v < Vecs; ++v) columns[v] = b.at(col + v * kLanes<T>, 0);
  const auto each_sum = [&](auto term) __attribute__((always_inline)) {
    HSIC_UNROLL
    for (int r = 0; r < kRegisterRows; ++r) {
      HSIC_UNROLL
      for (int v = 0; v < Vecs; ++v) term(sums[r][v], r, v);
    }
  };
  const auto left = [&](int r, Index k) { return a[r * Down + k * Along]; };
  const auto right = [&](int v, Index k) { return load(columns[v] + k * kPanel); };
  Index k = 0;
  for (; Kind == Terms::paired && k + 3 <= depth; k += 3) {
    each_sum([&](Vec<T>& sum, int r, int v) {
      sum += (left(r, k) - right(v, k + 1)) * (right(v, k) - left(r, k + 1));
      sum += left(r, k + 2) * right(v, k + 2);
    });
  }
#pragma GCC unroll 2
  for (; k < depth; ++k)
    each_sum([&](Vec<T>& sum, int r, int v) {
      const Vec<T> difference = left(r, k) - right(v, k);
      sum += Kind == Terms::differences ? difference * difference : left(r, k) * right(v, k);
    });
  if (add)
    each_sum([&](Vec<T>& sum, int r, int v) { sum += load(out + r * kTile + v * kLanes<T>); });
  each_sum([&](Vec<T>& sum, int r, int v) { store(out + r * kTile + v * kLanes<T>, sum); });
}

// Memory that will be needed next. A product asks for it bit by bit, and so hides the wait.
struct Prefetch {
  const void* data = nullptr;
  Index bytes = 0;
};

struct Product {
  Index rows, cols, depth;
  bool add = false;    // Whether to add to what `out` holds.
  bool upper = false;  // Only the vectors on and above the diagonal.
  Prefetch prefetch = {};
};

// Writes whole vectors and whole register blocks, so a little more than rows x cols.
template <Terms Kind = Terms::plain, class Left, class T>
__attribute__((noinline)) void multiply(Left a, Panels<T> b, Product product, T* out) {
  // A chunk of b stays in the first-level cache. Short sums also round less than one long sum.
  constexpr Index kChunk = Kind == Terms::paired ? 129 : 128, kWidth = kRegisterVecs * kLanes<T>;
  const Index rows = product.rows, cols = round_up(product.cols, kLanes<T>), depth = product.depth;
  constexpr Index kLine = 64, kLinesAtOnce = kVectorBytes == 64 ? 24 : 8;
  const char* ahead = static_cast<const char*>(product.prefetch.data);
  const char* const ahead_end = ahead + product.prefetch.bytes;
  for (Index k = 0; k < depth; k += kChunk)
    for (Index j = 0; j < cols; j += kWidth) {
      const Index end = std::min(j + kWidth, cols);
      for (Index i = 0; i < rows; i += kRegisterRows) {
        const Index col = product.upper ? std::max(j, i / kLanes<T> * kLanes<T>) : j;
        if (col >= end) break;
        for (Index line = 0; line < kLinesAtOnce && ahead < ahead_end; ++line, ahead += kLine)
          __builtin_prefetch(ahead, 0, 2);
        multiply_registers<T, kRegisterVecs, Kind, Left::kDown, Left::kAlong>(
            a.at(i, k), b.from(0, k), col, (end - col) / kLanes<T>, std::min(kChunk, depth - k),
            k > 0 || product.add, out + i * kTile + col);
      }
    }
}

}  // namespace hsic
