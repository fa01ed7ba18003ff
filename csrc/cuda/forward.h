// HSIC = scale (sum of K∘L - 2 row k·l + total (sum of k)(sum of l)), with row sums k and l.
//
// One pass over the tiles on and above the diagonal gives the sums. A block for each output then
// makes its value and its offsets, and judges whether float32 met the contract. The same pass in
// float64 is queued behind, and runs only if not. Unbiased squares may need a third.
#pragma once

#include <optional>
#include <utility>

#include "../shared/accuracy.h"
#include "../shared/alignment.h"
#include "measure.h"
#include "sums.h"
#include "weighted_sum.h"

namespace hsic::gpu {

// Where the results that follow from the running sums go. `values` and `offsets` may be null.
struct Results {
  Estimator estimator, biased;  // A value near zero is judged against the biased one.
  bool cka;
  Numbers values;
  double* offsets;
  double roughness[2];
  double* terms;
  double* sums;  // For a range of tiles: they are written here, and nothing else is.
  // Unbiased CKA in float64 may take a second pass. These hold each output's two squares before
  // centring, and which outputs are to take it.
  double* uncentred;
  Float64Flags again;
};

template <class T>
struct Finish {
  // Sums over the rows, after the Totals: of products of row sums, and of row sums. The last four
  // are for the biased estimator.
  enum { kRowsKL = kTotals, kRowsKK, kRowsLL, kK, kL, kFullKL, kFullRows, kFullK, kFullL, kSums };

  static constexpr int kResident = 4;
  using Shared = BlockSums<kSums>;

  Collect<T> collect;
  bool collects;  // For few rows, that is not worth a launch of its own.
  Results results;

  HSIC_DEVICE void operator()(Index task, Shared& shared) const {
    const Index output = collect.outputs.first + task;
    const RunningSums& running = collect.running;
    const Float64Flags& flags = collect.flags;
    const Estimator& estimator = results.estimator;
    if (!kSingle<T> && !flags.concern(output)) return;
    if (collects) {
      for (int strip = 0; strip < running.strips; ++strip) collect.add(output, strip);
      __syncthreads();
    }
    double sums[kSums] = {};
    add_rows(output, sums);
    shared.add_up(sums);
    if (results.sums) return write_sums(output, sums);
    // A backward pass in float32 needs the offsets of its own entries.
    if (results.offsets && (kSingle<T> || !flags.gradients || flags.about_gradients()))
      for (int side = 0; side < 2; ++side)
        for (Index i = thread(); i < running.n; i += kThreads) {
          const Index at = running.at(output, side, i);
          const double sum = running.rows[at] + (estimator.diagonal ? running.diagonals[at] : 0);
          results.offsets[at] =
              estimator.row * sum - estimator.total * (side ? sums[kL] : sums[kK]) / 2;
        }
    if (thread() == 0 && results.values.data) conclude(output, sums);
  }

 private:
  HSIC_DEVICE void add_rows(Index output, double (&sums)[kSums]) const {
    const RunningSums& running = collect.running;
    for (Index strip = thread(); strip < running.strips; strip += kThreads) {
      HSIC_UNROLL
      for (int total = 0; total < kTotals; ++total)
        sums[total] += running.totals[(output * running.strips + strip) * kTotals + total];
    }
    sums[kFullKL] = sums[kKL];
    for (Index i = thread(); i < running.n; i += kThreads) {
      const Index first = running.at(output, 0, i), second = running.at(output, 1, i);
      double k = running.rows[first], l = running.rows[second];
      const double own_k = running.diagonals[first], own_l = running.diagonals[second];
      const double own = own_k * own_l;
      sums[kFullKL] += own, sums[kFullRows] += (k + own_k) * (l + own_l);
      sums[kFullK] += k + own_k, sums[kFullL] += l + own_l;
      if (results.estimator.diagonal) {
        k += own_k, l += own_l;
        sums[kKL] += own, sums[kKK] += own_k * own_k, sums[kLL] += own_l * own_l;
        sums[kSquaredKL] += own * own;
      }
      sums[kRowsKL] += k * l, sums[kRowsKK] += k * k, sums[kRowsLL] += l * l;
      sums[kK] += k, sums[kL] += l;
    }
  }

