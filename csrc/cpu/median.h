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

  // From the first member.
  void copy_to(Index member, Index n, Index d) const {
    const MedianSlopes to = of(member, n, d);
    for (Index i = 0; i < n; ++i)
      if ((to.tied_rows[i] = tied_rows[i])) std::copy_n(values + i * d, d, to.values + i * d);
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
    const Index candidates = grid.tiles() * kTileSize * sizeof(Doubtful);
    return Pairs<T>::bytes(input, grid) + grid.tiles() * kTileSize * sizeof(T) + candidates;
  }

  // The most pairs that were tied with any one median whose slopes were wanted.
  Index most_ties() const { return most_ties_; }

  // Returns sigma. Pairs within kTie of the median, relatively, share its slope equally. `tiles` is
  // room for the member's distances, or null.
  double run(Index member, MedianSlopes slope, T* tiles, ThreadPool thread_pool) {
    pairs_.frame.select(member);
    if (slope) std::fill_n(slope.tied_rows, grid_.n, 0);
    std::optional<Index> rank;
    if (!tiles && grid_.tiles() * sizeof(T) > kCachedBlocks * grid_.block_tiles() * sizeof(float))
      rank = doubt_near_guess(thread_pool);
    if (!rank) {
      if (!tiles) scratch_.grow(grid_.tiles() * kTileSize);
      distances_ = tiles ? tiles : scratch_.data();
      measure(thread_pool, [&](Index t) { measure_tile(t, entries(t)); });
      if (!all_.finite) return NAN;
      if (all_.count == 0) return 1;  // Any bandwidth gives constant rows the same matrix.
      rank = doubt_stored(thread_pool);
    }
    const double median = select(*rank, thread_pool);
    if (slope) differentiate(median, slope);
    return std::sqrt(median);
  }

  // After `run` with tiles, and once the input has that sigma: makes the tiles fit for a Reader,
  // and returns the factor that turns them into s.
  double hand_on(Index member, bool has_gradient, ThreadPool thread_pool) {
    const bool in_range = all_.low * Frame<T>::kFar >= 1 && all_.high <= Frame<T>::kFar;
    // Near pairs are slow in the backward pass, and with a bandwidth most of them are harmless.
    if (all_.finite && in_range && (!has_gradient || 64 * all_.near <= all_.count))
      return 1 / (input_.bandwidth(member) * input_.bandwidth(member));
    if (!with_bandwidth_) with_bandwidth_.emplace(input_, grid_, true);
    with_bandwidth_->frame.select(member);
    each_tile(*with_bandwidth_, thread_pool,
              [&](Index t) { with_bandwidth_->compute(tiles_[t], entries(t)); });
    return 1;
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
    std::uint16_t i, j;
  };
  static_assert(kMostRows <= 1 << 16);

  struct __attribute__((packed)) Doubtful {  // All pairs may be, so each byte counts.
    Pair pair;
    double exact = 0;

    bool operator<(const Doubtful& other) const { return exact < other.exact; }
  };

  static Input without_bandwidth(Input input) {
    input.sigma = nullptr;
    return input;
  }

  T* entries(Index t) const { return distances_ + t * kTileSize; }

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
      const Vec<Int<T>> end =
          col < Int<T>(tile.cols.size) ? (tile.diagonal() ? col : col + kTile) : 0;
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

  // Both of these list the doubtful pairs: all that may be the median or be tied with it. They
  // return its rank among those.
  Index doubt_stored(ThreadPool thread_pool) {
    const Index rank = (all_.count - 1) / 2;
    const Range range = narrow(rank, thread_pool);
    const auto bounds = doubtful_around(range.low, range.high);
    const Counts counts = count_below({bounds.first, bounds.second}, thread_pool);
    doubtful_.resize(counts[1] - counts[0]);
    for (std::size_t t = 0; t < tiles_.size(); ++t)
      starts_[t + 1] = starts_[t] + counts_[t][1] - counts_[t][0];
    (tiles_.size() > 5 ? thread_pool : ThreadPool{}).for_each(tiles_.size(), [&](Index t) {
      Index at = starts_[t];
      if (at == starts_[t + 1]) return;
      each_between(t, entries(t), bounds.first, bounds.second,
                   [&](Pair pair, T) { doubtful_[at++] = {pair}; });
    });
    return rank - counts[0];
  }

  // It gives up if the median is not among the pairs around the sample's, or those are too many.
  std::optional<Index> doubt_near_guess(ThreadPool thread_pool) {
    const Index pairs = triangle(grid_.n - 1);
    const auto kept = guess(pairs / (256 + pairs_.frame.d()));
    if (!kept) return {};
    const T low = kept->first, high = kept->second;
    struct Found {
      Pair pair;
      T distance;
    };
    std::vector<std::vector<Found>> found(tiles_.size());
    std::atomic<Index> below{0}, between{0};
    measure(thread_pool, [&](Index t) {
      if (between > pairs / 8) return;
      TileBuffer<T> tile;
      measure_tile(t, tile.data);
      Found room[kTileSize], *end = room;
      each_between(t, tile.data, low, high,
                   [&](Pair pair, T distance) { *end++ = {pair, distance}; });
      found[t].assign(room, end);
      below += count_in_tile(t, tile.data, {low})[0], between += end - room;
    });
    Index rank = (all_.count - 1) / 2 - below;
    if (between > pairs / 8 || !all_.finite || rank < 0 || rank >= between) return {};

    std::vector<T> stored;
    stored.reserve(between);
    for (const auto& some : found)
      for (const Found& one : some) stored.push_back(one.distance);
    const double rough = nth(stored, rank);
    const auto bounds = doubtful_around(rough, rough);
    if (bounds.first < low || bounds.second > high) return {};
    doubtful_.clear();
    for (const auto& some : found)
      for (const auto& [pair, distance] : some) {
        rank -= distance < bounds.first;
        if ((distance >= bounds.first) & (distance < bounds.second)) doubtful_.push_back({pair});
      }
    return rank;
  }

  // Bounds on the stored distances of the doubtful pairs, if the median of the stored ones is
  // between low and high. They are widened once for where the true median may be, and again for
  // where the pairs tied with it are stored.
  std::pair<T, T> doubtful_around(double low, double high) const {
    const auto around = widen(low * (1 - kTie), high * (1 + kTie));
    return widen(around.first, around.second);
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
  void measure(ThreadPool thread_pool, F body) {
    each_tile(pairs_, thread_pool, body);
    all_ = {};
    for (const Range& range : ranges_)
      all_ = {std::min(all_.low, range.low), std::max(all_.high, range.high),
              all_.count + range.count, all_.near + range.near, all_.finite && range.finite};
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
    const Index runs = std::min<Index>(divide_up(all.size, 5), 8 * thread_pool.threads);
    thread_pool.for_each(runs, [&](Index run) {
      const Span own = all.cut(run, runs);
      for (Index t = own.begin; t < own.end(); ++t)
        counts_[t] = count_in_tile(t, entries(t), pivots);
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
  Range narrow(Index rank, ThreadPool thread_pool) {
    Range range = all_;
    const Index few = std::max<Index>(4, range.count / 1024);
    Index below = 0, before = 0;
    while (range.count > few && range.high > range.low * (1 + std::max(error(), 1e-9))) {
      // The smaller a range, the more evenly its distances lie, and the better the rank tells where
      // the median is. If the last cut did little, they do not, and this one is into quarters.
      double middle = 0.5, step = 0.25;
      if (2 * range.count <= before) {
        step = std::min(step, 0.25 * range.count / all_.count + 1 / std::sqrt(double(range.count)));
        middle = std::clamp((rank - below + 0.5) / range.count, 2 * step, 1 - 2 * step);
      }
      before = range.count;
      // A number's bits grow about as its logarithm does.
      const Int<T> low = same_bits<Int<T>>(range.low), high = same_bits<Int<T>>(range.high);
      Pivots pivots;
      for (int p = 0; p < kPivots; ++p)
        pivots[p] = same_bits<T>(low + Int<T>((high - low) * (middle + (p - 1) * step)));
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

  double exact(Pair pair) const {
    const T *a = pairs_.frame.row(pair.i), *b = pairs_.frame.row(pair.j);
    const Index d = pairs_.frame.d();
    Wide sums[2] = {};
    const auto add = [&](Wide& sum, Wide difference) { sum += difference * difference; };
    Index k = 0;
    for (; k + 2 * kWideLanes <= d; k += 2 * kWideLanes)
      for (int h = 0; h < 2; ++h)
        add(sums[h], load_wide(a + k + h * kWideLanes) - load_wide(b + k + h * kWideLanes));
    for (; k < d; k += kWideLanes)
      add(sums[0], load_some_wide(a + k, d - k) - load_some_wide(b + k, d - k));
    return sum_lanes<double>(sums[0] + sums[1]);
  }

  // Calls body(pair, distance) for the pairs of a tile that are stored as at least low and below
  // high.
  template <class F>
  void each_between(Index t, const T* stored, T low, T high, F body) const {
    const Tile& tile = tiles_[t];
    low = std::max(low, kLeast);
    each_entry_where(
        tile.halved(), stored,
        [=](Vec<T> v) { return (magnitude<T>(v) >= low) & (magnitude<T>(v) < high); },
        [&](Index i, Index j) {
          if (i < j || !tile.diagonal())
            body(Pair{std::uint16_t(tile.rows.begin + i), std::uint16_t(tile.cols.begin + j)},
                 std::abs(stored[i * kTile + j]));
        });
  }

  double select(Index rank, ThreadPool thread_pool) {
    const Span all{0, Index(doubtful_.size())};
    const Index runs = std::min(all.size, divide_up(all.size * (pairs_.frame.d() + 32), 1 << 15));
    thread_pool.for_each(runs, [&](Index run) {
      const Span own = all.cut(run, runs);
      for (Index i = own.begin; i < own.end(); ++i) doubtful_[i].exact = exact(doubtful_[i].pair);
    });
    return nth(doubtful_, rank).exact;
  }

  void differentiate(double median, MedianSlopes slope) {
    const Index d = pairs_.frame.d();
    Index ties = 0;
    for (const Doubtful& one : doubtful_) {
      if (!(std::abs(one.exact - median) <= kTie * median)) continue;
      const Index i = one.pair.i, j = one.pair.j;
      if (++ties % 1024 == 0) stop_if_interrupted();
      for (Index row : {i, j})
        if (!std::exchange(slope.tied_rows[row], 1)) std::fill_n(slope.values + row * d, d, 0.0);
      const T *a = pairs_.frame.row(i), *b = pairs_.frame.row(j);
      for (Index k = 0; k < d; ++k) {
        const double difference = double(a[k]) - b[k];
        slope.values[i * d + k] += difference, slope.values[j * d + k] -= difference;
      }
    }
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
  Range all_;
  std::vector<Index> starts_;
  std::vector<Doubtful> doubtful_;
};

}  // namespace hsic
