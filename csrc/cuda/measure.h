// Measures all pairs of some members once, and stores them as store.h describes.
//
// A block takes one tile over a group of slices. Each slice is a product of its own, with its own
// near pairs, and the slices are added in float64. No term of that sum is negative, so a distance
// is as accurate as its least accurate slice. If several blocks share a tile, each leaves its part,
// and a second launch adds the parts in a fixed order.
#pragma once

#include <tuple>

#include "pairs.h"
#include "store.h"

namespace hsic::gpu {

// The median rule must measure again every pair that the error could put in the wrong order, so the
// sums in the registers are short here.
constexpr int kShortRun = 128;

// No stored distance is off by more than this times |a|² + |b|², nor by more than this times itself
// over kNearShare. In float32 a term is rounded at most 64 times in the registers and 16 times in
// the tile. Centring, the norms and their difference add 11 roundings of that size. In float64 the
// bound is generous, and covers the sum over the slices too.
template <class T>
constexpr double kStoredError = kSingle<T> ? 96 * 0x1p-24 : 0x1p-36;

// An input as it is measured. Under the median rule, that is in its own unit.
inline Input as_measured(Input x) {
  if (x.by_median) x.sigmas = nullptr, x.sigma = 1;
  return x;
}

// Where a batch of members is measured to.
struct Measured {
  Batch members;
  double* pairs;  // From the batch's first member on.
  Slices slices;
  double* parts;  // (groups, members, pairs), if there are several groups.

  static Index part_count(Index members, Index n, const Slices& slices) {
    return slices.groups() > 1 ? slices.groups() * members * StoredPairs<double>::size(n) : 0;
  }
  HSIC_DEVICE StoredPairs<double> whole(Index place, Index n) const {
    return StoredPairs<double>::of(pairs, place, n);
  }
  HSIC_DEVICE StoredPairs<double> part(int group, Index place, Index n) const {
    return StoredPairs<double>::of(parts, group * members.size + place, n);
  }
};

template <class T>
struct Measure {
  static constexpr int kResident = 3;
  union Shared {
    SharedTiles<T> space;
    BlockSums<9> sums;
  };

  Framed x;
  Packed packed;
  Measured to;
  // Each member has one more task, which clears these words, or else settles its frame if
  // `settles`.
  unsigned* to_clear;
  Index words;
  bool settles;

  HSIC_INLINE Index products() const {
    return to.members.size * to.slices.groups() * Region::whole<T>(x.input.n).tiles();
  }
  Index tasks() const { return products() + (to_clear || settles) * to.members.size; }

  HSIC_DEVICE void operator()(Index task, Shared& shared) const {
    const Input& input = x.input;
    if (task >= products()) return tidy(task - products(), shared.sums);
    // Blocks that run together share their columns, which then stay in the cache.
    const Region region = Region::whole<T>(input.n);
    const TileIndex where = region.tile_at(int(task % region.tiles()));
    const int group = int(task / region.tiles() % to.slices.groups());
    const Index place = task / region.tiles() / to.slices.groups();
    const Index member = to.members.first + place;
    const int first = group * to.slices.per_group;
    Tile<T>& tile = shared.space.tiles[0];
#pragma unroll 1
    for (int slice = first; slice < at_most(first + to.slices.per_group, to.slices.count);
         ++slice) {
      const Product<T> how{to.slices.columns(input.d, slice),
                           slice,
                           kShortRun,
                           Unit<T>::of(input.bandwidth(member)),
                           input.by_median ? 0 : T(input.kernel.harmless) / to.slices.count,
                           true};
      compute_pairs(x, packed, region, member, where, how, shared.space, tile);
      add(tile, where, slice == first,
          to.parts ? to.part(group, place, input.n) : to.whole(place, input.n));
    }
  }

 private:
  HSIC_DEVICE void tidy(Index place, BlockSums<9>& sums) const {
    const Index member = to.members.first + place;
    if (!to_clear) return x.settle(member, x.input.bandwidth(member), sums);
    for (Index word = thread(); word < words; word += kThreads) to_clear[place * words + word] = 0;
  }

