// HSIC = scale (sum of K∘L - 2 row k·l + total (sum of k)(sum of l)), with row sums k and l.
//
// One pass over the tiles on and above the diagonal. A thread takes a tile from inner products to
// its share of these sums without leaving its cache. The products and sums are float64, so the
// result is the exact HSIC of the rounded entries, and the cancellation above costs nothing.
#pragma once

#include <numeric>

#include "../shared/accuracy.h"
#include "source.h"

namespace hsic {

// Sums over the entries off the diagonal. Only products[0][1] is needed for HSIC. The others give
// the squares, and tell how much of the entries cancels.
struct Totals {
  double products[2][2] = {};  // Of K∘K, K∘L and L∘L. [1][0] is not used.
  double squared_products = 0;

  void add(const Totals& other, double copies) {
    for (int a = 0; a < 2; ++a)
      for (int b = a; b < 2; ++b) products[a][b] += copies * other.products[a][b];
    squared_products += copies * other.squared_products;
  }
};

struct TileSums {
  double rows[2][kTile], cols[2][kTile];
  Totals totals;
};

template <bool Squares, class T, Index Width = kTile>
void sum_tile(const Tile& tile, const T* k, const T* l, TileSums& sums) {
  if constexpr (Width > 16) {
    if (2 * tile.cols.size <= Width) return sum_tile<Squares, T, Width / 2>(tile, k, l, sums);
  }
  constexpr int kVecs = Width / kWideLanes;
  Wide k_cols[kVecs] = {}, l_cols[kVecs] = {}, kk{}, kl{}, ll{}, squares{};
  for (Index i = 0; i < tile.rows.size; ++i) {
    Wide k_row{}, l_row{};
    HSIC_UNROLL
    for (int v = 0; v < kVecs; ++v) {
      const Index at = i * kTile + v * kWideLanes;
      const Wide a = load_wide(k + at), b = load_wide(l + at), product = a * b;
      k_row += a, k_cols[v] += a;
      l_row += b, l_cols[v] += b;
      kl += product;
      if (Squares) kk += a * a, ll += b * b;
      if (kSingle<T>) squares += product * product;
    }
    sums.rows[0][i] = sum_lanes<double>(k_row);
    sums.rows[1][i] = sum_lanes<double>(l_row);
  }
  std::memcpy(sums.cols[0], k_cols, sizeof k_cols);
  std::memcpy(sums.cols[1], l_cols, sizeof l_cols);
  sums.totals = {{{sum_lanes<double>(kk), sum_lanes<double>(kl)}, {0, sum_lanes<double>(ll)}},
                 sum_lanes<double>(squares)};
}

// Turns the row sums of a matrix into the offsets that centre it.
inline void to_offsets(const Estimator& estimator, double* sums, Index n) {
  const double half_total = estimator.total * std::accumulate(sums, sums + n, 0.0) / 2;
  for (Index i = 0; i < n; ++i) sums[i] = estimator.row * sums[i] - half_total;
}

template <class T>
class Forward {
 public:
  // Sums the tiles of the `chosen` outputs, or of all if that is null. The offsets of an `earlier`
  // pass are taken off each entry.
  explicit Forward(const Pass& pass, const char* chosen = nullptr, const Forward* earlier = nullptr)
      : pass_(pass),
        chosen_(chosen),
        earlier_(earlier),
        n_(pass.n()),
        diagonals_(pass.outputs() * 2 * n_),
        totals_(pass.outputs()) {
    if (pass.tiles.partial()) std::fill_n(diagonals_.data(), pass.outputs() * 2 * n_, 0.0);
    sum_tiles();
  }

  // As the Sums of hsic_kernels/core/estimators.py.
  void write_sums(double* to) const {
    for (Index output = 0; output < pass_.outputs(); ++output) {
      to = std::copy_n(pass_.offsets_of(output, 0), 2 * n_, to);
      to = std::copy_n(diagonal(output, 0), 2 * n_, to);
      const auto& [products, squared] = totals_[output];
      for (double sum : {products[0][1], products[0][0], products[1][1], squared}) *to++ = sum;
    }
  }

  // Writes the pass's terms and offsets. In float32 it also calls report(output, verdict).
  template <class F = std::nullptr_t>
  void finish([[maybe_unused]] F report = nullptr) {
    const Estimator& estimator = pass_.estimator;
    bool little_left = false;
    for (Index output = 0; output < pass_.outputs(); ++output) {
      if (chosen_ && !chosen_[output]) continue;
      double* const terms = pass_.terms + 3 * output;
      terms[0] = estimate(estimator, output, 0, 1);
      for (int side = 0; side < 2 && (pass_.cka || kSingle<T>); ++side) {
        terms[1 + side] = square(output, side);
        little_left |= terms[1 + side] < kLittleLeft * uncentred(output, side);
      }
      if constexpr (kSingle<T>) report(output, accuracy::judge(moments(output), pass_.cka));
      for (int side = 0; side < 2; ++side) {
        double* sums = pass_.offsets_of(output, side);
        if (estimator.diagonal)
          for (Index i = 0; i < n_; ++i) sums[i] += diagonal(output, side)[i];
        to_offsets(estimator, sums, n_);
      }
    }
    if constexpr (!kSingle<T>) {
      if (!little_left || estimator.diagonal || earlier_) return;
      const Buffer<double> offsets(pass_.outputs() * 2 * n_);
      Pass again = pass_;
      again.offsets = offsets.data();
      Forward(again, chosen_, this).finish();
    }
  }

 private:
  struct Worker {
    Worker(const Pass& pass, Grid grid)
        : readers{{pass.inputs[0], grid}, {pass.inputs[1], grid}}, sums(grid.block_tiles()) {}

