// One region of a weighted sum of Gram matrices: sum over members m of weight[m] (K_m, centred).
//
// HSIC is linear in each Gram matrix, so the other input then needs one pass and one backward
// product however many members there are. A block takes one tile for one group of the members. It
// adds a few of them in shared memory, and those sums to its own part of the weighted sum in
// float64.
#pragma once

#include "source.h"

namespace hsic::gpu {

template <class T>
struct AddMembers {
  static constexpr int kResident = 3;
  using Shared = SharedTiles<T>;

  Source source;
  Weighting weighting;
  Region region;
  Batch members;
  PartialSum partial_sum;

  HSIC_DEVICE void operator()(Index task, Shared& space) const {
    constexpr int kAtOnce = 8, kPieces = kLanes<T> / kLanes<double>;
    // Blocks that run together share a member, whose rows then stay in the cache.
    const int index = int(task % region.tiles()), group = int(task / region.tiles());
    const TileIndex where = region.tile_at(index);
    auto* const part = reinterpret_cast<Vec<double>*>(partial_sum.parts) +
                       (Index(index) * partial_sum.groups + group) * kTileVectors<T> * kPieces;
    Tile<T>&tile = space.tiles[0], &sum = space.tiles[1];
    int held = 0;
    bool fresh = members.first == 0;
    for (Index m = group; m < members.size; m += partial_sum.groups) {
      fetch(source, region, members.first + m, where, space, tile);
      evaluate(source, members.first + m, tile);
      weighting.apply(members.first + m, where, source.x.input.n, tile);
      each_vector<T>([&](int i, int chunk) {
        Vec<T> v = held ? sum.vector(i, chunk) : Vec<T>{};
        const Vec<T> more = tile.vector(i, chunk);
        HSIC_UNROLL
        for (int lane = 0; lane < kLanes<T>; ++lane) v[lane] += more[lane];
        sum.vector(i, chunk) = v;
      });
      if (++held < kAtOnce && m + partial_sum.groups < members.size) continue;
      each_vector<T>([&](int i, int chunk) {
        const Vec<T> v = sum.vector(i, chunk);
        HSIC_UNROLL
        for (int piece = 0; piece < kPieces; ++piece) {
          Vec<double>& to = part[(i * kChunks + chunk) * kPieces + piece];
          const Vec<double> old = fresh ? Vec<double>{} : to;
          to = {{old[0] + v[2 * piece], old[1] + v[2 * piece + 1]}};
        }
      });
      held = 0, fresh = false;
    }
  }
};

// Stands between an input's members and the kernel that reads their weighted sum.
template <class T>
class WeightedSum {
 public:
  static constexpr Index kTileBytes = sizeof(double) * kSide<T> * kSide<T>;

  WeightedSum(const Source& members, int side, Weighting weighting, double factor,
              const Partition& partition, Launcher& launcher)
      : side_(side), job_{members, weighting, {}, {}, {}} {
    const Index count = members.x.input.count;
    const Index bytes = partition.slots() * members.strip_bytes<T>(false);
    batch_ = bytes ? std::clamp<Index>(launcher.resources.budget / bytes, 1, count) : count;
    job_.source.template take_room<T>(batch_, partition.slots(), false, launcher);
    // One block reads all the parts of a tile, so they must not be many.
    const Index groups =
        std::min({divide_up(launcher.resources.blocks, partition.tiles()), batch_, 32LL});
    job_.partial_sum = {launcher.take<double>(partition.tiles() * groups * kSide<T> * kSide<T>),
                        int(groups), factor};
  }

  Source result() const { return {Source::summed, job_.source.x, {}, job_.partial_sum, nullptr}; }

  void compute(const Region& region, Preparer& preparer, const Launcher& launcher) {
    job_.region = region;
    each_batch(job_.source.x.input.count, batch_, [&](Batch members) {
      job_.members = job_.source.packed.members = members;
      const Packed& packed = job_.source.packed;
      preparer.pack(region, side_ ? Packed{} : packed, side_ ? packed : Packed{});
      launcher.launch(job_, Index(region.tiles()) * job_.partial_sum.groups);
    });
  }

 private:
  int side_;
  AddMembers<T> job_;
  Index batch_;
};

}  // namespace hsic::gpu
