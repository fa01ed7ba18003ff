// The launches before all others: they fill the inputs' stores, and apply the median rule.
//
// Both inputs share each launch. Under the median rule, an input without a store is measured into
// scratch, as many members at a time as fit the budget.
#pragma once

#include "median.h"

namespace hsic::gpu {

class FirstPass {
 public:
  // Its first launch clears the flags.
  FirstPass(const Float64Flags& flags, const Launcher& launcher)
      : flags_(flags), launcher_(launcher), preparer_(launcher, flags) {}

  // With `sigmas` to write to, the input takes the median rule.
  void add(int side, Input input, bool centred, bool in_float64, double* sigmas, double* output,
           const Ties& ties) {
    input.by_median = sigmas;
    Side& to = sides_[side];
    Median& median = to.median;
    const Resources& resources = launcher_.resources;
    const Index n = input.n, size = StoredPairs<double>::size(n);
    const bool is_stored = input.store.frames;
    median.x = Framed::of(as_measured(input), centred && is_stored, launcher_);
    median.in_float64 = in_float64, median.sigmas = sigmas, median.output = output,
    median.ties = ties;

    const Index rounds = n * (n - 1) / 2 > 256 * resources.blocks ? kRounds : 0;
    const Index strips = Region::whole<float>(n).slots();
    const Index bytes =
        (in_float64 ? 0 : strips * Packed::strip_bytes(input, true, false)) +
        (is_stored ? 0 : size * sizeof(double)) +
        (sigmas ? sizeof(Search) + rounds * sizeof(Round) + median.list_size() * sizeof(unsigned)
                : 0);
    to.batch = std::clamp<Index>(resources.budget / std::max<Index>(bytes, 1), 1, input.count);
    const Index small_tiles = Region::whole<double>(n).tiles();
    const Index tiles = in_float64 ? small_tiles : Region::whole<float>(n).tiles();
    const Slices slices = median.x.slices = Slices::of(input.d, to.batch * tiles, resources);
    median.x.samples = launcher_.take<double>(input.count * slices.count * 9);
    median.distances = {{},
                        is_stored ? input.store.pairs[0] : launcher_.take<double>(to.batch * size),
                        slices,
                        launcher_.take<double>(Measured::part_count(to.batch, n, slices))};
    to.packed = Packed::take(input, to.batch * strips, !in_float64, false, slices, launcher_);
    preparer_.add(side, median.x, is_stored || in_float64);
    if (!sigmas) return;
    median.searches = launcher_.take<Search>(to.batch);
    median.lists = launcher_.take<unsigned>(to.batch * median.list_size());
    median.rounds = launcher_.take<Round>(to.batch * rounds);
    median.few = unsigned(32 * resources.blocks);
    median.shares = int(std::min(small_tiles, divide_up(resources.blocks, to.batch)));
  }

  void launch() {
    for (Index round = 0; sides_[0].batch_of(round).size || sides_[1].batch_of(round).size;
         ++round) {
      Measurer measurer;
      Median medians[2] = {};
      Region all{};
      for (int side = 0; side < 2; ++side) {
        const Batch members = sides_[side].packed.members = sides_[side].batch_of(round);
        if (!members.size) continue;
        Median median = sides_[side].median;
        const Input& input = median.x.input;
        median.distances.members = members;
        if (input.store.frames)
          median.distances.pairs += members.first * StoredPairs<double>::size(input.n);
        const auto add = [&](auto zero) {
          measurer.add(side,
                       Measure<decltype(zero)>{median.x, sides_[side].packed, median.distances,
                                               reinterpret_cast<unsigned*>(median.searches),
                                               sizeof(Search) / sizeof(unsigned), !median.sigmas});
        };
        median.in_float64 ? add(0.0) : add(0.0f);
        if (median.sigmas) medians[side] = median;
        all = Region::whole<float>(input.n);
      }
      preparer_.pack(all, sides_[0].packed, sides_[1].packed);
      measurer.launch(launcher_);
      find_medians(medians, flags_, launcher_);
    }
  }

 private:
  struct Side {
    Median median;
    Packed packed;
    Index batch;

    Batch batch_of(Index round) const {
      return {round * batch, std::clamp<Index>(median.x.input.count - round * batch, 0, batch)};
    }
  };

  Float64Flags flags_;
  Launcher launcher_;
  Preparer preparer_;
  Side sides_[2] = {};
};

}  // namespace hsic::gpu
