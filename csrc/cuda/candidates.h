// The pairs that may be the median, or tied with it.
//
// The stored distances are zero exactly where they should be, and otherwise within a known bound.
// Two rounds of counting find the leading 24 bits of their median. The pairs within twice the bound
// of that are the candidates, and are measured again by float64 differences.
#pragma once

#include "search.h"

namespace hsic::gpu {

// A distance's key is 8 bits of its exponent and 16 of its fraction. The first key and the last
// stand for all beyond them too.
struct Key {
  static constexpr int kShift = 36, kFirst = (1023 - 128) << 16, kLast = kBins * kBins - 1;

  static HSIC_DEVICE int of(double distance) {
    return at_most(at_least(int(same_bits<Index>(distance) >> kShift) - kFirst, 0), kLast);
  }
  // The least distance with this key.
  static HSIC_DEVICE double start(int key) {
    if (key == 0 || key > kLast) return key ? INFINITY : 0;
    return same_bits<double>(Index(key + kFirst) << kShift);
  }
};

// Counts the first half of each key, or the second half of those that begin as the median's does.
struct Count {
  static constexpr int kResident = 4;
  using Shared = Histogram;

  Median median;
  int round;

  Index tasks_of_member() const { return median.shares; }

  HSIC_DEVICE void operator()(Index task, Shared& shared) const {
    const Index place = task / median.shares;
    const int share = int(task % median.shares);
    Search& search = median.searches[place];
    for (int bin = thread(); bin < kBins; bin += kThreads) shared.bins[bin] = 0;
    Choice first{};
    if (round == 0) {
      clear_for_later(place, share);
      __syncthreads();
    } else {
      const bool writes = share == 0 && thread() == 0;
      first = shared.chooser.choose(search.bins[0], [&](unsigned all) {
        if (writes) search.rank = (all - 1) / 2;
        return (all - 1) / 2;
      });
      if (writes) search.first = first;
    }
    median.each_tile(share, [&](TileIndex where) {
      median.each_pair(place, where, [&](int i, int j, unsigned, double distance) {
        const unsigned key = Key::of(distance);
        if (i == j) {
          if (round == 0 && distance != distance) search.not_finite = 1;
          if (round == 0) atomicMax(&search.largest_norm, same_bits<Bits<double>>(distance));
        } else if (distance > 0 && (round == 0 || key / kBins == first.bin)) {
          atomicAdd(&shared.bins[round == 0 ? key / kBins : key % kBins], 1u);
        }
      });
    });
    __syncthreads();
    shared.add_to(search.bins[round]);
  }

 private:
  HSIC_DEVICE void clear_for_later(Index place, int share) const {
    const auto clear = [&](void* words, Index count) {
      for (Index at = share * kThreads + thread(); at < count; at += median.shares * kThreads)
        static_cast<unsigned*>(words)[at] = 0;
    };
    if (median.ties.bits)
      clear(TieBits(median.ties, median.member(place)).line(0), TieBits::words(median.x.input.n));
    if (median.rounds) clear(median.rounds + place * kRounds, kRounds * sizeof(Round) / 4);
  }
};

// Measures the candidates, writes their distances over the stored ones, and lists them. For wide
// rows, a first launch only measures, a group of slices in each block, and leaves the parts.
struct Refine {
  static constexpr int kResident = 3;
  struct Shared {
    SharedTiles<double> space;
    Chooser chooser;
  };

  Median median;
  bool lists;

  HSIC_INLINE int groups() const { return lists ? 1 : median.distances.slices.groups(); }
  Index tasks_of_member() const {
    return lists || median.distances.parts ? median.shares * groups() : 0;
  }

