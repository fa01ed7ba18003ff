// The median rule: sigma² is the lower median of the non-zero squared distances.
//
// The gradient flows through the median pair, so a neighbour that rounding puts in its place would
// be a gross error. Tiles of distances in the input's type only narrow the search: counting passes
// close in on the median, and the few pairs that rounding leaves in doubt are measured in float64.
//
// Many distances do not stay in a cache between passes. A sample then says about where the median
// is, and one pass keeps only the pairs around there. If it guessed wrong, the passes follow.
#pragma once

#include <array>
#include <optional>
#include <random>

#include "../shared/problem.h"
#include "pairs.h"

namespace hsic {

// dsigma/dx, which is zero but for the rows of the pairs that are tied with the median. Only those
// rows of `values` are written. Both pointers are null if it is not needed.
struct MedianSlopes {
  double* values;   // (members, n, d)
  char* tied_rows;  // (members, n)

  explicit operator bool() const { return values; }
  MedianSlopes of(Index member, Index n, Index d) const {
    return values ? MedianSlopes{values + member * n * d, tied_rows + member * n} : *this;
  }
};

template <class T>
class Median {
 public:
  Median(const Input& input, Grid grid) : grid_(grid), pairs_(input, grid, true) {
    grid.each_block([&](const Block& block) {
      for (Index t = 0; t < block.tiles(); ++t) tiles_.push_back(block.tile(t));
    });
    counts_.resize(tiles_.size());
    ranges_.resize(tiles_.size());
  }

  static Index bytes(const Input& input, Grid grid) {
    const Index candidates = grid.tiles() * kTileSize * sizeof(double);  // All may be tied.
    return Pairs<T>::bytes(input, grid) + grid.tiles() * kTileSize * sizeof(T) + candidates;
  }

  // The most pairs that were tied with any one median whose slopes were wanted.
  Index most_ties() const { return most_ties_; }

  // Returns sigma. Pairs within kTie of the median, relatively, share its slope equally.
  double run(Index member, MedianSlopes slope, ThreadPool thread_pool) {
    pairs_.frame.select(member);
    if (slope) std::fill_n(slope.tied_rows, grid_.n, 0);
    if (grid_.tiles() * sizeof(T) > kCachedBlocks * grid_.block_tiles() * sizeof(float))
      if (const std::optional<double> median = search_near_guess(slope, thread_pool))
        return std::sqrt(*median);
    distances_.grow(grid_.tiles() * kTileSize);
    const Range all = measure(thread_pool, [&](Index t) { measure_tile(t, entries(t)); });
    if (!all.finite) return NAN;
    if (all.count == 0) return 1;  // Any bandwidth gives constant rows the same matrix.
    const Index rank = (all.count - 1) / 2;
    const double median = select(narrow(all, rank, thread_pool), rank, thread_pool);
    if (slope) {
      const auto bounds = widen(median * (1 - kTie), median * (1 + kTie));
      differentiate(median, slope, [&](auto body) {
        for (std::size_t t = 0; t < tiles_.size(); ++t)
          each_between(t, entries(t), bounds.first, bounds.second, body);
      });
    }
    return std::sqrt(median);
  }

 private:
  static constexpr Index kCachedBlocks = 6;  // Of float32. That is 24 MiB, by default.
  static constexpr int kPivots = 3;
  using Pivots = std::array<T, kPivots>;
  using Counts = std::array<Index, kPivots>;

  // `count` non-zero distances lie between low and high, both included.
  struct Range {
    T low = INFINITY, high = 0;
    Index count = 0;
    bool finite = true;
  };

  struct Pair {
    T distance;
    std::int32_t i, j;
  };

  T* entries(Index t) const { return &distances_[t * kTileSize]; }

