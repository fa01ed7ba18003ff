// The gradients of HSIC. For either input, dHSIC/dK is scale times the other's centred Gram matrix.
//
// An input is "paired" if it has a member for each output. A tile of each input then serves both
// gradients. Otherwise it is "pooled": each of its members takes part in every output, so the
// other input's matrices are summed first, weighted by the output gradient.
//
// For CKA, an input is paired, and its own centred matrix joins the other's, twice.
#pragma once

#include "pullback.h"
#include "source.h"

namespace hsic {

template <class T>
class Backward {
 public:
  // `grad_output` has the derivatives by each output's HSIC, or by its three terms for CKA.
  Backward(const Pass& pass, const double* grad_output, const Gradient (&gradients)[2])
      : pass_(pass),
        grid_(grid_of(pass)),
        grad_output_(grad_output),
        gradients_{gradients[0], gradients[1]},
        sources_{{pass, 0, true}, {pass, 1, true}},
        totals_{{pass.inputs[0], gradients[0]}, {pass.inputs[1], gradients[1]}} {}

  void run() {
    Gradient paired[2] = {};
    for (int side = 0; side < 2; ++side) {
      if (!pass_.averaged(side) && pass_.inputs[side].count == pass_.outputs()) {
        paired[side] = gradients_[side];
      } else if (gradients_[side].wanted()) {
        pull_pooled(side);
      }
    }
    if (paired[0].wanted() || paired[1].wanted()) pull_paired(paired);
  }

 private:
  struct Worker {
    Worker(const Pass& pass, const Gradient (&gradients)[2], Grid grid)
        : readers{{pass.inputs[0], grid}, {pass.inputs[1], grid}},
          pullbacks{{pass.inputs[0], gradients[0], grid}, {pass.inputs[1], gradients[1], grid}},
          wanted{gradients[0].wanted(), gradients[1].wanted()} {}

    Reader<T> readers[2];
    Pullback<T> pullbacks[2];
    bool wanted[2];
  };

  BatchSchedule schedule_for(Index members, const Gradient (&gradients)[2]) const {
    Index bytes = 0;
    for (int side = 0; side < 2; ++side) {
      bytes += Pairs<T>::bytes(pass_.inputs[side], grid_);
      if (gradients[side].wanted()) bytes += Pullback<T>::bytes(pass_.inputs[side], grid_);
    }
    return {thread_pool_for(pass_), members, grid_.block_tiles(), bytes};
  }

  void pull_paired(const Gradient (&gradients)[2]) {
    const BatchSchedule schedule = schedule_for(pass_.outputs(), gradients);
    std::vector<Worker> workers = schedule.make_workers<Worker>(pass_, gradients, grid_);
    grid_.each_block([&](const Block& block) {
      const Stored<T> stored[2] = {sources_[0].matrices(block), sources_[1].matrices(block)};
      schedule.for_each([&](Index w, Index output) {
        const double* offsets[2] = {pass_.offsets_of(output, 0), pass_.offsets_of(output, 1)};
        const double* three = pass_.cka ? grad_output_ + 3 * output : nullptr;
        pull(workers[w], block, output, stored, offsets, three ? 1 : grad_output_[output], three,
             schedule.inner());
      });
    });
  }

