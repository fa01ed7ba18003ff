// The linear Gram matrices of wide layers, stored as their tiles on and above the diagonal.
//
// A task takes a block of one matrix and a range of its layer's columns. It reads each number once,
// where it lies, so a layer of a million columns needs no more scratch than one of a thousand.
// Products are summed in T over a run of columns, and the runs are added in float64.
#pragma once

#include "layer_dots.h"

namespace hsic {

// An n x n matrix as one block, whose `tile` says where each tile is stored.
inline Block whole_matrix(Index n) { return {{0, n}, {0, n}, 0}; }

template <class T>
class GramWriter {
 public:
  struct Target {
    Index layer;
    T* tiles;
    double noise = 0;  // The squares that rounding was relative to, besides those of the entries.
  };

  GramWriter(const LayerPairs& asked, void* const* tensors, ThreadPool thread_pool)
      : asked_(asked), tensors_(tensors), thread_pool_(thread_pool) {}

  void write(std::vector<Target>& targets) const {
    const Grid grid{asked_.n, kBlock};
    double columns = 0;
    for (const Target& target : targets) columns += asked_.layers[target.layer].d;
    // A block that is more than a thread's fair share of the work is cut up by its columns.
    const double share = columns * grid.tiles() / (thread_pool_.threads > 1 ? 4 : 1);
    std::vector<Task> tasks;
    Index size = 0;
    for (Target& target : targets)
      grid.each_block([&](const Block& block) {
        const Span all{0, asked_.layers[target.layer].d};
        const Index wanted = std::ceil(thread_pool_.threads * all.size * block.tiles() / share);
        const Index parts = std::min(wanted, divide_up(all.size, kRun));
        for (Index part = 0; part < parts; ++part) {
          tasks.push_back({target, block, all.cut(part, parts, kDepth), part, parts, size});
          if (parts > 1) size += block.tiles() * kTileSize;
        }
      });
    const Buffer<double> shares(size);
    std::vector<double> noises(tasks.size());
    thread_pool_.for_each(tasks.size(), [&](Index t) { noises[t] = sum(tasks[t], shares.data()); });
    for (Index t = 0; t < Index(tasks.size()); ++t) tasks[t].target.noise += noises[t];
    if (size == 0) return;
    thread_pool_.for_each(tasks.size(), [&](Index t) {
      const Task& task = tasks[t];
      if (task.parts > 1 && task.part == 0) finish(task, &shares[task.start]);
    });
  }

 private:
  static constexpr Index kBlock = 4 * kTile, kDepth = 1024 / sizeof(T), kRun = 4 * kDepth;

  struct Task {
    Target& target;
    Block block;
    Span cols;
    Index part, parts, start;  // With several parts, each leaves its sums from `start` on.
  };

  T* stored(const Task& task, const Tile& tile) const {
    return task.target.tiles + whole_matrix(asked_.n).tile(tile.rows, tile.cols).index * kTileSize;
  }

  // Calls body(offset) for each vector of float64 that a product has written.
  template <class F>
  static HSIC_INLINE void each_written(const Tile& tile, F body) {
    const Index width = round_up(tile.cols.size, kLanes<T>);
    for (Index i = 0; i < tile.rows.size; ++i)
      for (Index j = tile.diagonal() ? i / kLanes<T> * kLanes<T> : 0; j < width; j += kWideLanes)
        body(i * kTile + j);
  }

  // Returns its share of the target's noise.
  double sum(const Task& task, double* shares) const {
    const Block& block = task.block;
    const bool one_run = task.parts == 1 && task.cols.size <= kRun;
    const Buffer<double> own(one_run || task.parts > 1 ? 0 : block.tiles() * kTileSize);
    double* const sums = task.parts > 1 ? shares + task.start : own.data();
    ColumnReader<T> source(asked_.layers[task.target.layer], asked_.n, tensors_);
    double noise = 0;
    if (asked_.n <= kFewRows && !one_run) {
      noise = write_dot_products(source, asked_.n, task.cols, sums);
    } else {
      multiply_block(task, source, sums);
    }
    if (!one_run && task.parts == 1) finish(task, sums);
    return noise;
  }

  // Without float64 `sums`, the columns are one run, whose products are stored as they are.
  void multiply_block(const Task& task, ColumnReader<T>& source, double* sums) const {
    const Block& block = task.block;
    const bool one_run = !sums;
    const Index size = Panels<T>::size_for(block.rows.size, kDepth);
    const Buffer<T> packed((block.diagonal() ? 1 : 2) * size);
    const Buffer<T> products(one_run ? 0 : block.tiles() * kTileSize);
    const Panels<T> left{packed.data(), Panels<T>::stride_for(kDepth)};
    const Panels<T> right{packed.data() + (block.diagonal() ? 0 : size), left.stride};
    for (Index done = 0; done < task.cols.size; done += kDepth) {
      stop_if_interrupted();
      const Index depth = std::min(kDepth, task.cols.size - done);
      const bool ends_run = (done + depth) % kRun == 0 || done + depth == task.cols.size;
      source.select({task.cols.begin + done, depth});
      source.pack_rows(block.rows, left);
      if (!block.diagonal()) source.pack_rows(block.cols, right);
      for (Index t = 0; t < block.tiles(); ++t) {
        const Tile tile = block.tile(t);
        T* const out = one_run ? stored(task, tile) : &products[t * kTileSize];
        multiply(left.from(tile.rows.begin - block.rows.begin),
                 right.from(tile.cols.begin - block.cols.begin),
                 {tile.rows.size, tile.cols.size, depth, done % kRun > 0, tile.diagonal()}, out);
        if (ends_run && one_run && tile.diagonal()) mirror(tile, out);
        if (!ends_run || one_run) continue;
        double* const to = sums + t * kTileSize;
        each_written(tile, [&](Index at) {
          store(to + at, load_wide(out + at) + (done >= kRun ? load(to + at) : Wide{}));
        });
      }
    }
  }

  // Adds up the parts of a block, and stores it.
  void finish(const Task& task, const double* sums) const {
    const Index tiles = task.block.tiles();
    for (Index t = 0; t < tiles; ++t) {
      const Tile tile = task.block.tile(t);
      T* const to = stored(task, tile);
      each_written(tile, [&](Index at) {
        Wide total{};
        for (Index part = 0; part < task.parts; ++part)
          total += load(sums + (part * tiles + t) * kTileSize + at);
        store_wide(to + at, total);
      });
      if (tile.diagonal()) mirror(tile, to);
    }
  }

  const LayerPairs& asked_;
  void* const* tensors_;
  ThreadPool thread_pool_;
};

}  // namespace hsic