  // The median, unless it is not among the pairs around the sample's, or those are too many.
  std::optional<double> search_near_guess(MedianSlopes slope, ThreadPool thread_pool) {
    const Index pairs = triangle(grid_.n - 1);
    const auto kept = guess(pairs / (256 + pairs_.frame.d()));
    if (!kept) return {};
    const T low = kept->first, high = kept->second;
    std::vector<std::vector<Pair>> found(tiles_.size());
    std::atomic<Index> below{0}, between{0};
    const Range all = measure(thread_pool, [&](Index t) {
      if (between > pairs / 8) return;
      TileBuffer<T> tile;
      measure_tile(t, tile.data);
      Vec<Int<T>> count{};
      each_vector<T>(tiles_[t],
                     [&](Index, Index, Index at) { count -= load(tile.data + at) < low; });
      Pair room[kTileSize], *end = room;
      each_between(t, tile.data, low, high, [&](Index i, Index j) {
        const T distance = tile.data[i % kTile * kTile + j % kTile];
        *end++ = {distance, std::int32_t(i), std::int32_t(j)};
      });
      found[t].assign(room, end);
      below += sum_lanes<Int<T>>(count), between += end - room;
    });
    Index rank = (all.count - 1) / 2 - below;
    if (between > pairs / 8 || !all.finite || rank < 0 || rank >= between) return {};

    std::vector<T> stored;
    stored.reserve(between);
    for (const auto& some : found)
      for (const Pair& pair : some) stored.push_back(pair.distance);
    const double rough = nth(stored, rank);
    // Once for where the true median may be, and again for where the pairs tied with it are stored.
    const auto around = widen(rough * (1 - kTie), rough * (1 + kTie));
    const auto bounds = widen(around.first, around.second);
    if (bounds.first < low || bounds.second > high) return {};
    const auto each_doubtful = [&](auto body) {
      for (const auto& some : found)
        for (const Pair& pair : some)
          if ((pair.distance >= bounds.first) & (pair.distance < bounds.second))
            body(pair.i, pair.j);
    };
    std::vector<double> candidates;
    each_doubtful([&](Index i, Index j) { candidates.push_back(exact(i, j)); });
    for (T distance : stored) rank -= distance < bounds.first;
    const double median = nth(candidates, rank);
    if (slope) differentiate(median, slope, each_doubtful);
    return median;
  }

  // Bounds that are four standard deviations from the median of some random pairs.
  std::optional<std::pair<T, T>> guess(Index size) const {
    const Frame<T>& frame = pairs_.frame;
    std::minstd_rand random;
    std::vector<T> sample;
    for (Index drawn = 0; drawn < size; ++drawn) {
      if (drawn % 256 == 0) stop_if_interrupted();
      const Index i = random() % grid_.n, j = random() % grid_.n;
      if (const T distance = frame.distance(frame.row(i), frame.row(j)); distance > 0)
        sample.push_back(distance);
    }
    const Index middle = sample.size() / 2, margin = 2 * std::sqrt(double(sample.size()));
    if (middle <= margin) return {};
    const T low = nth(sample, middle - margin), high = nth(sample, middle + margin);
    return widen(low, high);
  }

  template <class U>
  static U nth(std::vector<U>& values, Index rank) {
    std::nth_element(values.begin(), values.begin() + rank, values.end());
    return values[rank];
  }

  // Calls body(t) for every tile, which is to measure it.
  template <class F>
  Range measure(ThreadPool thread_pool, F body) {
    grid_.each_block([&](const Block& block) {
      pairs_.pack(block, thread_pool);
      thread_pool.for_each(block.tiles(), [&](Index t) { body(block.first_tile + t); });
    });
    Range all;
    for (const Range& range : ranges_)
      all = {std::min(all.low, range.low), std::max(all.high, range.high), all.count + range.count,
             all.finite && range.finite};
    return all;
  }

