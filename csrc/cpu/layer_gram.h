// The linear Gram matrices of wide layers, stored as their tiles on and above the diagonal.
//
// A task takes a block of one matrix and a range of its layer's columns. It reads each number once,
// where it lies, so a layer of a million columns needs no more scratch than one of a thousand.
// Products are summed in T over a run of columns, and the runs are added in float64.
#pragma once

#include "layers.h"
#include "product.h"

namespace hsic {

// Reads some of a layer's columns, less a centre that depends only on the layer and on T.
template <class T>
class ColumnReader {
 public:
  static constexpr Index kWidest = 256;

  ColumnReader(const Layer& layer, Index n, void* const* tensors)
      : layer_(layer), n_(n), tensors_(tensors) {}

  // float32 takes the mean of a few rows, which keeps the entries small. float64 is for the hard
  // cases, and takes a median, which a wild row cannot drag away. Either makes a constant column
  // exactly zero.
  void select(Span cols) {
    cols_ = cols;
    const Index count = std::min(n_, kTile);
    sample_ = layer_.fetch<T>(tensors_, {0, count}, cols, sample_copy_, n_ / count);
    const T* const first = sample_.rows<T>(0);
    const Index stride = sample_.row_stride;
    if constexpr (kSingle<T>) {
      std::fill_n(centre_, round_up(cols.size, kLanes<T>), T(0));
      for (Index i = 1; i < count; ++i)
        for (Index k = 0; k < cols.size; k += kLanes<T>)
          store(centre_ + k, load(centre_ + k) + (load_some(first + i * stride + k, cols.size - k) -
                                                  load_some(first + k, cols.size - k)));
    }
    for (Index k = 0; k < cols.size; k += kLanes<T>) {
      const auto row = [&](Index i) { return load_some(first + i * stride + k, cols.size - k); };
      store(centre_ + k, kSingle<T> ? row(0) + load(centre_ + k) / T(count)
                                    : ninther([&](int i) { return row(sample_row(i, count)); }));
    }
  }

  // As a factor whose sum runs over the columns. Rows past the last are zero.
  void pack_rows(Span rows, Panels<T> to) {
    const Input block = fetch(rows);
    const Index stride = block.row_stride, width = cols_.size;
    for (Index top = 0; top < round_up(rows.size, kPanel); top += kLanes<T>)
      for (Index k = 0; k < width; k += kLanes<T>) {
        const T* const from = block.rows<T>(0) + top * stride + k;
        const Vec<T> centre = load(centre_ + k);
        Vec<T> v[kLanes<T>];
        if (top + kLanes<T> <= rows.size && k + kLanes<T> <= width) {
          HSIC_UNROLL
          for (int i = 0; i < kLanes<T>; ++i) {
            __builtin_prefetch(from + i * stride + width, 0, 2);
            v[i] = load(from + i * stride) - centre;
          }
        } else {
          HSIC_UNROLL
          for (int i = 0; i < kLanes<T>; ++i)
            v[i] =
                top + i < rows.size ? load_some(from + i * stride, width - k) - centre : Vec<T>{};
        }
        transpose<T>(v);
        HSIC_UNROLL
        for (int i = 0; i < kLanes<T>; ++i) store(to.at(top, k + i), v[i]);
      }
  }

  // As a factor whose sum runs over the rows.
  void pack_columns(Span rows, Panels<T> to) {
    const Input block = fetch(rows);
    for (Index i = 0; i < rows.size; ++i) {
      const T* const from = block.rows<T>(0) + i * block.row_stride;
      for (Index k = 0; k < cols_.size; k += kLanes<T>)
        store(to.at(k, i), load_some(from + k, cols_.size - k) - load(centre_ + k));
    }
  }

 private:
  Input fetch(Span rows) {
    return rows.size == n_ && n_ == sample_.n ? sample_
                                              : layer_.fetch<T>(tensors_, rows, cols_, copy_);
  }

  const Layer& layer_;
  Index n_;
  void* const* tensors_;
  Span cols_ = {};
  Input sample_ = {};
  Buffer<char> copy_, sample_copy_;
  alignas(64) T centre_[kWidest];
};

// An n x n matrix as one block, whose `tile` says where each tile is stored.
inline Block whole_matrix(Index n) { return {{0, n}, {0, n}, 0}; }

template <class T>
class GramWriter {
 public:
  struct Target {
    Index layer;
    T* tiles;
  };

  GramWriter(const LayerPairs& asked, void* const* tensors, ThreadPool thread_pool)
      : asked_(asked), tensors_(tensors), thread_pool_(thread_pool) {}

  void write(const std::vector<Target>& targets) const {
    const Grid grid{asked_.n, kBlock};
    double columns = 0;
    for (const Target& target : targets) columns += asked_.layers[target.layer].d;
    // A block that is more than a thread's fair share of the work is cut up by its columns.
    const double share = columns * grid.tiles() / (thread_pool_.threads > 1 ? 4 : 1);
    std::vector<Task> tasks;
    Index size = 0;
    for (const Target& target : targets)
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
    thread_pool_.for_each(tasks.size(), [&](Index t) { sum(tasks[t], shares.data()); });
    if (size == 0) return;
    thread_pool_.for_each(tasks.size(), [&](Index t) {
      const Task& task = tasks[t];
      if (task.parts > 1 && task.part == 0) finish(task, &shares[task.start]);
    });
  }

 private:
  static constexpr Index kBlock = 4 * kTile, kDepth = 1024 / sizeof(T), kRun = 4 * kDepth;

  struct Task {
    Target target;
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

  void sum(const Task& task, double* shares) const {
    const Block& block = task.block;
    const Index size = block.tiles() * kTileSize, stride = Panels<T>::stride_for(kDepth);
    const Index first_size = Panels<T>::size_for(block.rows.size, kDepth);
    const bool one_run = task.parts == 1 && task.cols.size <= kRun;
    const Buffer<T> packed((block.diagonal() ? 1 : 2) * first_size), products(one_run ? 0 : size);
    const Buffer<double> own(one_run || task.parts > 1 ? 0 : size);
    double* const sums = task.parts > 1 ? shares + task.start : own.data();
    const Panels<T> left{packed.data(), stride};
    const Panels<T> right{packed.data() + (block.diagonal() ? 0 : first_size), stride};
    ColumnReader<T> source(asked_.layers[task.target.layer], asked_.n, tensors_);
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
    if (!one_run && task.parts == 1) finish(task, sums);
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
