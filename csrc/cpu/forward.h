// HSIC = scale (sum of K∘L - 2 row k·l + total (sum of k)(sum of l)), with row sums k and l.
//
// One pass over the tiles on and above the diagonal. A thread takes a tile from inner products to
// its share of these sums without leaving its cache. The products and sums are float64, so the
// result is the exact HSIC of the rounded entries, and the cancellation above costs nothing.
#pragma once

#include <numeric>

#include "source.h"

namespace hsic {

// Of the entries off the diagonal.
struct TileSums {
  double rows[2][kTile], cols[2][kTile];
  double products, squared_products;
};

template <class T>
void sum_tile(const Tile& tile, const T* k, const T* l, TileSums& sums) {
  constexpr int kVecs = kTile / kWideLanes;
  Wide k_cols[kVecs] = {}, l_cols[kVecs] = {}, products[2] = {}, squares[2] = {};
  for (Index i = 0; i < tile.rows.size; ++i) {
    Wide k_row{}, l_row{};
    HSIC_UNROLL
    for (int v = 0; v < kVecs; ++v) {
      const Index at = i * kTile + v * kWideLanes;
      const Wide a = load_wide(k + at), b = load_wide(l + at), product = a * b;
      k_row += a, k_cols[v] += a;
      l_row += b, l_cols[v] += b;
      products[v % 2] += product;
      squares[v % 2] += product * product;
    }
    sums.rows[0][i] = sum_lanes<double>(k_row);
    sums.rows[1][i] = sum_lanes<double>(l_row);
  }
  std::memcpy(sums.cols[0], k_cols, sizeof k_cols);
  std::memcpy(sums.cols[1], l_cols, sizeof l_cols);
  const double copies = tile.diagonal() ? 1 : 2;
  sums.products = copies * sum_lanes<double>(products[0] + products[1]);
  sums.squared_products = copies * sum_lanes<double>(squares[0] + squares[1]);
}

// Turns the row sums of a matrix into the offsets that centre it.
inline void to_offsets(const Estimator& estimator, double* sums, Index n) {
  const double half_total = estimator.total * std::accumulate(sums, sums + n, 0.0) / 2;
  for (Index i = 0; i < n; ++i) sums[i] = estimator.row * sums[i] - half_total;
}

template <class T>
class Forward {
 public:
  explicit Forward(const Problem& problem)
      : problem_(problem),
        n_(problem.n()),
        diagonals_(problem.outputs() * 2 * n_),
        totals_(problem.outputs()) {}

  // Returns the outputs whose value is so far below its terms that float32 cannot vouch for it.
  // `biased` is the estimator that a value near zero is judged against.
  std::vector<Index> run(const Estimator& biased, T* values) {
    sum_tiles();
    std::vector<Index> doubtful;
    for (Index output = 0; output < problem_.outputs(); ++output) {
      const Estimator& estimator = problem_.estimator;
      const double value = estimate(estimator, output);
      const double size = std::max(std::abs(value), estimate(biased, output));
      const double terms = estimator.scale * std::sqrt(totals_[output].squared_products);
      if (kSingle<T> && !(terms <= kMostCancellation * size)) doubtful.push_back(output);
      values[output] = T(value);
      for (int side = 0; side < 2; ++side) {
        double* sums = problem_.offsets_of(output, side);
        if (estimator.diagonal)
          for (Index i = 0; i < n_; ++i) sums[i] += diagonal(output, side)[i];
        to_offsets(estimator, sums, n_);
      }
    }
    return doubtful;
  }

 private:
  // Each term is off by a few parts in 1e7, at random. This much cancellation keeps their sum well
  // inside 1e-5.
  static constexpr double kMostCancellation = 6;

  struct Totals {
    double products = 0, squared_products = 0;
  };

  struct Worker {
    Worker(const Problem& problem, Grid grid)
        : readers{{problem.inputs[0], grid}, {problem.inputs[1], grid}}, sums(grid.block_tiles()) {}

    Reader<T> readers[2];
    Buffer<TileSums> sums;
  };

  double* diagonal(Index output, int side) const { return &diagonals_[(2 * output + side) * n_]; }

  void sum_tiles() {
    const Grid grid = grid_of(problem_);
    const auto& [x, y] = problem_.inputs;
    const Crew crew(team_of(problem_), problem_.outputs(), grid.block_tiles(),
                    Pairs<T>::bytes(x, grid) + Pairs<T>::bytes(y, grid) +
                        grid.block_tiles() * sizeof(TileSums));
    std::vector<Worker> workers = crew.hire<Worker>(problem_, grid);
    Source<T> sources[2] = {{problem_, 0, false}, {problem_, 1, false}};
    std::fill_n(problem_.offsets, problem_.outputs() * 2 * n_, 0.0);
    grid.each_block([&](const Block& block) {
      const Stored<T> stored[2] = {sources[0].matrices(block), sources[1].matrices(block)};
      crew.each([&](Index w, Index output) {
        Worker& worker = workers[w];
        for (int side = 0; side < 2; ++side)
          worker.readers[side].seek(output, block, stored[side], crew.inner());
        crew.inner().each(block.tiles(), [&](Index t) { visit(worker, output, block.tile(t)); });
        for (Index t = 0; t < block.tiles(); ++t) collect(output, block.tile(t), worker.sums[t]);
      });
    });
  }

  void visit(Worker& worker, Index output, const Tile& tile) const {
    TileBuffer<T> values[2];
    for (int side = 0; side < 2; ++side) {
      T* entries = values[side].data;
      worker.readers[side].read(tile, entries, entries);
      if (tile.diagonal())
        for (Index i = 0; i < tile.rows.size; ++i)
          diagonal(output, side)[tile.rows.begin + i] = entries[i * kTile + i];
      clear_diagonal(tile, entries);
    }
    sum_tile(tile, values[0].data, values[1].data, worker.sums[tile.index]);
  }

  void collect(Index output, const Tile& tile, const TileSums& sums) {
    totals_[output].products += sums.products;
    totals_[output].squared_products += sums.squared_products;
    for (int side = 0; side < 2; ++side) {
      double* to = problem_.offsets_of(output, side);
      for (Index i = 0; i < tile.rows.size; ++i) to[tile.rows.begin + i] += sums.rows[side][i];
      if (tile.diagonal()) continue;
      for (Index j = 0; j < tile.cols.size; ++j) to[tile.cols.begin + j] += sums.cols[side][j];
    }
  }

  double estimate(const Estimator& estimator, Index output) const {
    const double *k = problem_.offsets_of(output, 0), *l = problem_.offsets_of(output, 1);
    double products = totals_[output].products, rows = 0, k_total = 0, l_total = 0;
    for (Index i = 0; i < n_; ++i) {
      const double k_own = estimator.diagonal ? diagonal(output, 0)[i] : 0;
      const double l_own = estimator.diagonal ? diagonal(output, 1)[i] : 0;
      products += k_own * l_own;
      rows += (k[i] + k_own) * (l[i] + l_own);
      k_total += k[i] + k_own;
      l_total += l[i] + l_own;
    }
    return estimator.scale *
           (products - 2 * estimator.row * rows + estimator.total * k_total * l_total);
  }

  const Problem& problem_;
  Index n_;
  Buffer<double> diagonals_;
  std::vector<Totals> totals_;
};

}  // namespace hsic