  // Stores every distance once. Whatever else a tile holds becomes infinite, as do zeros.
  void measure_tile(Index t, T* to) {
    const Tile& tile = tiles_[t];
    pairs_.compute(tile, to);
    clear_margin(tile, to);
    if (tile.diagonal())
      for (Index i = 0; i < tile.rows.size; ++i) std::fill_n(to + i * kTile, i + 1, T(0));
    Vec<T> low = splat(T(INFINITY)), high{};
    Vec<Int<T>> count{}, invalid{};
    each_vector<T>(tile, [&](Index, Index, Index at) {
      const Vec<T> distance = magnitude<T>(load(to + at));
      const Vec<T> stored = distance > 0 ? distance : splat(T(INFINITY));
      store(to + at, stored);
      low = at_most(low, stored), high = at_least(high, distance);
      count -= distance > 0, invalid |= distance != distance;
    });
    Range range{INFINITY, 0, sum_lanes<Int<T>>(count), !sign_bits<T>(Bits<T>(invalid))};
    for (int lane = 0; lane < kLanes<T>; ++lane) {
      range.low = std::min(range.low, low[lane]);
      range.high = std::max(range.high, high[lane]);
    }
    ranges_[t] = range;
  }

  // How many distances are below each pivot. counts_ gets the same tile by tile.
  Counts count_below(const Pivots& pivots, ThreadPool thread_pool) {
    constexpr Index kRun = 8;  // Counting one tile is too short a task.
    const Index tiles = tiles_.size();
    thread_pool.for_each(divide_up(tiles, kRun), [&, pivots](Index run) {
      for (Index t = run * kRun; t < std::min(tiles, (run + 1) * kRun); ++t) {
        const T* from = entries(t);
        Vec<Int<T>> below[kPivots] = {};
        each_vector<T>(tiles_[t], [&](Index, Index, Index at) {
          HSIC_UNROLL
          for (int p = 0; p < kPivots; ++p) below[p] -= load(from + at) < pivots[p];
        });
        for (int p = 0; p < kPivots; ++p) counts_[t][p] = sum_lanes<Int<T>>(below[p]);
      }
    });
    Counts total{};
    for (const Counts& counts : counts_)
      for (int p = 0; p < kPivots; ++p) total[p] += counts[p];
    return total;
  }

  // A generous bound on the relative error of a stored distance.
  double error() const {
    const double roundings = 16 + std::sqrt(double(pairs_.frame.d()));
    return roundings * std::numeric_limits<T>::epsilon() / Pairs<T>::kNear;
  }

  // Cuts the range on a logarithmic scale until it holds few distances, or rounding hides the rest.
  Range narrow(Range range, Index rank, ThreadPool thread_pool) {
    const Index few = std::max<Index>(16, range.count / 1024);
    Index below = 0;
    while (range.count > few && range.high > range.low * (1 + std::max(error(), 1e-9))) {
      const double low = std::log(double(range.low)), high = std::log(double(range.high));
      Pivots pivots;
      for (int p = 0; p < kPivots; ++p)
        pivots[p] = T(std::exp(low + (high - low) * (p + 1) / (kPivots + 1)));
      const Counts counts = count_below(pivots, thread_pool);
      Index through = below + range.count;
      for (int p = 0; p < kPivots; ++p) {
        if (counts[p] > rank) {
          range.high = pivots[p], through = counts[p];
          break;
        }
        range.low = pivots[p], below = counts[p];
      }
      range.count = through - below;
    }
    return range;
  }

  // Bounds on the stored distance of any pair whose true one might be between low and high. Tiny
  // and huge ones say no more than that they are tiny or huge.
  std::pair<T, T> widen(double low, double high) const {
    constexpr double kTiny = Pairs<T>::kTiny * 64, kHuge = 1 / kTiny;
    return {low < kTiny ? T(0) : T(std::min(low, kHuge) * (1 - 2 * error())),
            high > kHuge ? T(INFINITY) : T(std::max(high, kTiny) * (1 + 2 * error()))};
  }