  // As the Sums of hsic_kernels/core/estimators.py.
  HSIC_DEVICE void write_sums(Index output, const double (&sums)[kSums]) const {
    const RunningSums& running = collect.running;
    const Index both = 2 * running.n;
    double* const to = results.sums + output * (2 * both + kTotals);
    for (Index i = thread(); i < both; i += kThreads)
      to[i] = running.rows[output * both + i], to[both + i] = running.diagonals[output * both + i];
    HSIC_UNROLL
    for (int total = 0; total < kTotals; ++total)
      if (thread() == 0) to[2 * both + total] = sums[total];
  }

  HSIC_DEVICE void conclude(Index output, const double (&sums)[kSums]) const {
    const Estimator& estimator = results.estimator;
    double terms[3] = {estimator.hsic(sums[kKL], sums[kRowsKL], sums[kK] * sums[kL]),
                       estimator.hsic(sums[kKK], sums[kRowsKK], sums[kK] * sums[kK]),
                       estimator.hsic(sums[kLL], sums[kRowsLL], sums[kL] * sums[kL])};
    const double whole[2] = {estimator.scale * sums[kKK], estimator.scale * sums[kLL]};
    if (kSingle<T>) judge(output, sums, terms, whole);
    HSIC_UNROLL
    for (int side = 0; side < 2; ++side) {
      double& square = terms[1 + side];
      if (!kSingle<T> && results.again.any) {
        results.uncentred[2 * output + side] = whole[side];
        if (square < kLittleLeft * whole[side])
          *results.again.any = results.again.values[output] = 1;
      } else if (!kSingle<T> && results.uncentred) {
        if (square < kNothingLeft * results.uncentred[2 * output + side]) square = 0;
      }
    }
    HSIC_UNROLL
    for (int term = 0; term < 3; ++term) results.terms[3 * output + term] = terms[term];
    results.values.set(output, results.cka ? alignment(terms) : terms[0]);
  }

