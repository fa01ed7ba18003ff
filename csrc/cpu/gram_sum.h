// A sum of Gram matrices in fixed point, from which a term can be taken out again exactly.
// hsic_kernels/core/fixed_point.py describes the format.
#pragma once

#include <cmath>

#include "../shared/digits.h"
#include "gram.h"

namespace hsic {

class GramSum {
 public:
  explicit GramSum(const Bank& bank)
      : bank_(bank), to_units_(std::ldexp(1.0, -bank.lowest)), ceiling_(ceiling_of(bank)) {}

  void clear() const { std::fill_n(bank_.gram_sum, bank_.n * bank_.n * bank_.digits, 0); }

  void prefetch(Index i, Index j, Index entries) const {
    for (Index k = 0; k < entries * bank_.digits; k += 8)
      __builtin_prefetch(sum_entry(bank_, i, j) + k);
  }

  // Adds `sign` times the terms of slot i with the slots from j on that `lanes` has a bit for.
  // There is one copy of this code, so that a term leaves with the very bits that it came with.
  HSIC_ONE_COPY void add_terms(Index i, Index j, Wide distances, unsigned lanes, int sign) const {
    Wide g = distances / 2;
    const Wide s = at_most(distances * bank_.inverse * bank_.inverse, splat(0x1p1000));
    with_kernel_function(bank_.kernel, Level<double>{kMostScales},
                         [&](auto function) { g = distances * 0 - function(s).value; });
    g *= to_units_;
    g = g < ceiling_ ? at_least(g, Wide{}) : splat(ceiling_);
    for (; lanes; lanes &= lanes - 1) {
      const int lane = __builtin_ctz(lanes);
      const Digits term = Digits::of(g[lane], bank_);
      std::uint64_t* const digits = sum_entry(bank_, i, j + lane) + term.place;
      digits[0] += sign * term.high;
      digits[-1] += sign * term.low;
    }
  }

  // The centred mean over classes, for the first `size` slots.
  void read(Index size, const Estimator& centring, ThreadPool thread_pool, double* matrix) const {
    const double factor = -1 / to_units_ / bank_.classes;
    const Block all{{0, size}, {0, size}, 0};
    const Index run = divide_up(112, bank_.digits);
    thread_pool.for_each(all.tiles(), [&](Index t) {
      const Tile tile = all.tile(t);
      TileBuffer<double> values;
      // A few rows at a time, so that the transposed entries are read in runs too.
      for (Index top = 0; top < tile.rows.size; top += run)
        for (Index j = 0; j < tile.cols.size; ++j) {
          const Index row = tile.rows.begin, col = tile.cols.begin + j;
          prefetch(std::min(col + 4, size - 1), row + top, run);
          for (Index i = top; i < std::min(top + run, tile.rows.size); ++i)
            values.data[i * kTile + j] = factor * read_sum(bank_, row + i, col);
        }
      write_tile(tile, values.data, size, matrix, !tile.diagonal());
    });
    centre_matrix(matrix, size, centring, thread_pool);
  }

 private:
  const Bank bank_;
  const double to_units_, ceiling_;
};

}  // namespace hsic