  void pull_pooled(int side) {
    const int other = 1 - side;
    const Index members = pass_.inputs[side].count;
    // The weights are at most 1, so that their sum stays in range in float32.
    std::vector<double> weights(grad_output_, grad_output_ + pass_.outputs()), offsets(grid_.n);
    double largest = std::numeric_limits<double>::min();
    for (double weight : weights) largest = std::max(largest, std::abs(weight));
    for (Index output = 0; output < pass_.outputs(); ++output) {
      weights[output] /= largest;
      const double* own = pass_.offsets_of(output, other);
      for (Index i = 0; i < grid_.n; ++i) offsets[i] += weights[output] * own[i];
    }
    WeightedSum<T> weighted_sum(pass_.inputs[other], grid_, thread_pool_for(pass_),
                                std::move(weights));
    const Buffer<T> mixed(grid_.block_tiles() * kTileSize);

    Gradient gradients[2] = {};
    gradients[side] = gradients_[side];
    const BatchSchedule schedule = schedule_for(members, gradients);
    std::vector<Worker> workers = schedule.make_workers<Worker>(pass_, gradients, grid_);
    grid_.each_block([&](const Block& block) {
      weighted_sum.compute(block, sources_[other].members(block), offsets.data(), mixed.data());
      Stored<T> stored[2];
      stored[side] = sources_[side].members(block);
      stored[other] = {Stored<T>::values, mixed.data()};
      schedule.for_each([&](Index w, Index member) {
        pull(workers[w], block, member, stored, {}, largest / members, nullptr, schedule.inner());
      });
    });
  }

  struct Term {
    const T* values;
    const double* offsets;
    double weight;
  };

  // The weighted sum of two centred tiles.
  static void blend(const Tile& tile, Term a, Term b, T* to) {
    alignas(64) double rows[kTile], cols[kTile] = {};
    const auto offset = [&](Index i) { return a.weight * a.offsets[i] + b.weight * b.offsets[i]; };
    for (Index i = 0; i < tile.rows.size; ++i) rows[i] = offset(tile.rows.begin + i);
    for (Index j = 0; j < tile.cols.size; ++j) cols[j] = offset(tile.cols.begin + j);
    each_vector<double>(tile, [&](Index i, Index j, Index at) {
      const Wide sum = a.weight * load_wide(a.values + at) + b.weight * load_wide(b.values + at);
      store_wide(to + at, sum - (rows[i] + load(cols + j)));
    });
    clear_margin(tile, to);
  }

  // One block of one member. A matrix without offsets is centred already. For CKA, the
  // `three` output gradients go into G itself: apart from the matrices, they may leave float32.
  void pull(Worker& worker, const Block& block, Index member, const Stored<T> (&stored)[2],
            const double* const (&offsets)[2], double grad_output, const double* three,
            ThreadPool thread_pool) {
    const bool needs_values[2] = {three || worker.wanted[1], three || worker.wanted[0]};
    for (int side = 0; side < 2; ++side) {
      worker.readers[side].seek(member, block, stored[side], thread_pool, needs_values[side]);
      worker.pullbacks[side].start(member, grad_output * pass_.estimator.scale, totals_[side]);
    }
    thread_pool.for_each(block.tiles(), [&](Index t) {
      const Tile tile = block.tile(t);
      TileBuffer<T> scratch[2], values[2], slopes[2], blended;
      const T* pairs[2];
      for (int side = 0; side < 2; ++side) {
        const bool own = worker.wanted[side];
        pairs[side] = worker.readers[side].read(tile, own ? scratch[side].data : values[side].data,
                                                needs_values[side] ? values[side].data : nullptr,
                                                own ? slopes[side].data : nullptr);
      }
      for (int side = 0; side < 2; ++side) {
        if (!worker.wanted[side]) continue;
        T* const g = three ? blended.data : values[1 - side].data;
        if (three) {
          blend(tile, {values[1 - side].data, offsets[1 - side], three[0]},
                {values[side].data, offsets[side], 2 * three[1 + side]}, g);
        } else if (offsets[1 - side]) {
          centre(tile, g, offsets[1 - side], g);
        }
        if (!pass_.estimator.diagonal) clear_diagonal(tile, g);
        worker.pullbacks[side].add(tile, worker.readers[side], g, pairs[side], slopes[side].data);
      }
    });
    for (int side = 0; side < 2; ++side)
      if (worker.wanted[side])
        worker.pullbacks[side].apply(block, worker.readers[side].frame(), thread_pool);
  }

  const Pass pass_;
  Grid grid_;
  const double* grad_output_;
  Gradient gradients_[2];
  Source<T> sources_[2];
  GradientSums<T> totals_[2];
};

}  // namespace hsic