  double exact(Index i, Index j) const {
    const T *a = pairs_.frame.row(i), *b = pairs_.frame.row(j);
    const Index d = pairs_.frame.d();
    Wide sums{};
    Index k = 0;
    for (; k + kWideLanes <= d; k += kWideLanes) {
      const Wide difference = load_wide(a + k) - load_wide(b + k);
      sums += difference * difference;
    }
    double sum = k ? sum_lanes<double>(sums) : 0;
    for (; k < d; ++k) sum += (double(a[k]) - b[k]) * (double(a[k]) - b[k]);
    return sum;
  }

  // Calls body(i, j) for the pairs of a tile that are stored as at least low and below high.
  template <class F>
  void each_between(Index t, const T* stored, T low, T high, F body) const {
    const Tile& tile = tiles_[t];
    each_entry_where(
        tile, stored, [=](Vec<T> v) { return (v >= low) & (v < high); },
        [&](Index i, Index j) { body(tile.rows.begin + i, tile.cols.begin + j); });
  }

  double select(Range range, Index rank, ThreadPool thread_pool) {
    const auto bounds = widen(range.low, range.high);
    const Counts counts = count_below({bounds.first, bounds.second}, thread_pool);
    std::vector<double> candidates(counts[1] - counts[0]);
    std::vector<Index> starts(tiles_.size() + 1);
    for (std::size_t t = 0; t < tiles_.size(); ++t)
      starts[t + 1] = starts[t] + counts_[t][1] - counts_[t][0];
    thread_pool.for_each(tiles_.size(), [&](Index t) {
      Index at = starts[t];
      if (at == starts[t + 1]) return;
      each_between(t, entries(t), bounds.first, bounds.second,
                   [&](Index i, Index j) { candidates[at++] = exact(i, j); });
    });
    return nth(candidates, rank - counts[0]);
  }

  // each_pair(body) calls body(i, j) for all the pairs that may be tied with the median.
  template <class F>
  void differentiate(double median, MedianSlopes slope, F each_pair) {
    const Index d = pairs_.frame.d();
    Index ties = 0;
    each_pair([&](Index i, Index j) {
      if (!(std::abs(exact(i, j) - median) <= kTie * median)) return;
      if (++ties % 1024 == 0) stop_if_interrupted();
      for (Index row : {i, j})
        if (!std::exchange(slope.tied_rows[row], 1)) std::fill_n(slope.values + row * d, d, 0.0);
      const T *a = pairs_.frame.row(i), *b = pairs_.frame.row(j);
      for (Index k = 0; k < d; ++k) {
        const double difference = double(a[k]) - b[k];
        slope.values[i * d + k] += difference, slope.values[j * d + k] -= difference;
      }
    });
    const double factor = 1 / (ties * std::sqrt(median));
    for (Index i = 0; i < grid_.n; ++i)
      for (Index k = 0; slope.tied_rows[i] && k < d; ++k) slope.values[i * d + k] *= factor;
    most_ties_ = std::max(most_ties_, ties);
  }

  Index most_ties_ = 0;
  Grid grid_;
  Pairs<T> pairs_;
  Buffer<T> distances_;
  std::vector<Tile> tiles_;
  std::vector<Counts> counts_;
  std::vector<Range> ranges_;
};

// Returns the most pairs that were tied with a median, or 0 if no slopes are wanted.
template <class T>
Index median_rule(const Input& input, Resources resources, double* sigmas, MedianSlopes slopes) {
  const Grid grid{input.n, resources.block};
  const BatchSchedule schedule(
      ThreadPool::for_job(resources.threads, input.count, input.n, input.d), input.count,
      grid.block_tiles(), Median<T>::bytes(input, grid));
  std::vector<Median<T>> workers = schedule.make_workers<Median<T>>(input, grid);
  schedule.for_each([&](Index w, Index member) {
    sigmas[member] = workers[w].run(member, slopes.of(member, input.n, input.d), schedule.inner());
  });
  Index ties = 0;
  for (const Median<T>& worker : workers) ties = std::max(ties, worker.most_ties());
  return ties;
}

}  // namespace hsic
