// The median rule: sigma² is the lower median of the non-zero squared distances.
//
// candidates.h lists the few pairs that can be the median, with their exact distances. Selection
// among them takes rounds, each of which keeps one of kBins equal parts of their range. One block
// does all rounds for a short list. Where a list can be long, as when most distances are all but
// equal, rounds on many blocks are queued first. All counts are integers, whose sums do not depend
// on their order.
#pragma once

#include "../shared/accuracy.h"
#include "candidates.h"

namespace hsic::gpu {

// One member's candidates, or a block's share of them.
struct Candidates {
  const Median& median;
  Index place;
  int share, shares;

  HSIC_DEVICE const Search& search() const { return median.searches[place]; }
  HSIC_DEVICE bool are_many() const { return median.rounds && search().candidates > median.few; }

  // What is left after so many rounds on many blocks. The whole block calls this.
  HSIC_DEVICE Remaining after(int rounds, Chooser& chooser) const {
    const Bits<double> low = ~search().lowest_inverted;
    if (rounds == 0 || search().highest == low)
      return {low, search().highest - low, search().rank - search().below};
    const Round& last = median.rounds[place * kRounds + rounds - 1];
    return last.remaining.range ? last.remaining.narrowed(last.bins, chooser) : last.remaining;
  }

  // The whole block counts those that remain.
  HSIC_DEVICE void count(const Remaining& remaining, unsigned (&bins)[kBins]) const {
    for (int bin = thread(); bin < kBins; bin += kThreads) bins[bin] = 0;
    __syncthreads();
    each([&](int, int, double distance) {
      const Bits<double> above = same_bits<Bits<double>>(distance) - remaining.low;
      if (above <= remaining.range) atomicAdd(&bins[above >> remaining.shift()], 1u);
    });
    __syncthreads();
  }

  // Calls body(i, j, distance) for the thread's share.
  template <class F>
  HSIC_DEVICE void each(F body) const {
    constexpr int kAtOnce = 8;  // Their loads are in flight together.
    const unsigned* const list = median.lists + place * median.list_size();
    const StoredPairs<double> stored = median.distances.whole(place, median.x.input.n);
    const unsigned size = search().candidates, step = shares * kThreads;
#pragma unroll 1
    for (unsigned first = share * kThreads + thread(); first < size; first += kAtOnce * step) {
      unsigned pairs[kAtOnce];
      double distances[kAtOnce];
      HSIC_UNROLL
      for (int k = 0; k < kAtOnce; ++k) pairs[k] = list[at_most(first + k * step, size - 1)];
      HSIC_UNROLL
      for (int k = 0; k < kAtOnce; ++k) distances[k] = stored(pairs[k] >> 16, pairs[k] & 0xffff);
      HSIC_UNROLL
      for (int k = 0; k < kAtOnce; ++k)
        if (first + k * step < size) body(pairs[k] >> 16, pairs[k] & 0xffff, distances[k]);
    }
  }
};

// One round on many blocks. It leaves at once unless the candidates are many.
struct Narrow {
  static constexpr int kResident = 4;
  using Shared = Histogram;

  Median median;
  int round;

  Index tasks_of_member() const { return median.rounds ? median.shares : 0; }

  HSIC_DEVICE void operator()(Index task, Shared& shared) const {
    const Candidates own{median, task / median.shares, int(task % median.shares), median.shares};
    if (!own.are_many()) return;
    const Remaining remaining = own.after(round, shared.chooser);
    Round& to = median.rounds[own.place * kRounds + round];
    if (own.share == 0 && thread() == 0) to.remaining = remaining;
    if (!remaining.range) return;
    own.count(remaining, shared.bins);
    shared.add_to(to.bins);
  }
};

// Finds sigma, and leaves the bits of the tied candidates set. Many candidates are shared out for
// that, and each block finds the same median first.
struct Select {
  static constexpr int kResident = 4;
  struct Shared {
    Histogram histogram;
    BlockSums<9> sums;
  };

  Median median;
  Float64Flags flags;

  HSIC_INLINE int tasks_of_member() const {
    return median.rounds && median.ties.bits ? median.shares : 1;
  }

  HSIC_DEVICE void operator()(Index task, Shared& shared) const {
    const Candidates all{median, task / tasks_of_member(), 0, 1};
    const int share = int(task % tasks_of_member()),
              shares = all.are_many() ? tasks_of_member() : 1;
    if (share >= shares) return;
    const double found = all.search().candidates ? select(all, shared.histogram) : 0;
    if (share == 0) {
      const Index member = median.member(all.place);
      const double sigma = all.search().not_finite ? NAN : found > 0 ? sqrt(found) : 1;
      if (thread() == 0) median.sigmas[member] = sigma;
      if (thread() == 0 && median.output) median.output[member] = sigma;
      if (median.x.input.store.frames) median.x.settle(member, sigma, shared.sums);
    }
    if (median.ties.bits) keep_ties({median, all.place, share, shares}, found);
  }

 private:
  // Equal candidates take no round at all.
  static HSIC_DEVICE double select(const Candidates& all, Histogram& histogram) {
    Remaining remaining = all.after(all.are_many() ? kRounds : 0, histogram.chooser);
    while (remaining.range) {
      all.count(remaining, histogram.bins);
      remaining = remaining.narrowed(histogram.bins, histogram.chooser);
    }
    return same_bits<double>(remaining.low);
  }

  HSIC_DEVICE void keep_ties(const Candidates& own, double found) const {
    const Search& search = own.search();
    const Index n = median.x.input.n;
    const TieBits bits(median.ties, median.member(own.place));
    const auto is_tied = [&](double distance) { return fabs(distance - found) <= kTie * found; };
    const bool all_stay = search.candidates > n && is_tied(same_bits<double>(search.highest)) &&
                          is_tied(same_bits<double>(~search.lowest_inverted));
    unsigned count = 0;
    if (all_stay || search.not_finite) {  // The second gives each row a NaN.
      if (own.share > 0) return;
      for (int word = thread(); word < bits.across(); word += kThreads) bits.rows()[word] = ~0u;
      if (thread() == 0) count = search.candidates;
    } else {
      own.each([&](int i, int j, double distance) {
        if (!is_tied(distance)) return bits.clear(i, j);
        bits.set_row(i), bits.set_row(j), ++count;
      });
    }
    count = warp_prefix(count);
    if (thread() % kWarp < kWarp - 1 || !count) return;
    // The last warp to add its count sees them all.
    if (accuracy::ties_need_float64(atomicAdd(bits.count(), count) + count, n) && flags.gradients) {
      *flags.gradients = 1;
      if (flags.any) *flags.any = 1;
    }
  }
};

// Launches the rule for a batch of each of two inputs. One without members takes no part.
inline void find_medians(const Median (&medians)[2], Float64Flags flags, const Launcher& launcher) {
  const auto launch = [&](auto job) {
    Both<decltype(job)> both{{job, job}, {}};
    for (int side = 0; side < 2; ++side) {
      both.jobs[side].median = medians[side];
      if (const Index members = medians[side].distances.members.size)
        both.tasks[side] = members * both.jobs[side].tasks_of_member();
    }
    launcher.launch(both);
  };
  if (!medians[0].sigmas && !medians[1].sigmas) return;
  for (int round = 0; round < 2; ++round) launch(Count{{}, round});
  for (bool lists : {false, true}) launch(Refine{{}, lists});
  if (medians[0].rounds || medians[1].rounds)
    for (int round = 0; round < kRounds; ++round) launch(Narrow{{}, round});
  launch(Select{{}, flags});
}

}  // namespace hsic::gpu