  // Raises the flags for what float32 cannot vouch for.
  HSIC_DEVICE void judge(Index output, const double (&sums)[kSums], const double (&terms)[3],
                         const double (&whole)[2]) const {
    const double scale = results.estimator.scale;
    const double biased =
        results.biased.hsic(sums[kFullKL], sums[kFullRows], sums[kFullK] * sums[kFullL]);
    const accuracy::Verdict holds = accuracy::judge({double(collect.running.n),
                                                     at_least(fabs(terms[0]), biased),
                                                     terms[0],
                                                     {terms[1], terms[2]},
                                                     {whole[0], whole[1]},
                                                     scale * scale * sums[kSquaredKL],
                                                     {results.roughness[0], results.roughness[1]}},
                                                    results.cka);
    const Float64Flags& flags = collect.flags;
    flags.values[output] = !holds.value;
    if (!holds.gradients && flags.gradients) *flags.gradients = 1;
    if (!holds.value || (!holds.gradients && flags.gradients)) *flags.any = 1;
  }
};

// One pass in T over `sides` sources. With a `mean`, the last stands for the mean of its members.
template <class T>
void sum_up(Sum<T> sum, bool mean, Index outputs, const Results& results, Preparer& preparer,
            Launcher launcher, TileRange range = {}) {
  Source(&sources)[2] = sum.sources;
  const Index n = sources[0].x.input.n;
  const Partition partition(divide_up(n, kSide<T>),
                            sizeof(TileSums<T>) + mean * WeightedSum<T>::kTileBytes,
                            launcher.resources, range);
  std::optional<WeightedSum<T>> weighted_sum;
  if (mean) {
    float* const kept = std::exchange(sources[1].kept, nullptr);
    weighted_sum.emplace(sources[1], 1, Weighting{}, 1.0 / sources[1].x.input.count, partition,
                         launcher);
    sources[1] = weighted_sum->result();
    sources[1].kept = kept;
  }
  Index strip_bytes = 0;
  for (int side = 0; side < sum.sides; ++side)
    strip_bytes += sources[side].template strip_bytes<T>(false);
  const Index batch = partition.batch(outputs, strip_bytes);
  for (int side = 0; side < sum.sides; ++side)
    sources[side].template take_room<T>(batch, partition.slots(), false, launcher);
  sum.sums = launcher.take<TileSums<T>>(batch * partition.tiles());
  sum.running = RunningSums::take(outputs, n, partition.strips(), launcher);
  if (range.partial()) {  // It leaves some rows untouched, and may hold no tile at all.
    sum.running.clear(outputs, launcher);
    preparer.pack({}, {});
  }

  Finish<T> finish{{{}, {}, sum.sums, sum.running, sum.flags},
                   partition.whole() && n <= 512 && !range.partial(),
                   results};
  partition.each_region([&](const Region& region) {
    each_batch(outputs, batch, [&](Batch some) {
      sum.region = finish.collect.region = region;
      sum.outputs = finish.collect.outputs = some;
      for (Source& source : sources) source.select(some);
      preparer.pack(region, sources[0].packed, sources[1].packed);
      if (weighted_sum && some.first == 0) weighted_sum->compute(region, preparer, launcher);
      launcher.launch(sum, some.size * region.tiles());
      if (finish.collects) {
        launcher.launch(finish, some.size);
      } else {
        launcher.launch(finish.collect, some.size * region.slots());
      }
    });
  });
  finish.collect.outputs = {0, outputs};
  if (!finish.collects) launcher.launch(finish, outputs);
}

inline void hsic_forward(const Pass& pass, const Numbers& output, const Float64Flags& flags,
                         const Float64Flags& to_clear, Launcher launcher) {
  const Index outputs = pass.outputs();
  const auto& [x, y] = pass.inputs;
  Preparer preparer(launcher, true, x, &y, to_clear);
  Results results{
      pass.estimator, Estimator::of(pass.n()),
      pass.cka,       output,
      pass.offsets,   {accuracy::roughness(x.kernel, x.d), accuracy::roughness(y.kernel, y.d)},
      pass.terms};
  const auto sum_in = [&](auto zero, const Float64Flags& about, const double* earlier_offsets) {
    using T = decltype(zero);
    Sum<T> sum{};
    sum.sides = 2, sum.flags = about, sum.earlier_offsets = earlier_offsets;
    for (int side = 0; side < 2; ++side) {
      sum.sources[side] = Source::of<T>(preparer.operand(side));
      sum.sources[side].kept = pass.kept[side];
    }
    sum_up(sum, pass.average, outputs, results, preparer,
           kSingle<T> ? launcher : launcher.when(about.any, true), pass.tiles);
  };
  if (pass.tiles.partial()) {
    // With an estimator that leaves the diagonal out, the totals stay as they were summed.
    results.sums = static_cast<double*>(output.data), results.estimator.diagonal = false;
    return pass.is_double ? sum_in(0.0, flags, nullptr) : sum_in(0.0f, flags, nullptr);
  }
  if (!pass.is_double) sum_in(0.0f, flags, nullptr);
  measure_again(x, &y, launcher.when(flags.any, true));
  if (pass.cka && !pass.estimator.diagonal) {
    float* const again = launcher.take<float>(1 + outputs);
    launcher.clear(again, 1 + outputs);
    results.again = {again, nullptr, again + 1};
    results.uncentred = launcher.take<double>(2 * outputs);
  }
  sum_in(0.0, flags, nullptr);
  if (results.again.any)
    sum_in(0.0, std::exchange(results.again, {}), std::exchange(results.offsets, nullptr));
}

// Returns the offsets that centre each of a source's matrices, 2 n apart.
template <class T>
double* offsets_of(const Source& source, const Estimator& centring, Preparer& preparer,
                   Launcher& launcher) {
  const Input& input = source.x.input;
  double* const offsets = launcher.take<double>(input.count * 2 * input.n);
  Sum<T> sum{};
  sum.sides = 1, sum.sources[0] = source;
  sum_up(sum, false, input.count, {centring, {}, false, {}, offsets}, preparer, launcher);
  return offsets;
}

}  // namespace hsic::gpu
