// The median rule: sigma² is the lower median of the non-zero squared distances, and
//
//   dsigma/dx_i = sum over the pairs (i, j) that are tied with it of (x_i - x_j) / (pairs sigma).
//
// All distances are written in float64, by direct differences. Their bits sort as they do, so the
// median is found 11 bits at a time: each launch counts the next digit of the distances that begin
// with the digits found so far. The counts are integers, whose sums do not depend on their order.
#pragma once

#include "../shared/problem.h"
#include "gram.h"

namespace hsic::gpu {

constexpr int kRadixBits = 11, kBins = 1 << kRadixBits, kRounds = 6;

// One member's search. It starts as zeros.
struct Search {
  struct Stage {
    std::uint64_t digits;
    unsigned rank;  // Of the median, among the distances that begin with these digits.
  };

  Stage stages[kRounds + 1];
  unsigned bins[kRounds][kBins], ties, not_finite;

  HSIC_DEVICE double median() const { return same_bits<double>(stages[kRounds].digits); }
};

HSIC_DEVICE bool is_tied(double distance, double median) {
  return median > 0 && fabs(distance - median) <= kTie * median;
}

// A block takes every `parts`-th row of one member. The round after the last digit counts the ties.
struct Count {
  static constexpr int kResident = 4;
  struct Shared {
    unsigned bins[kBins], sums[kThreads];
    Search::Stage stage;
  };

  const double* distances;
  Search* searches;
  int n, parts, round;

  HSIC_DEVICE void operator()(Index task, Shared& shared) const {
    Search& search = searches[task / parts];
    const int part = int(task % parts);
    for (int bin = thread(); bin < kBins; bin += kThreads) shared.bins[bin] = 0;
    if (thread() == 0) shared.stage = {};
    if (round > 0) choose_digit(search, shared);
    __syncthreads();
    const Search::Stage stage = shared.stage;
    if (part == 0 && thread() == 0) search.stages[round] = stage;
    const int shift = (kRounds - 1 - round) * kRadixBits;
    for (int i = part; i < n; i += parts) {
      const double* const row = distances + (task / parts * n + i) * n;
      for (int j = i + thread(); j < n; j += kThreads) {
        const double distance = row[j];
        if (round == kRounds) {
          if (is_tied(distance, same_bits<double>(stage.digits))) atomicAdd(shared.bins, 1u);
        } else if (distance > 0) {
          const std::uint64_t head = same_bits<std::uint64_t>(distance) >> shift;
          if (head >> kRadixBits == stage.digits) atomicAdd(&shared.bins[head % kBins], 1u);
        } else if (round == 0 && i == j && distance != 0) {
          search.not_finite = 1;
        }
      }
    }
    __syncthreads();
    for (int bin = thread(); bin < kBins; bin += kThreads)
      if (shared.bins[bin])
        atomicAdd(round == kRounds ? &search.ties : &search.bins[round][bin], shared.bins[bin]);
  }

 private:
  // Finds the bin of the round before that holds the median. With no distances, the digits stay 0.
  HSIC_DEVICE void choose_digit(const Search& search, Shared& shared) const {
    constexpr int kEach = kBins / kThreads;
    const unsigned* const bins = search.bins[round - 1] + thread() * kEach;
    unsigned own = 0, before = 0, all = 0;
    for (int bin = 0; bin < kEach; ++bin) own += bins[bin];
    shared.sums[thread()] = own;
    __syncthreads();
#pragma unroll 8
    for (int other = 0; other < kThreads; ++other) {
      all += shared.sums[other];
      before += other < thread() ? shared.sums[other] : 0;
    }
    const Search::Stage last = search.stages[round - 1];
    const unsigned rank = round == 1 ? (all - 1) / 2 : last.rank;
    if (rank < before || rank >= before + own) return;
    int bin = 0;
    while (rank >= before + bins[bin]) before += bins[bin++];
    shared.stage = {last.digits << kRadixBits | (thread() * kEach + bin), rank - before};
  }
};

// A warp takes one row. Most rows are in no tied pair, and get zeros.
struct Slope {
  static constexpr int kResident = 4;
  struct Shared {};

  Input x;
  const double* distances;
  const Search* searches;
  Batch members;
  double* sigmas;
  double* slopes;  // Null if they are not needed.
  Float64Flags flags;

  HSIC_INLINE Index tasks() const { return slopes ? divide_up(x.n, kWarps) : 1; }

  HSIC_DEVICE void operator()(Index task, Shared&) const {
    const Index place = task / tasks(), member = members.first + place;
    const Index i = task % tasks() * kWarps + thread() / kWarp;
    const int lane = thread() % kWarp;
    const Search& search = searches[place];
    const double median = search.median();
    const double sigma = search.not_finite ? NAN : median > 0 ? sqrt(median) : 1;
    if (i == 0 && lane == 0) sigmas[member] = sigma;
    if (!slopes || i >= x.n) return;
    if (i == 0 && lane == 0 && flags.gradients && accuracy::ties_need_float64(search.ties, x.n)) {
      *flags.gradients = 1;
      if (flags.any) *flags.any = 1;
    }
    const double* const row = distances + (place * x.n + i) * x.n;
    bool any = true;
    for (Index col = lane; col - lane < x.d; col += kWarp) {
      double sum = 0;
      const Index end = any ? x.n : 0;
      any = false;
      for (Index first = 0; first < end; first += kWarp) {
        const bool tied = first + lane < x.n && is_tied(row[first + lane], median);
        unsigned pairs = __ballot_sync(~0u, tied);
        any |= pairs != 0;
        with_type(x.type, x.data, [&](const auto* data) {
          for (; pairs && col < x.d; pairs &= pairs - 1)
            sum += double(widen(data[x.at(member, i, col)])) -
                   widen(data[x.at(member, first + __ffs(pairs) - 1, col)]);
        });
      }
      if (col < x.d)
        slopes[(member * x.n + i) * x.d + col] = sum / (at_least(search.ties, 1u) * sigma);
    }
  }
};

inline void median_rule(const Input& x, double* sigmas, double* slopes, Float64Flags flags,
                        Float64Flags to_clear, Launcher launcher) {
  const Index n = x.n, bytes = n * n * sizeof(double) + sizeof(Search);
  const Index batch = std::clamp<Index>(launcher.resources.budget / bytes, 1, x.count);
  double* const distances = launcher.take<double>(batch * n * n);
  Search* const searches = launcher.take<Search>(batch);
  Preparer preparer(launcher, false, x, nullptr, to_clear);
  each_batch(x.count, batch, [&](Batch members) {
    const Window window{{distances, true}, 0, n, 0, n};
    write_matrices<double>({Source::of(preparer.operand(0)), {}, false, window}, members, preparer,
                           launcher);
    launcher.clear(searches, members.size);
    const Index parts =
        std::min(divide_up(n, 4), divide_up(launcher.resources.blocks, members.size));
    for (int round = 0; round <= kRounds; ++round)
      launcher.launch(Count{distances, searches, int(n), int(parts), round}, members.size * parts);
    const Slope slope{x, distances, searches, members, sigmas, slopes, flags};
    launcher.launch(slope, members.size * slope.tasks());
  });
}

}  // namespace hsic::gpu
