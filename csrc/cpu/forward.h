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
  double rows[2][kTile], cols[2][kTile];  // A tile on the diagonal has only `cols`.
  Totals totals;
};

template <bool Squares, Index Width, class T>
void sum_tile(const Tile& tile, const T* k, const T* l, TileSums& sums) {
  constexpr int kVecs = Width / kWideLanes;
  Wide k_cols[kVecs] = {}, l_cols[kVecs] = {}, kk{}, kl{}, ll{}, squares{};
  RowParts<double> rows[2];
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
    rows[0].parts[i] = k_row, rows[1].parts[i] = l_row;
  }
  for (int side = 0; side < 2 && !tile.diagonal(); ++side)
    rows[side].write_sums(tile.rows.size, sums.rows[side]);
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

  // Writes the pass's terms and offsets, and in float32 each output's verdict.
  void finish(accuracy::Verdict* verdicts = nullptr) {
    constexpr Index kRun = 64;  // One output is too short a task.
    const Index outputs = pass_.outputs();
    std::atomic<bool> little_left{false};
    thread_pool_for(pass_).for_each(divide_up(outputs, kRun), [&](Index run) {
      for (Index output = run * kRun; output < std::min(outputs, (run + 1) * kRun); ++output)
        if ((!chosen_ || chosen_[output]) && finish(output, verdicts)) little_left = true;
    });
    if constexpr (!kSingle<T>) {
      if (!little_left || pass_.estimator.diagonal || earlier_) return;
      const Buffer<double> offsets(pass_.outputs() * 2 * n_);
      Pass again = pass_;
      again.offsets = offsets.data();
      Forward(again, chosen_, this).finish();
    }
  }

 private:
  struct Worker {
    Worker(const Pass& pass, Grid grid)
        : readers{{pass.inputs[0], grid}, {pass.inputs[1], grid}},
          sums(grid.block_tiles()),
          strips(grid.block_strips()) {}

    Reader<T> readers[2];
    Buffer<TileSums> sums;
    Buffer<Totals> strips;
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
        collect(output, block, worker, schedule.inner());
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
    with_width(tile, [&](auto width) {
      const auto sum = pass_.cka ? sum_tile<true, width, T> : sum_tile<kSingle<T>, width, T>;
      sum(tile, values[0].data, values[1].data, worker.sums[tile.index]);
    });
  }

  void collect(Index output, const Block& block, const Worker& worker, ThreadPool thread_pool) {
    (block.tiles() < 64 ? ThreadPool{} : thread_pool).for_each(block.strips(), [&](Index s) {
      const Span strip = block.strip(s), others = block.across(s);
      Totals totals;
      for (Index u = 0; u < others.tiles(); ++u) {
        const Tile tile = block.tile(strip, others.tile(u));
        const TileSums& found = worker.sums[tile.index];
        const bool as_rows = tile.rows.begin == strip.begin;
        if (as_rows) totals.add(found.totals, tile.diagonal() ? 1 : 2);
        for (int side = 0; side < 2; ++side) {
          const double* from = as_rows && !tile.diagonal() ? found.rows[side] : found.cols[side];
          double* to = pass_.offsets_of(output, side) + strip.begin;
          for (Index i = 0; i < strip.size; ++i) to[i] += from[i];
        }
      }
      worker.strips[s] = totals;
    });
    for (Index s = 0; s < block.strips(); ++s) totals_[output].add(worker.strips[s], 1);
  }

  // Returns whether centring has left little of either matrix.
  bool finish(Index output, accuracy::Verdict* verdicts) const {
    const Estimator& estimator = pass_.estimator;
    const Estimates found = estimate(estimator, output);
    double* const terms = pass_.terms + 3 * output;
    terms[0] = found.hsic[0][1];
    bool little_left = false;
    for (int side = 0; side < 2 && (pass_.cka || kSingle<T>); ++side) {
      const double square = found.hsic[side][side];
      const bool is_nothing = earlier_ && square < kNothingLeft * earlier_->uncentred(output, side);
      terms[1 + side] = is_nothing ? 0 : square;
      little_left |= terms[1 + side] < kLittleLeft * uncentred(output, side);
    }
    if (verdicts) verdicts[output] = accuracy::judge(moments(output, found), pass_.cka);
    for (int side = 0; side < 2; ++side) {
      double* sums = pass_.offsets_of(output, side);
      if (estimator.diagonal)
        for (Index i = 0; i < n_; ++i) sums[i] += diagonal(output, side)[i];
      to_offsets(estimator, sums, n_);
    }
    return little_left;
  }

  struct Estimates {
    Totals totals;      // With the diagonal, if the estimator counts it.
    double hsic[2][2];  // Of each side with each. [1][0] is not used.
  };

  Estimates estimate(const Estimator& estimator, Index output) const {
    Wide products[2][2] = {}, rows[2][2] = {}, sums[2] = {}, squared{};
    for (Index i = 0; i < n_; i += kWideLanes) {
      Wide own[2] = {}, row[2];
      for (int a = 0; a < 2; ++a) {
        if (estimator.diagonal) own[a] = load_some(diagonal(output, a) + i, n_ - i);
        sums[a] += row[a] = load_some(pass_.offsets_of(output, a) + i, n_ - i) + own[a];
      }
      for (int a = 0; a < 2; ++a)
        for (int b = a; b < 2; ++b)
          products[a][b] += own[a] * own[b], rows[a][b] += row[a] * row[b];
      squared += own[0] * own[1] * (own[0] * own[1]);
    }
    Estimates found{totals_[output], {}};
    found.totals.squared_products += sum_lanes<double>(squared);
    for (int a = 0; a < 2; ++a)
      for (int b = a; b < 2; ++b)
        found.hsic[a][b] = estimator.hsic(
            found.totals.products[a][b] += sum_lanes<double>(products[a][b]),
            sum_lanes<double>(rows[a][b]), sum_lanes<double>(sums[a]) * sum_lanes<double>(sums[b]));
    return found;
  }

  accuracy::Moments moments(Index output, const Estimates& found) const {
    const double scale = pass_.estimator.scale, cross = found.hsic[0][1];
    const double biased =
        pass_.estimator.diagonal ? 0 : estimate(Estimator::of(n_), output).hsic[0][1];
    const auto& [x, y] = pass_.inputs;
    return {double(n_),
            std::max(std::abs(cross), biased),
            cross,
            {found.hsic[0][0], found.hsic[1][1]},
            {scale * found.totals.products[0][0], scale * found.totals.products[1][1]},
            scale * scale * found.totals.squared_products,
            {accuracy::roughness(x.kernel, x.d), accuracy::roughness(y.kernel, y.d)}};
  }

  double uncentred(Index output, int side) const {
    return pass_.estimator.scale * totals_[output].products[side][side];
  }

  const Pass pass_;
  const char* chosen_;
  const Forward* earlier_;
  Index n_;
  Buffer<double> diagonals_;
  std::vector<Totals> totals_;
};

}  // namespace hsic