  HSIC_DEVICE void operator()(Index task, Shared& shared) const {
    const Measured& distances = median.distances;
    const Input& input = median.x.input;
    const int share = int(task % median.shares), group = int(task / median.shares % groups());
    const Index place = task / median.shares / groups();
    Search& search = median.searches[place];
    const Interval window = find_window(search, shared.chooser);
    Tile<double>& tile = shared.space.tiles[0];
    unsigned below = 0;
    Interval seen{INFINITY, 0};
    median.each_tile(share, [&](TileIndex where) {
      const int top = int(where.top<double>()), left = int(where.left<double>());
      unsigned chosen = 0;
      median.each_pair(place, where, [&](int i, int j, unsigned bit, double distance) {
        if (i == j || !(distance > 0)) return;
        below += distance < window.low;
        if (distance >= window.low && distance <= window.high) chosen |= bit;
      });
      if (lists && distances.parts) {
        each_of<double>(chosen, [&](int i, int j) {
          double sum = 0;
#pragma unroll 8
          for (int part = 0; part < distances.slices.groups(); ++part)
            sum += distances.part(part, place, input.n)(top + i, left + j);
          tile.entry(i, j) = sum;
        });
      } else {
        const int each = distances.slices.per_group;
        measure(place, where, distances.slices.columns(input.d, group * each, each), chosen,
                shared.space);
      }
      if (lists) return list(place, where, chosen, tile, seen);
      each_of<double>(chosen, [&](int i, int j) {
        distances.part(group, place, input.n)(top + i, left + j) = tile.entry(i, j);
      });
    });
    if (!lists) return;
    below = warp_prefix(below);
    if (thread() % kWarp == kWarp - 1) atomicAdd(&search.below, below);
    if (seen.low > seen.high) return;
    atomicMax(&search.highest, same_bits<Bits<double>>(seen.high));
    atomicMax(&search.lowest_inverted, ~same_bits<Bits<double>>(seen.low));
  }

 private:
  struct Interval {
    double low, high;
  };

  // The stored distances that make a pair a candidate.
  HSIC_DEVICE Interval find_window(const Search& search, Chooser& chooser) const {
    if (search.not_finite) return {0, 0};
    const Choice second =
        chooser.choose(search.bins[1], [&](unsigned) { return search.first.rank; });
    const int key = search.first.bin * kBins + second.bin;
    const double low = Key::start(key), high = Key::start(key + 1);
    // The true median is within one error of the stored one, and a pair within one of its own.
    const double size = key == Key::kLast ? low : high;
    const double norms = at_most(2 * same_bits<double>(search.largest_norm), size / kNearShare);
    const double error = norms * (median.in_float64 ? kStoredError<double> : kStoredError<float>);
    const double margin = 2.01 * error + 2 * kTie * size;
    Interval window{low - margin, high + margin};
    // Towards the ends of float32's range, distances are cut off. If the median is anywhere near,
    // they all count, so that none of them is wrong on the scale of sigma.
    constexpr double kLow = 0x1p-64, kHigh = 0x1p70;
    if (median.in_float64) return window;
    if (window.low < kLow) window = {0, at_least(window.high, 2 * kLow)};
    if (window.high > kHigh) window = {at_most(window.low, kHigh / 2), INFINITY};
    return window;
  }

  HSIC_DEVICE void measure(Index place, TileIndex where, Columns columns, unsigned chosen,
                           SharedTiles<double>& space) const {
    const Input& input = median.x.input;
    const Index member = median.member(place);
    // Of one-hot labels, most pairs are candidates. Then the whole tile costs less.
    if (__syncthreads_count(2 * __popc(chosen) >= OwnEntry<double>::kCount) < kThreads / 2)
      return Differences<double>{input, member, where, columns, 1}.measure(chosen, space,
                                                                           space.tiles[0]);
    const auto lines = [&](int strip) {
      return strip_lines(input, member, strip, columns,
                         [](double v, Index, int, int) { return v; });
    };
    multiply(
        lines(where.row), lines(where.col), columns.size(),
        [](double a, double b, int, int) { return (a - b) * (a - b); }, true, space,
        space.tiles[0]);
  }

  HSIC_DEVICE void list(Index place, TileIndex where, unsigned chosen, Tile<double>& tile,
                        Interval& seen) const {
    if (!__ballot_sync(~0u, chosen != 0)) return;
    const unsigned through = warp_prefix(__popc(chosen));
    unsigned start = 0;
    if (thread() % kWarp == kWarp - 1)
      start = atomicAdd(&median.searches[place].candidates, through);
    start = __shfl_sync(~0u, start, kWarp - 1) + through - __popc(chosen);
    unsigned* entry = median.lists + place * median.list_size() + start;
    const StoredPairs<double> stored = median.distances.whole(place, median.x.input.n);
    each_of<double>(chosen, [&](int row, int col) {
      const int i = int(where.top<double>()) + row, j = int(where.left<double>()) + col;
      const double distance = stored(i, j) = at_most(tile.entry(row, col), kFarthest<double>);
      if (where.diagonal()) stored(j, i) = distance;
      seen = {at_most(seen.low, distance), at_least(seen.high, distance)};
      *entry++ = i << 16 | j;
      if (median.ties.bits) TieBits(median.ties, median.member(place)).set(i, j);
    });
  }
};

}  // namespace hsic::gpu
