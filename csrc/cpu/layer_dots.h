// The Gram matrix of a few very long rows, as a small batch of a network's activations has.
//
// With so few rows, the general product would spend its time on packing them, on the half of each
// square that lies below the diagonal, and on waiting for memory. Here a vector runs along a row,
// so nothing is transposed, and the next columns are asked for between the products.
#pragma once

#include "layer_columns.h"

namespace hsic {

constexpr Index kFewRows = 64;

// Writes the products over these columns to a tile of float64, with zeros past its last column.
// They come less their mean, which centring removes anyway, and which in very long rows would take
// the digits of a stored entry. Returns the sum of the squares that rounding was relative to.
template <class T>
double write_dot_products(ColumnReader<T>& source, Index n, Span cols, double* tile) {
  // So many rows meet so many others in registers. Each lane of a sum takes a run of chunks in T.
  constexpr Index kDown = 4, kAcross = kRegisterRows * kRegisterVecs < 16 ? 2 : 4;
  constexpr Index kDepth = 1024 / sizeof(T), kStride = kDepth + kLanes<T>, kRun = 16 * kDepth;
  constexpr Index kBlockSize = kDown * kAcross * kLanes<T>;
  const Index height = round_up(n, kDown), blocks = triangle(height / kDown) * kDown / kAcross;
  const Index rows_ahead = divide_up(n, blocks);
  const Buffer<T> rows(height * kStride), lanes(blocks * kBlockSize);
  std::fill(&rows[n * kStride], &rows[height * kStride], T(0));
  std::fill_n(tile, height * kTile, 0.0);
  Wide squares{};
  for (Index done = 0; done < cols.size; done += kDepth) {
    stop_if_interrupted();
    const Index depth = std::min(kDepth, cols.size - done);
    const bool ends_run = (done + depth) % kRun == 0 || done + depth == cols.size;
    source.select({cols.begin + done, depth});
    source.copy_rows(rows.data(), kStride);
    T* kept = lanes.data();
    Index ahead = 0;
    for (Index i = 0; i < height; i += kDown)
      for (Index j = i; j < height; j += kAcross, kept += kBlockSize) {
        for (Index r = 0; r < rows_ahead && ahead < n; ++r) source.prefetch_next(ahead++);
        Vec<T> sums[kDown * kAcross] = {};
        const T *const left = &rows[i * kStride], *const right = &rows[j * kStride];
        for (Index k = 0; k < depth; k += kLanes<T>) {
          HSIC_UNROLL
          for (Index s = 0; s < kDown * kAcross; ++s)
            sums[s] +=
                load(left + s / kAcross * kStride + k) * load(right + s % kAcross * kStride + k);
        }
        HSIC_UNROLL
        for (Index s = 0; s < kDown * kAcross; ++s) {
          T* const own = kept + s * kLanes<T>;
          store(own, done % kRun ? sums[s] + load(own) : sums[s]);
        }
        for (Index s = 0; ends_run && s < kDown * kAcross; ++s) {
          const Index row = i + s / kAcross, col = j + s % kAcross;
          Wide total{};
          for (Index k = 0; k < kLanes<T>; k += kWideLanes) {
            const Wide part = load_wide(kept + s * kLanes<T> + k);
            total += part, squares += row < col ? part * part : Wide{};
          }
          tile[row * kTile + col] += sum_lanes<double>(total);
        }
      }
  }
  double mean = 0;
  for (Index i = 0; i < n; ++i)
    for (Index j = i + 1; j < n; ++j) mean += tile[i * kTile + j];
  mean /= triangle(n - 1);
  for (Index i = 0; i < n; ++i)
    for (Index j = i; j < n; ++j) tile[j * kTile + i] = tile[i * kTile + j] -= mean;
  return 2 * sum_lanes<double>(squares);
}

}  // namespace hsic
