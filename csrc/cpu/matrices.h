// Between tiles and whole matrices in memory.
#pragma once

#include "tiles.h"

namespace hsic {

// A tile of Mᵀ. What lies past its last column means nothing.
template <class T>
void read_transposed(const Tile& tile, const T* matrix, Index stride, T* values) {
  const T* const mirror = matrix + tile.cols.begin * stride + tile.rows.begin;
  for (Index j = 0; j < tile.cols.size; j += kLanes<T>)
    for (Index i = 0; i < tile.rows.size; i += kLanes<T>) {
      if (j + kLanes<T> <= tile.cols.size && i + kLanes<T> <= tile.rows.size) {
        copy_transposed(mirror + j * stride + i, stride, values + i * kTile + j, kTile);
        continue;
      }
      Vec<T> v[kLanes<T>];
      HSIC_UNROLL
      for (int k = 0; k < kLanes<T>; ++k)
        v[k] = j + k < tile.cols.size ? load_some(mirror + (j + k) * stride + i, tile.rows.size - i)
                                      : Vec<T>{};
      transpose<T>(v);
      HSIC_UNROLL
      for (int k = 0; k < kLanes<T>; ++k) store(values + (i + k) * kTile + j, v[k]);
    }
}

// The same of (M + Mᵀ)/2, less a typical value.
template <class T>
void read_symmetric(const Tile& tile, const T* matrix, Index stride, T typical, T* values) {
  read_transposed(tile, matrix, stride, values);
  const T* const own = matrix + tile.rows.begin * stride + tile.cols.begin;
  each_vector<T>(tile, [=](Index i, Index j, Index at) {
    const Vec<T> entries = load_some(own + i * stride + j, tile.cols.size - j);
    store(values + at, (entries - typical) / 2 + (load(values + at) - typical) / 2);
  });
}

// Into a matrix of n columns, and into the mirror image's place if the tile is `mirrored`.
template <class T>
void write_tile(const Tile& tile, const T* values, Index n, T* matrix, bool mirrored) {
  for (Index i = 0; i < tile.rows.size; ++i)
    std::copy_n(values + i * kTile, tile.cols.size,
                matrix + (tile.rows.begin + i) * n + tile.cols.begin);
  if (!mirrored) return;
  for (Index j = 0; j < tile.cols.size; j += kLanes<T>) {
    T* const to = matrix + (tile.cols.begin + j) * n + tile.rows.begin;
    if (j + kLanes<T> <= tile.cols.size) {
      for (Index i = 0; i < kTile; i += kLanes<T>)
        copy_transposed(values + i * kTile + j, kTile, to + i, n);
    } else {
      for (Index k = 0; j + k < tile.cols.size; ++k)
        for (Index i = 0; i < kTile; ++i) to[k * n + i] = values[i * kTile + j + k];
    }
  }
}

}  // namespace hsic
