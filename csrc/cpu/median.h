// The median rule: sigma² is the lower median of the non-zero squared distances.
//
// The gradient flows through the median pair, so a neighbour that rounding puts in its place would
// be a gross error. Tiles of distances in the input's type only narrow the search: counting passes
// close in on the median, and the few pairs that rounding leaves in doubt are measured in float64.
//
// Many distances do not stay in a cache between passes. A sample then says about where the median
// is, and one pass keeps only the pairs around there. If it guessed wrong, the passes follow.
//
// Once sigma is known, the same tiles can go on to the kernel function, and need no second product.
#pragma once

#include <array>
#include <optional>
#include <random>

#include "../shared/problem.h"
#include "weighted_sum.h"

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
  // The input's bandwidths are those that are to be found.
  Median(const Input& input, Grid grid)
      : input_(input), grid_(grid), pairs_(without_bandwidth(input), grid, true) {
    grid.each_block([&](const Block& block) {
      for (Index t = 0; t < block.tiles(); ++t) tiles_.push_back(block.tile(t));
    });
    counts_.resize(tiles_.size());
    ranges_.resize(tiles_.size());
    starts_.resize(tiles_.size() + 1);
  }

  static Index bytes(const Input& input, Grid grid) {
    const Index candidates = grid.tiles() * kTileSize * sizeof(double);  // All may be tied.
    return Pairs<T>::bytes(input, grid) + grid.tiles() * kTileSize * sizeof(T) + candidates;
  }

  // The most pairs that were tied with any one median whose slopes were wanted.
  Index most_ties() const { return most_ties_; }

  // Writes sigma. Pairs within kTie of the median, relatively, share its slope equally. If there is
  // room for the member's `tiles`, it leaves there what Pairs would give with that sigma.
  void run(Index member, double& sigma, MedianSlopes slope, T* tiles, ThreadPool thread_pool) {
    pairs_.frame.select(member);
    if (slope) std::fill_n(slope.tied_rows, grid_.n, 0);
    if (!tiles && grid_.tiles() * sizeof(T) > kCachedBlocks * grid_.block_tiles() * sizeof(float))
      if (const std::optional<double> median = search_near_guess(slope, thread_pool))
        return void(sigma = std::sqrt(*median));
    if (!tiles) scratch_.grow(grid_.tiles() * kTileSize);
    distances_ = tiles ? tiles : scratch_.data();
    const Range all = measure(thread_pool, [&](Index t) { measure_tile(t, entries(t)); });
    // Any bandwidth gives constant rows the same matrix.
    sigma = !all.finite ? NAN : all.count == 0 ? 1 : std::sqrt(search(all, slope, thread_pool));
    if (!tiles) return;
    // Near pairs are slow in the backward pass, and with a bandwidth most of them are harmless.
    const bool in_range = all.finite && all.low * Frame<T>::kFar >= 1 && all.high <= Frame<T>::kFar;
    in_range && (!slope || 64 * all.near <= all.count) ? rescale(sigma, thread_pool)
                                                       : measure_again(member, thread_pool);
  }

 private:
  static constexpr Index kCachedBlocks = 6;  // Of float32. That is 24 MiB, by default.
  static constexpr int kPivots = 3;
  static constexpr T kLeast = std::numeric_limits<T>::min();  // Of the distances that are not zero.
  using Pivots = std::array<T, kPivots>;
  using Counts = std::array<Index, kPivots>;

  // `count` non-zero distances lie between low and high, both included.
  struct Range {
    T low = INFINITY, high = 0;
    Index count = 0, near = 0;
    bool finite = true;
  };

  struct Pair {
    T distance;
    std::int32_t i, j;
  };

  static Input without_bandwidth(Input input) {
    input.sigma = nullptr;
    return input;
  }

  T* entries(Index t) const { return distances_ + t * kTileSize; }

  // Returns sigma², from stored tiles.
  double search(const Range& all, MedianSlopes slope, ThreadPool thread_pool) {
    const Index rank = (all.count - 1) / 2;
    const double median = select(narrow(all, rank, thread_pool), rank, thread_pool);
    if (slope) {
      const auto bounds = widen(median * (1 - kTie), median * (1 + kTie));
      differentiate(median, slope, [&](auto body) {
        for (std::size_t t = 0; t < tiles_.size(); ++t)
          if (starts_[t] < starts_[t + 1])
            each_between(t, entries(t), bounds.first, bounds.second, body);
      });
    }
    return median;
  }

  void rescale(double sigma, ThreadPool thread_pool) const {
    const T to_s = T(1 / (sigma * sigma));
    thread_pool.for_each(tiles_.size(), [&](Index t) {
      T* const to = entries(t);
      each_vector<T>(tiles_[t], [=](Index, Index, Index at) { store(to + at, load(to + at) * to_s); });
    });
  }

  void measure_again(Index member, ThreadPool thread_pool) {
    if (!with_bandwidth_) with_bandwidth_.emplace(input_, grid_, true);
    with_bandwidth_->frame.select(member);
    each_tile(*with_bandwidth_, thread_pool,
              [&](Index t) { with_bandwidth_->compute(tiles_[t], entries(t)); });
  }

  template <class F>
  void each_tile(Pairs<T>& pairs, ThreadPool thread_pool, F body) const {
    grid_.each_block([&](const Block& block) {
      pairs.pack(block, thread_pool);
      thread_pool.for_each(block.tiles(), [&](Index t) { body(block.first_tile + t); });
    });
  }

  // Calls body with each vector of a tile that holds a pair above the diagonal. Its other lanes are
  // zero, as if they were equal rows.
  template <class F>
  static HSIC_INLINE void each_stored(Tile tile, const T* stored, F body) {
    if (!tile.diagonal() && tile.cols.size == kTile)
      return each_vector<T>(tile, [&](Index, Index, Index at) { body(load(stored + at)); });
    for (Index j = 0; j < tile.cols.size; j += kLanes<T>) {
      const Vec<Int<T>> col = lane_numbers<T>() + Int<T>(j);
      const Vec<Int<T>> end = col < Int<T>(tile.cols.size) ? (tile.diagonal() ? col : col + kTile) : 0;
      const Index rows = std::min(tile.rows.size, tile.diagonal() ? j + kLanes<T> : kTile);
      for (Index i = 0; i < rows; ++i)
        body(Int<T>(i) < end ? load(stored + i * kTile + j) : Vec<T>{});
    }
  }

  // How many of a tile's distances are below each pivot, and not zero.
  Counts count_in_tile(Index t, const T* stored, const Pivots& pivots) const {
    Vec<T> least[kPivots];
    for (int p = 0; p < kPivots; ++p) least[p] = splat(std::max(pivots[p], kLeast));
    Vec<Int<T>> others[kPivots] = {};
    each_stored(tiles_[t], stored, [&](Vec<T> v) {
      HSIC_UNROLL
      for (int p = 0; p < kPivots; ++p)
        others[p] = magnitude<T>(v) >= least[p] ? others[p] + 1 : others[p];
    });
    Counts counts;
    for (int p = 0; p < kPivots; ++p) counts[p] = ranges_[t].count - sum_lanes<Int<T>>(others[p]);
    return counts;
  }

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
      Pair room[kTileSize], *end = room;
      each_between(t, tile.data, low, high, [&](Index i, Index j) {
        const T distance = std::abs(tile.data[i % kTile * kTile + j % kTile]);
        *end++ = {distance, std::int32_t(i), std::int32_t(j)};
      });
      found[t].assign(room, end);
      below += count_in_tile(t, tile.data, {low})[0], between += end - room;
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
    each_tile(pairs_, thread_pool, body);
    Range all;
    for (const Range& range : ranges_)
      all = {std::min(all.low, range.low), std::max(all.high, range.high), all.count + range.count,
             all.near + range.near, all.finite && range.finite};
    return all;
  }

  void measure_tile(Index t, T* to) {
    pairs_.compute(tiles_[t], to);
    Vec<T> low = splat(T(INFINITY)), high{};
    Vec<Int<T>> count{}, near{}, invalid{};
    each_stored(tiles_[t], to, [&](Vec<T> v) {
      const Vec<T> distance = magnitude<T>(v);
      low = distance > 0 ? at_most(low, distance) : low, high = at_least(high, distance);
      count = distance > 0 ? count + 1 : count, near = v < 0 ? near + 1 : near;
      invalid |= v != v;
    });
    ranges_[t] = {-largest_lane<T>(-low), largest_lane<T>(high), sum_lanes<Int<T>>(count),
                  sum_lanes<Int<T>>(near), !sign_bits<T>(Bits<T>(invalid))};
  }

  // How many distances are below each pivot. counts_ gets the same tile by tile.
  Counts count_below(const Pivots& pivots, ThreadPool thread_pool) {
    // Each thread counts the tiles that it measured, in a few tasks.
    const Span all{0, Index(tiles_.size())};
    const Index runs = std::min<Index>(all.size, 8 * thread_pool.threads);
    thread_pool.for_each(runs, [&](Index run) {
      const Span own = all.cut(run, runs);
      for (Index t = own.begin; t < own.end(); ++t) counts_[t] = count_in_tile(t, entries(t), pivots);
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
    const Index few = std::max<Index>(4, range.count / 1024);
    Index below = 0;
    while (range.count > few && range.high > range.low * (1 + std::max(error(), 1e-9))) {
      // A number's bits grow about as its logarithm does.
      const Int<T> low = same_bits<Int<T>>(range.low), high = same_bits<Int<T>>(range.high);
      Pivots pivots;
      for (int p = 0; p < kPivots; ++p)
        pivots[p] = same_bits<T>(low + (high - low) / (kPivots + 1) * (p + 1));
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
    low = std::max(low, kLeast);
    each_entry_where(
        tile.halved(), stored,
        [=](Vec<T> v) { return (magnitude<T>(v) >= low) & (magnitude<T>(v) < high); },
        [&](Index i, Index j) {
          if (i < j || !tile.diagonal()) body(tile.rows.begin + i, tile.cols.begin + j);
        });
  }

  // starts_ then tells which tiles may hold the median, or a pair that is tied with it.
  double select(Range range, Index rank, ThreadPool thread_pool) {
    const auto around = widen(range.low * (1 - kTie), range.high * (1 + kTie));
    const auto bounds = widen(around.first, around.second);
    const Counts counts = count_below({bounds.first, bounds.second}, thread_pool);
    candidates_.resize(counts[1] - counts[0]);
    for (std::size_t t = 0; t < tiles_.size(); ++t)
      starts_[t + 1] = starts_[t] + counts_[t][1] - counts_[t][0];
    thread_pool.for_each(tiles_.size(), [&](Index t) {
      Index at = starts_[t];
      if (at == starts_[t + 1]) return;
      each_between(t, entries(t), bounds.first, bounds.second,
                   [&](Index i, Index j) { candidates_[at++] = exact(i, j); });
    });
    return nth(candidates_, rank - counts[0]);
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
  Input input_;
  Grid grid_;
  Pairs<T> pairs_;
  std::optional<Pairs<T>> with_bandwidth_;
  Buffer<T> scratch_;
  T* distances_ = nullptr;
  std::vector<Tile> tiles_;
  std::vector<Counts> counts_;
  std::vector<Range> ranges_;
  std::vector<Index> starts_;
  std::vector<double> candidates_;
};

// What the median rule is to leave for a pass over tiles: either each member's pairs, or the mean of
// their Gram matrices, which must be of one block. Or neither.
template <class T>
struct MedianTiles {
  T *pairs = nullptr, *mean = nullptr;
};

// Writes the input's `sigmas`. Returns the most pairs that were tied with a median, or 0 if no
// slopes are wanted.
template <class T>
Index median_rule(const Input& input, Resources resources, double* sigmas, MedianSlopes slopes,
                  MedianTiles<T> keep) {
  const Grid grid{input.n, resources.block};
  const ThreadPool pool = ThreadPool::for_job(resources.threads, input.count, input.n, input.d);
  const Block whole{{0, input.n}, {0, input.n}, 0};
  std::optional<WeightedSum<T>> mean;
  if (keep.mean) mean.emplace(input, grid, pool);
  const BatchSchedule schedule =
      mean ? mean->schedule()
           : BatchSchedule(pool, input.count, grid.block_tiles(), Median<T>::bytes(input, grid));
  std::vector<Median<T>> workers = schedule.make_workers<Median<T>>(input, grid);
  const Index size = grid.tiles() * kTileSize;
  const Buffer<T> scratch(mean ? schedule.workers() * size : 0);
  schedule.for_each([&](Index w, Index member) {
    T* const tiles = mean ? &scratch[w * size] : keep.pairs ? keep.pairs + member * size : nullptr;
    workers[w].run(member, sigmas[member], slopes.of(member, input.n, input.d), tiles,
                   schedule.inner());
    if (mean) mean->add_member(w, member, whole, {Stored<T>::pairs, tiles});
  });
  if (mean) mean->finish(whole, nullptr, keep.mean);
  Index ties = 0;
  for (const Median<T>& worker : workers) ties = std::max(ties, worker.most_ties());
  return ties;
}

}  // namespace hsic
