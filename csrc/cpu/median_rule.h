// The median rule for each member of an input. Once a sigma is known, the tiles that found it go on
// to the kernel function, and need no second product.
#pragma once

#include "median.h"
#include "weighted_sum.h"

namespace hsic {

// Writes the input's `sigmas`, and any `kept` tiles. A mean, if those are `averaged`, must be of
// one block. Returns the most pairs that were tied with a median, or 0 if no slopes are wanted.
template <class T>
Index median_rule(const Input& input, Resources resources, double* sigmas, MedianSlopes slopes,
                  const Kept& kept, bool averaged) {
  const Grid grid{input.n, resources.block};
  const ThreadPool pool = ThreadPool::for_job(resources.threads, input.count, input.n, input.d);
  const Block whole{{0, input.n}, {0, input.n}, 0};
  std::optional<WeightedSum<T>> mean;
  T* const out = static_cast<T*>(kept.tiles);
  if (out && averaged) mean.emplace(input, grid, pool);
  const BatchSchedule schedule =
      mean ? mean->schedule()
           : BatchSchedule(pool, input.count, grid.block_tiles(), Median<T>::bytes(input, grid));
  std::vector<Median<T>> workers = schedule.make_workers<Median<T>>(input, grid);
  const Index size = grid.tiles() * kTileSize;
  const Buffer<T> scratch(mean ? schedule.workers() * size : 0);
  schedule.for_each([&](Index w, Index member) {
    T* const tiles = mean ? &scratch[w * size] : out ? out + member * size : nullptr;
    const ThreadPool own = schedule.inner();
    sigmas[member] = workers[w].run(member, slopes.of(member, input.n, input.d), tiles, own);
    if (tiles) kept.to_s[member] = workers[w].hand_on(member, slopes && !mean, own);
    if (mean) mean->add_member(w, member, whole, {Stored<T>::pairs, tiles, 0, kept.to_s});
  });
  if (mean) mean->finish(whole, nullptr, out);
  Index ties = 0;
  for (const Median<T>& worker : workers) ties = std::max(ties, worker.most_ties());
  return ties;
}

}  // namespace hsic
