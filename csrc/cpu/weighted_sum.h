// One block of a weighted sum of Gram matrices: sum over members m of weight[m] K_m.
//
// HSIC is linear in each Gram matrix, so the other input then needs one pass and one backward
// product however many members there are. Each worker adds its members up in float64.
#pragma once

#include "reader.h"

namespace hsic {

template <class T>
class WeightedSum {
 public:
  WeightedSum(const Input& input, Grid grid, ThreadPool thread_pool, std::vector<double> weights)
      : thread_pool_(thread_pool),
        weights_(std::move(weights)),
        schedule_(thread_pool, weights_.size(), grid.block_tiles(),
                  Pairs<T>::bytes(input, grid) + grid.block_tiles() * kTileSize * sizeof(double)),
        workers_(schedule_.make_workers<Worker>(input, grid)) {}

  // The plain mean.
  WeightedSum(const Input& input, Grid grid, ThreadPool thread_pool)
      : WeightedSum(input, grid, thread_pool, std::vector<double>(input.count, 1.0 / input.count)) {
  }

  // Centres the sum too, if there are offsets.
  void compute(const Block& block, Stored<T> stored, const double* offsets, T* out) {
    schedule_.for_each([&](Index w, Index member) { add_member(w, member, block, stored); });
    finish(block, offsets, out);
  }

  // The two steps of `compute`, for a caller that has more to do for each member.
  const BatchSchedule& schedule() const { return schedule_; }

  void add_member(Index w, Index member, const Block& block, Stored<T> stored) {
    Worker& worker = workers_[w];
    worker.reader.seek(member, block, stored, schedule_.inner());
    schedule_.inner().for_each(block.tiles(), [&](Index t) {
      const Tile tile = block.tile(t).halved();
      TileBuffer<T> values;
      worker.reader.read(tile, values.data, values.data);
      double* sums = &worker.sums[t * kTileSize];
      if (member == schedule_.first_member(w)) std::fill_n(sums, tile.rows.size * kTile, 0.0);
      add(tile, weights_[member], values.data, sums);
    });
  }

  void finish(const Block& block, const double* offsets, T* out) {
    thread_pool_.for_each(block.tiles(), [&](Index t) {
      const Tile tile = block.tile(t);
      double* sums = &workers_[0].sums[t * kTileSize];
      for (Index w = 1; w < schedule_.workers(); ++w)
        add(tile, 1, &workers_[w].sums[t * kTileSize], sums);
      if (tile.diagonal()) mirror(tile, sums);
      if (offsets) centre(tile, sums, offsets, sums);
      std::copy_n(sums, tile.rows.size * kTile, out + t * kTileSize);
    });
  }

 private:
  struct Worker {
    Worker(const Input& input, Grid grid)
        : reader(input, grid), sums(grid.block_tiles() * kTileSize) {}

    Reader<T> reader;
    Buffer<double> sums;
  };

  template <class From>
  static void add(const Tile& tile, double weight, const From* values, double* sums) {
    each_vector<double>(tile, [=](Index, Index, Index at) {
      store(sums + at, load(sums + at) + weight * load_wide(values + at));
    });
  }

  ThreadPool thread_pool_;
  std::vector<double> weights_;
  BatchSchedule schedule_;
  std::vector<Worker> workers_;
};

}  // namespace hsic
