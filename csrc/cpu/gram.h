// The Gram matrix K, or HKH, and its gradients. Each tile on or above the diagonal is computed
// once, and written to both sides of it.
#pragma once

#include "forward.h"
#include "pullback.h"

namespace hsic {

// The offsets that centre (M + Mᵀ)/2, for an n x n matrix M.
template <class T>
void centring_offsets(const T* matrix, Index n, bool symmetric, const Estimator& centring,
                      double* offsets, ThreadPool thread_pool) {
  const Span all{0, n};
  thread_pool.for_each(all.tiles(), [&](Index t) {
    const Span strip = all.tile(t);
    double sums[kTile] = {};
    for (Index k = 0; k < n; ++k) {
      const T* row = matrix + k * n + strip.begin;
      for (Index i = 0; i < strip.size; ++i) sums[i] += row[i];
      if (symmetric) continue;
      const T* col = matrix + k + strip.begin * n;
      for (Index i = 0; i < strip.size; ++i) sums[i] += col[i * n];
    }
    for (Index i = 0; i < strip.size; ++i) offsets[strip.begin + i] = sums[i] / (symmetric ? 1 : 2);
  });
  to_offsets(centring, offsets, n);
}

template <class T>
void centre_matrix(T* matrix, Index n, const Estimator& centring, ThreadPool thread_pool) {
  std::vector<double> offsets(n);
  centring_offsets(matrix, n, true, centring, offsets.data(), thread_pool);
  const Span all{0, n};
  thread_pool.for_each(all.tiles(), [&](Index t) {
    for (Index i = all.tile(t).begin; i < all.tile(t).end(); ++i)
      for (Index j = 0; j < n; ++j)
        matrix[i * n + j] = T(matrix[i * n + j] - (offsets[i] + offsets[j]));
  });
}

// Where a block's tiles are, if the median rule has `kept` them.
template <class T>
Stored<T> kept_pairs(const Kept& kept, const Grid& grid, const Block& block) {
  if (!kept.tiles) return {};
  return {Stored<T>::pairs, static_cast<T*>(kept.tiles) + block.first_tile * kTileSize,
          grid.tiles() * kTileSize, kept.to_s};
}

// There is no `centring` for the plain matrix.
template <class T>
void gram_forward(const Input& input, const std::optional<Estimator>& centring, Resources resources,
                  const Kept& kept, T* out) {
  const Index n = input.n;
  const Grid grid{n, resources.block};
  ask_for_huge_pages(out, input.count * n * n * sizeof(T));
  const Index distinct = all_alike(input) ? 1 : input.count;
  const BatchSchedule schedule(ThreadPool::for_job(resources.threads, distinct, n, input.d),
                               distinct, grid.block_tiles(), Pairs<T>::bytes(input, grid));
  std::vector<Reader<T>> readers =
      schedule.make_workers<Reader<T>>(input, grid, centring.has_value());
  const ThreadPool thread_pool = schedule.inner();
  schedule.for_each([&](Index w, Index member) {
    T* const matrix = out + member * n * n;
    grid.each_block([&](const Block& block) {
      readers[w].seek(member, block, kept_pairs<T>(kept, grid, block), thread_pool);
      thread_pool.for_each(block.tiles(), [&](Index t) {
        const Tile tile = block.tile(t);
        TileBuffer<T> values;
        readers[w].read(tile, values.data, values.data);
        write_tile(tile, values.data, n, matrix, !tile.diagonal());
      });
    });
    if (centring) centre_matrix(matrix, n, *centring, thread_pool);
  });
  for (Index member = distinct; member < input.count; ++member)
    std::copy_n(out, n * n, out + member * n * n);
}

// One block of the only member's matrix, less a typical value.
template <class T>
void gram_block(const Input& input, const Block& block, int threads, T* out) {
  const Index side = round_up(std::max(block.rows.size, block.cols.size), kTile);
  const ThreadPool thread_pool = ThreadPool::for_job(threads, 1, side, input.d);
  Reader<T> reader(input, Grid{block.diagonal() ? side : input.n, side});
  reader.seek(0, block, {}, thread_pool);
  thread_pool.for_each(block.tiles(), [&](Index t) {
    Tile tile = block.tile(t);
    TileBuffer<T> values;
    reader.read(tile, values.data, values.data);
    tile.rows.begin -= block.rows.begin, tile.cols.begin -= block.cols.begin;
    write_tile(tile, values.data, block.cols.size, out, block.diagonal() && !tile.diagonal());
  });
}

// A tile of (M + Mᵀ)/2, centred in float64 if there are offsets.
template <class T, class Given>
void read_centred(const Tile& tile, const Given* matrix, Index n, const double* offsets, T* to) {
  if constexpr (std::is_same_v<T, Given>)
    if (!offsets) return read_symmetric(tile, matrix, n, T(0), to);
  TileBuffer<Given> mirror;
  read_transposed(tile, matrix, n, mirror.data);
  const Given* const own = matrix + tile.rows.begin * n + tile.cols.begin;
  each_vector<double>(tile, [&](Index i, Index j, Index at) {
    const Index rest = tile.cols.size - j;
    Wide mean = (load_some_wide(own + i * n + j, rest) + load_wide(mirror.data + at)) / 2;
    if (offsets)
      mean -= offsets[tile.rows.begin + i] + load_some(offsets + tile.cols.begin + j, rest);
    store_wide(to + at, mean);
  });
}

template <class T, class Given>
void gram_backward(const Input& input, const std::optional<Estimator>& centring,
                   const Given* grad_output, Gradient gradient, Resources resources,
                   const Kept& kept) {
  struct Worker {
    Worker(const Input& input, Gradient gradient, Grid grid, bool centred)
        : reader(input, grid, centred), pullback(input, gradient, grid) {}

    Reader<T> reader;
    Pullback<T> pullback;
  };
  const Grid grid{input.n, resources.block};
  const BatchSchedule schedule(
      ThreadPool::for_job(resources.threads, input.count, input.n, input.d), input.count,
      grid.block_tiles(), Pairs<T>::bytes(input, grid) + Pullback<T>::bytes(input, grid));
  std::vector<Worker> workers =
      schedule.make_workers<Worker>(input, gradient, grid, centring.has_value());
  GradientSums<T> totals(input, gradient);
  const ThreadPool thread_pool = schedule.inner();
  const Index n = input.n;
  schedule.for_each([&](Index w, Index member) {
    Worker& worker = workers[w];
    worker.pullback.start(member, 1, totals);
    const Given* matrix = grad_output + member * n * n;
    std::vector<double> offsets(centring ? n : 0);
    if (centring) centring_offsets(matrix, n, false, *centring, offsets.data(), thread_pool);
    grid.each_block([&](const Block& block) {
      worker.reader.seek(member, block, kept_pairs<T>(kept, grid, block), thread_pool, false);
      thread_pool.for_each(block.tiles(), [&](Index t) {
        const Tile tile = block.tile(t);
        TileBuffer<T> g, scratch, slopes;
        read_centred(tile, matrix, n, centring ? offsets.data() : nullptr, g.data);
        clear_margin(tile, g.data);
        const T* pairs = worker.reader.read(tile, scratch.data, nullptr, slopes.data);
        worker.pullback.add(tile, worker.reader, g.data, pairs, slopes.data);
      });
      worker.pullback.apply(block, worker.reader.frame(), thread_pool);
    });
  });
}

}  // namespace hsic
