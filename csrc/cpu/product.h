// The one matrix product: out[i][j] = sum over k of a(i, k) b(j, k), for a tile of i and j.
//
// It gives the inner products of rows in the forward pass, and W X in the backward pass. A block of
// kRegisterRows x kRegisterVecs vectors of `out` stays in registers while k runs over a chunk.
#pragma once

#include "tiles.h"

namespace hsic {

constexpr Index kPanel = 16;

// A matrix stored as panels of 16 values of i, with k running slowest inside each panel.
template <class T>
struct Panels {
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
  Panels from(Index i) const { return {at(i, 0), stride}; }
};

template <class T, int Vecs>
HSIC_INLINE void multiply_registers(const T* a, Panels<T> b, Index col, Index vecs, Index begin,
                                    Index depth, T* out) {
  if constexpr (Vecs > 1) {
    if (vecs < Vecs) return multiply_registers<T, Vecs - 1>(a, b, col, vecs, begin, depth, out);
  }
  const T* columns[Vecs];
  Vec<T> sums[kRegisterRows][Vecs] = {};
  HSIC_UNROLL
  for (int v = 0; v < Vecs; ++v) columns[v] = b.at(col + v * kLanes<T>, begin);
#pragma GCC unroll 2
  for (Index k = 0; k < depth * kPanel; k += kPanel) {
    Vec<T> right[Vecs];
    HSIC_UNROLL
    for (int v = 0; v < Vecs; ++v) right[v] = load(columns[v] + k);
    HSIC_UNROLL
    for (int r = 0; r < kRegisterRows; ++r) {
      HSIC_UNROLL
      for (int v = 0; v < Vecs; ++v) sums[r][v] += a[k + r] * right[v];
    }
  }
  HSIC_UNROLL
  for (int r = 0; r < kRegisterRows; ++r) {
    HSIC_UNROLL
    for (int v = 0; v < Vecs; ++v) {
      T* to = out + r * kTile + v * kLanes<T>;
      store(to, begin > 0 ? sums[r][v] + load(to) : sums[r][v]);
    }
  }
}

// Writes whole vectors and whole register blocks, so a little more than rows x cols. If
// `symmetric`, the vectors below the diagonal are mirrored, not computed.
template <class T>
__attribute__((noinline)) void multiply(Panels<T> a, Panels<T> b, Index rows, Index cols,
                                        Index depth, bool symmetric, T* out) {
  // A chunk of b stays in the first-level cache. Short sums also round less than one long sum.
  constexpr Index kChunk = 128, kWidth = kRegisterVecs * kLanes<T>;
  cols = round_up(cols, kLanes<T>);
  for (Index k = 0; k < depth; k += kChunk)
    for (Index j = 0; j < cols; j += kWidth) {
      const Index end = std::min(j + kWidth, cols);
      for (Index i = 0; i < rows; i += kRegisterRows) {
        const Index col = symmetric ? std::max(j, i / kLanes<T> * kLanes<T>) : j;
        if (col >= end) break;
        multiply_registers<T, kRegisterVecs>(a.at(i, k), b, col, (end - col) / kLanes<T>, k,
                                             std::min(kChunk, depth - k), out + i * kTile + col);
      }
    }
  if (!symmetric) return;
  for (Index i = 0; i < cols; i += kLanes<T>)
    for (Index j = 0; j < i; j += kLanes<T>)
      copy_transposed(out + j * kTile + i, kTile, out + i * kTile + j, kTile);
}

}  // namespace hsic