  HSIC_DEVICE void add(Tile<T>& tile, TileIndex where, bool fresh, StoredPairs<double> sums) const {
    const int end = int(round_up(x.input.n, sums.kRows));
    each_vector<T>([&](int in_tile, int chunk) {
      const int i = int(where.top<T>()) + in_tile, j = int(where.left<T>()) + chunk * kLanes<T>;
      if (j >= end || !sums.holds(i, j)) return;
      Vec<T> v = tile.vector(in_tile, chunk);
      HSIC_UNROLL
      for (int lane = 0; lane < kLanes<T>; ++lane)
        if (x.input.radial()) v[lane] = std::abs(v[lane]);
      HSIC_UNROLL
      for (int piece = 0; piece < kLanes<T>; piece += 2) {
        Vec<double>& sum = sums.vector(i, j + piece);
        const Vec<double> old = fresh ? Vec<double>{} : sum;
        sum = {{old[0] + v[piece], old[1] + v[piece + 1]}};
      }
    });
  }
};

// Adds the parts. If they are many, several lanes share an entry.
struct Join {
  static constexpr int kResident = 4;
  struct Shared {};

  Measured to;
  Index entries;

  HSIC_INLINE int sharing() const { return to.slices.groups() >= 32 ? 8 : 1; }
  Index tasks() const { return to.parts ? entries * sharing() / kThreads : 0; }

  HSIC_DEVICE void operator()(Index task, Shared&) const {
    const int across = kWarp / sharing(), lane = thread() % kWarp;
    const Index at = (task * kWarps + thread() / kWarp) * across + lane % across;
    double sum = 0;
#pragma unroll 8
    for (int group = lane / across; group < to.slices.groups(); group += sharing())
      sum += to.parts[group * entries + at];
    for (int distance = across; distance < kWarp; distance *= 2)
      sum += __shfl_xor_sync(~0u, sum, distance);
    if (lane < across) to.pairs[at] = sum;
  }
};

// The launches that measure a batch of each of two inputs, in either type.
class Measurer {
 public:
  template <class T>
  void add(int side, const Measure<T>& job) {
    auto& both = std::get<Both<Measure<T>>>(measures_);
    both.jobs[side] = job, both.tasks[side] = job.tasks();
    joins_.jobs[side] = {job.to, job.to.members.size * StoredPairs<double>::size(job.x.input.n)};
    joins_.tasks[side] = joins_.jobs[side].tasks();
  }

  void launch(const Launcher& launcher) const {
    launcher.launch(std::get<0>(measures_));
    launcher.launch(std::get<1>(measures_));
    launcher.launch(joins_);
  }

 private:
  std::tuple<Both<Measure<float>>, Both<Measure<double>>> measures_{};
  Both<Join> joins_{};
};

// Measures in float64 the inputs that have a second store for that. `y` may be null.
inline void measure_again(const Input& x, const Input* y, Launcher launcher) {
  const auto has_second = [](const Input* input) {
    return input && input->store.pairs[1] && input->store.pairs[1] != input->store.pairs[0];
  };
  if (!has_second(&x) && !has_second(y)) return;
  Measurer measurer;
  for (int side = 0; side < 2; ++side) {
    const Input* const input = side ? y : &x;
    if (!has_second(input)) continue;
    const Index tiles = input->count * Region::whole<double>(input->n).tiles();
    const Slices slices = Slices::of(input->d, tiles, launcher.resources);
    double* const parts =
        launcher.take<double>(Measured::part_count(input->count, input->n, slices));
    measurer.add(side, Measure<double>{Framed::of(as_measured(*input), true, launcher),
                                       {},
                                       {{0, input->count}, input->store.pairs[1], slices, parts}});
  }
  measurer.launch(launcher);
}

}  // namespace hsic::gpu
