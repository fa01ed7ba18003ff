// The state of the median rule's search, and how a block walks its pairs and chooses a bin.
#pragma once

#include "../shared/problem.h"
#include "measure.h"
#include "ties.h"

namespace hsic::gpu {

constexpr int kBinBits = 12, kBins = 1 << kBinBits;

// The bin that holds the median, and its rank among what that bin holds.
struct Choice {
  unsigned bin, rank;
};

// One member's search. It starts as zeros. Positive numbers are held as their bits, which sort as
// they do.
struct Search {
  unsigned bins[2][kBins];
  Choice first;
  unsigned rank;  // Of the median, among all distances that are not zero.
  unsigned not_finite, below, candidates;
  Bits<double> largest_norm, highest, lowest_inverted;  // The last two are of the candidates.
};

// The whole block finds a bin by rank. Two calls need a barrier between them.
struct Chooser {
  unsigned of_warps[kWarps];
  Choice choice;

  // `rank_of` gets the number of all that were counted. If that is 0, so is the choice.
  template <class F>
  HSIC_DEVICE Choice choose(const unsigned* all_bins, F rank_of) {
    constexpr int kEach = kBins / kThreads;
    const unsigned* const bins = all_bins + thread() * kEach;
    unsigned own = 0, all = 0;
#pragma unroll 8
    for (int bin = 0; bin < kEach; ++bin) own += bins[bin ^ thread() % kEach];  // No bank twice.
    unsigned before = warp_prefix(own) - own;
    if (thread() % kWarp == kWarp - 1) of_warps[thread() / kWarp] = before + own;
    __syncthreads();
    HSIC_UNROLL
    for (int warp = 0; warp < kWarps; ++warp)
      all += of_warps[warp], before += warp < thread() / kWarp ? of_warps[warp] : 0;
    const unsigned wanted = rank_of(all);
    if (wanted >= all) {
      if (thread() == 0) choice = {};
    } else if (wanted >= before && wanted - before < own) {
      unsigned bin = 0;
      while (bin < kEach - 1 && wanted - before >= bins[bin]) before += bins[bin++];
      choice = {thread() * kEach + bin, wanted - before};
    }
    __syncthreads();
    return {choice.bin % kBins, choice.rank};
  }
};

// A block's own counts, in shared memory.
struct Histogram {
  unsigned bins[kBins];
  Chooser chooser;

  HSIC_DEVICE void add_to(unsigned* totals) const {
    for (int bin = thread(); bin < kBins; bin += kThreads)
      if (bins[bin]) atomicAdd(totals + bin, bins[bin]);
  }
};

// The candidates that may still be the median have bits from `low` to `low` + `range`.
struct Remaining {
  Bits<double> low, range;
  unsigned rank;  // Of the median among them.

  // A bin is this many bits wide.
  HSIC_DEVICE int shift() const { return at_least(64 - __clzll(range) - kBinBits, 0); }

  HSIC_DEVICE Remaining narrowed(const unsigned* bins, Chooser& chooser) const {
    const Choice choice = chooser.choose(bins, [&](unsigned) { return rank; });
    return {low + (Bits<double>(choice.bin) << shift()), (Bits<double>(1) << shift()) - 1,
            choice.rank};
  }
};

// A round of selection that many blocks share. So many rounds settle any range below a sixteenth of
// the median.
constexpr int kRounds = 4;
struct Round {
  Remaining remaining;  // Before this round.
  unsigned bins[kBins];
};

// What the launches share, for a batch of one input's members.
struct Median {
  Framed x;
  Measured distances;
  bool in_float64;  // Whether they were measured in it.
  Search* searches;
  unsigned* lists;          // For each member, room for all its pairs. An entry is i << 16 | j.
  Round* rounds;            // (members, kRounds), or null if one block can go through any list.
  unsigned few;             // Up to so many candidates, it does anyway.
  double *sigmas, *output;  // The second gets a copy of the first, unless it is null.
  Ties ties;
  int shares;  // So many blocks share the tiles of a member.

  HSIC_INLINE Index list_size() const { return triangle(x.input.n); }
  HSIC_DEVICE Index member(Index place) const { return distances.members.first + place; }

  // Calls body(tile) for one share of the tiles.
  template <class F>
  HSIC_DEVICE void each_tile(int share, F body) const {
    const Region all = Region::whole<double>(x.input.n);
#pragma unroll 1
    for (int index = share; index < all.tiles(); index += shares) body(all.tile_at(index));
  }

  // Calls body(i, j, its bit as an own entry, distance) for the thread's entries with i <= j.
  template <class F>
  HSIC_DEVICE void each_pair(Index place, TileIndex where, F body) const {
    using Own = OwnEntry<double>;
    const StoredPairs<double> stored = distances.whole(place, x.input.n);
    const int top = int(where.top<double>()), left = int(where.left<double>());
    Vec<double> found[Own::kCount / 2];
    HSIC_UNROLL
    for (int number = 0; number < Own::kCount; number += 2) {
      const Own own = Own::of(thread(), number);
      found[number / 2] = stored.vector(top + own.i, left + own.j);
    }
    HSIC_UNROLL
    for (int number = 0; number < Own::kCount; ++number) {
      const Own own = Own::of(thread(), number);
      const int i = top + own.i, j = left + own.j;
      if (i <= j && j < x.input.n) body(i, j, 1u << number, found[number / 2][number % 2]);
    }
  }
};

}  // namespace hsic::gpu