    Reader<T> readers[2];
    Buffer<TileSums> sums;
  };

  double* diagonal(Index output, int side) const { return &diagonals_[(2 * output + side) * n_]; }

  void sum_tiles() {
    const Grid grid = grid_of(pass_);
    const auto& [x, y] = pass_.inputs;
    const BatchSchedule schedule(thread_pool_for(pass_), pass_.outputs(), grid.block_tiles(),
                                 Pairs<T>::bytes(x, grid) + Pairs<T>::bytes(y, grid) +
                                     grid.block_tiles() * sizeof(TileSums));
    std::vector<Worker> workers = schedule.make_workers<Worker>(pass_, grid);
    Source<T> sources[2] = {{pass_, 0, false}, {pass_, 1, false}};
    std::fill_n(pass_.offsets, pass_.outputs() * 2 * n_, 0.0);
    grid.each_block([&](const Block& block) {
      const Stored<T> stored[2] = {sources[0].matrices(block), sources[1].matrices(block)};
      schedule.for_each([&](Index w, Index output) {
        if (chosen_ && !chosen_[output]) return;
        Worker& worker = workers[w];
        for (int side = 0; side < 2; ++side)
          worker.readers[side].seek(output, block, stored[side], schedule.inner());
        schedule.inner().for_each(block.tiles(),
                                  [&](Index t) { visit(worker, output, block.tile(t)); });
        collect(output, block, worker.sums.data(), schedule.inner());
      });
    });
  }

  void visit(Worker& worker, Index output, const Tile& tile) const {
    TileBuffer<T> values[2];
    for (int side = 0; side < 2; ++side) {
      T* entries = values[side].data;
      worker.readers[side].read(tile, entries, entries);
      if (earlier_) centre(tile, entries, earlier_->pass_.offsets_of(output, side), entries);
      if (tile.diagonal())
        for (Index i = 0; i < tile.rows.size; ++i)
          diagonal(output, side)[tile.rows.begin + i] = entries[i * kTile + i];
      clear_diagonal(tile, entries);
    }
    const auto sum = pass_.cka ? sum_tile<true, T> : sum_tile<kSingle<T>, T>;
    sum(tile, values[0].data, values[1].data, worker.sums[tile.index]);
  }

  void collect(Index output, const Block& block, const TileSums* sums, ThreadPool thread_pool) {
    std::vector<Totals> totals(block.strips());
    (block.tiles() < 64 ? ThreadPool{} : thread_pool).for_each(block.strips(), [&](Index s) {
      const Span strip = block.strip(s), others = block.across(s);
      for (Index u = 0; u < others.tiles(); ++u) {
        const Tile tile = block.tile(strip, others.tile(u));
        const TileSums& found = sums[tile.index];
        const bool as_rows = tile.rows.begin == strip.begin;
        if (as_rows) totals[s].add(found.totals, tile.diagonal() ? 1 : 2);
        for (int side = 0; side < 2; ++side) {
          const double* from = as_rows ? found.rows[side] : found.cols[side];
          double* to = pass_.offsets_of(output, side) + strip.begin;
          for (Index i = 0; i < strip.size; ++i) to[i] += from[i];
        }
      }
    });
    for (const Totals& some : totals) totals_[output].add(some, 1);
  }

  accuracy::Moments moments(Index output) const {
    const Estimator& estimator = pass_.estimator;
    Totals totals = totals_[output];
    for (Index i = 0; estimator.diagonal && i < n_; ++i) {
      const double k = diagonal(output, 0)[i], l = diagonal(output, 1)[i];
      totals.add({{{k * k, k * l}, {0, l * l}}, k * l * k * l}, 1);
    }
    const double *terms = pass_.terms + 3 * output, scale = estimator.scale;
    const double biased = estimator.diagonal ? 0 : estimate(Estimator::of(n_), output, 0, 1);
    const auto& [x, y] = pass_.inputs;
    return {double(n_),
            std::max(std::abs(terms[0]), biased),
            terms[0],
            {terms[1], terms[2]},
            {scale * totals.products[0][0], scale * totals.products[1][1]},
            scale * scale * totals.squared_products,
            {accuracy::roughness(x.kernel, x.d), accuracy::roughness(y.kernel, y.d)}};
  }

  // HSIC of a side with itself.
  double square(Index output, int side) const {
    const double value = estimate(pass_.estimator, output, side, side);
    return earlier_ && value < kNothingLeft * earlier_->uncentred(output, side) ? 0 : value;
  }

  double uncentred(Index output, int side) const {
    return pass_.estimator.scale * totals_[output].products[side][side];
  }

  // HSIC of side a with side b, from the row sums.
  double estimate(const Estimator& estimator, Index output, int a, int b) const {
    const double *k = pass_.offsets_of(output, a), *l = pass_.offsets_of(output, b);
    double products = totals_[output].products[a][b], rows = 0, k_total = 0, l_total = 0;
    for (Index i = 0; i < n_; ++i) {
      const double k_own = estimator.diagonal ? diagonal(output, a)[i] : 0;
      const double l_own = estimator.diagonal ? diagonal(output, b)[i] : 0;
      products += k_own * l_own;
      rows += (k[i] + k_own) * (l[i] + l_own);
      k_total += k[i] + k_own;
      l_total += l[i] + l_own;
    }
    return estimator.hsic(products, rows, k_total * l_total);
  }

  const Pass pass_;
  const char* chosen_;
  const Forward* earlier_;
  Index n_;
  Buffer<double> diagonals_;
  std::vector<Totals> totals_;
};

}  // namespace hsic
