// Sums along the rows and the columns of one tile of W, the weights of pullback.h. Its margin must
// be clear. A tile on the diagonal is symmetric, so it gets only the sums for its columns.
#pragma once

#include "product.h"

namespace hsic {

// The sums of W itself. In short runs, so that they round less than the product that they are taken
// from.
template <class T>
void sum_lines(const Tile& tile, const T* w, T* row_sums, T* col_sums) {
  RowParts<T> rows;
  with_width(tile, [&](auto width) {
    constexpr int kVecs = width / kLanes<T>, kRun = 8;
    Vec<T> cols[kVecs] = {};
    for (Index top = 0; top < tile.rows.size; top += kRun) {
      Vec<T> run[kVecs] = {};
      for (Index i = top; i < std::min(top + kRun, tile.rows.size); ++i) {
        Vec<T> row{};
        HSIC_UNROLL
        for (int v = 0; v < kVecs; ++v) {
          const Vec<T> entries = load(w + i * kTile + v * kLanes<T>);
          row += entries, run[v] += entries;
        }
        rows.parts[i] = row;
      }
      for (int v = 0; v < kVecs; ++v) cols[v] += run[v];
    }
    std::memcpy(col_sums, cols, sizeof cols);
  });
  if (!tile.diagonal()) rows.write_sums(tile.rows.size, row_sums);
}

// For feature k and so many vectors of columns from j on. The rows' sums are added to `parts`.
template <int Vecs, bool Rows, class T>
HSIC_INLINE void sum_some_differences(Index height, const T* w, Panels<T> rows, Panels<T> cols,
                                      Index k, Index j, T* line, Vec<T>* parts) {
  Vec<T> own[Vecs], sums[Vecs] = {};
  HSIC_UNROLL
  for (int v = 0; v < Vecs; ++v) own[v] = load(cols.at(j + v * kLanes<T>, k));
  for (Index top = 0; top < height; top += kPanel) {
    const T* const others = rows.at(top, k);
    for (Index i = top, end = std::min(top + kPanel, height); i < end; ++i) {
      const T other = others[i - top];
      Vec<T> row = Rows && j ? parts[i] : Vec<T>{};
      HSIC_UNROLL
      for (int v = 0; v < Vecs; ++v) {
        const Vec<T> term = load(w + i * kTile + j + v * kLanes<T>) * (other - own[v]);
        sums[v] += term, row -= term;
      }
      if (Rows) parts[i] = row;
    }
  }
  HSIC_UNROLL
  for (int v = 0; v < Vecs; ++v) store(line + j + v * kLanes<T>, sums[v]);
}

// The sums of W_ij times (the other row - this one), from the tile's two packed strips. `lines`
// gets kTile numbers for each of the d features of the columns, and then the same for the rows.
template <class T>
void sum_differences(const Tile& tile, const T* w, Panels<T> rows, Panels<T> cols, Index d,
                     T* lines) {
  const Index height = tile.rows.size, end = round_up(tile.cols.size, kLanes<T>);
  const auto sum = [&](auto both) {
    for (Index k = 0; k < d; ++k) {
      RowParts<T> row;
      T* const line = lines + k * kTile;
      Index j = 0;
      for (; j + 4 * kLanes<T> <= end; j += 4 * kLanes<T>)
        sum_some_differences<4, both>(height, w, rows, cols, k, j, line, row.parts);
      for (; j + 2 * kLanes<T> <= end; j += 2 * kLanes<T>)
        sum_some_differences<2, both>(height, w, rows, cols, k, j, line, row.parts);
      if (j < end) sum_some_differences<1, both>(height, w, rows, cols, k, j, line, row.parts);
      if (both) row.write_sums(height, line + d * kTile);
    }
  };
  tile.diagonal() ? sum(std::false_type{}) : sum(std::true_type{});
}

}  // namespace hsic
