// The weights of the backward pass: W = G∘slope, where G = d(result)/dK, and W = G for the linear
// kernel. G is the other input's matrix, centred and weighted, or the gradient of a Gram matrix.
//
// A block makes one tile on or above the diagonal, and lays it out twice: as lines of the product
// for the strip of its rows, and for that of its columns. It also sums W along those lines, and
// W∘s for the bandwidth.
#pragma once

#include "source.h"

namespace hsic::gpu {

// For each member of a batch and each strip of a region, a panel: one tile for each other strip.
template <class T>
struct Panels {
  // A tile is in two panels.
  static constexpr Index kTileBytes =
      2 * (sizeof(Tile<T>) + kSide<T> * sizeof(T) + sizeof(int)) + kWarps * sizeof(double);

  Vec<T>* tiles;  // A line for each of the other strip's rows.
  T* sums;
  int* direct;
  double* sigmas;  // For each tile of the region and each warp.

  static Panels take(Index tiles, const Target& to, Launcher& launcher) {
    const Index both = to.rows.data ? 2 * tiles : 0;
    return {launcher.take<Vec<T>>(both * kTileVectors<T>), launcher.take<T>(both * kSide<T>),
            launcher.take<int>(both), launcher.take<double>(to.sigmas ? tiles * kWarps : 0)};
  }

  static HSIC_DEVICE Index place(const Region& region, Index member, int strip, int other) {
    const int slot = region.slot(strip), above = at_most(slot, region.rows.size);
    return member * 2 * region.tiles() + above * region.cols.size +
           (slot - above) * region.rows.size + other - region.others(strip).begin;
  }
};

template <class T>
struct Weigh {
  static constexpr int kResident = 3;
  using Shared = SharedTiles<T>;

  enum { kPartner, kOwn };
  Source sources[2];
  Weighting weightings[2];  // The own matrix has a share in G only if it has weights.
  bool one_partner;         // Whether all members meet the partner's first output.
  bool diagonal;            // Whether the diagonal of G counts.
  Region region;
  Batch members;
  Panels<T> panels;

  HSIC_DEVICE void operator()(Index task, Shared& space) const {
    const Input& input = sources[kOwn].x.input;
    const Index member = members.first + task / region.tiles();
    const Index partner = one_partner ? 0 : member;
    const TileIndex where = region.tile_at(int(task % region.tiles()));
    const bool needs_own = input.radial() || weightings[kOwn].weights.data;
    bool direct = !kSingle<T>;
#pragma unroll 1
    for (int side = 0; side <= needs_own; ++side) {
      const bool found = fetch(sources[side], region, side == kOwn ? member : partner, where, space,
                               space.tiles[side]);
      if (side == kOwn) direct = found;
    }
    Tile<T>&w = space.tiles[kPartner], &pairs = space.tiles[kOwn];
    evaluate(sources[kPartner], partner, w);
    weightings[kPartner].apply(partner, where, input.n, w);
    if (needs_own) weigh(member, where, pairs, w);
    // Equal rows pull on each other with nothing but rounding error.
    clear_margin(where, input.n, diagonal && !input.radial(), w);

    if (panels.sigmas) {
      double sum = 0;
      each_entry(w, [&](int i, int j, T v) { sum += v == 0 ? 0 : double(v) * pairs.entry(i, j); });
      sum = warp_sum(sum) * (where.diagonal() ? 1 : 2);
      if (thread() % kWarp == 0) panels.sigmas[task * kWarps + thread() / kWarp] = sum;
    }
    if (!panels.tiles) return;
    __syncthreads();
    lay_out(member - members.first, where, direct, w);
  }

 private:
  HSIC_DEVICE void weigh(Index member, TileIndex where, Tile<T>& pairs, Tile<T>& w) const {
    const Framed& x = sources[kOwn].x;
    const Weighting& own = weightings[kOwn];
    const Evaluator<T> function(x, member);
    const Centring<T> centre = own.centring<T>(member, where, x.input.n);
    const double weight = own.weight(member);
    each_vector<T>([&](int i, int chunk) {
      const ValueAndSlope<Vec<T>> found = function(pairs.vector(i, chunk));
      const Vec<T> more = own.weights.data ? centre(found.value, i, weight) : Vec<T>{};
      Vec<T> v = w.vector(i, chunk);
      HSIC_UNROLL
      for (int lane = 0; lane < kLanes<T>; ++lane)
        v[lane] = (v[lane] + more[lane]) * (x.input.radial() ? found.slope[lane] : 1);
      w.vector(i, chunk) = v;
    });
  }

  HSIC_DEVICE void lay_out(Index member, TileIndex where, bool direct, Tile<T>& w) const {
    const Index for_rows = Panels<T>::place(region, member, where.row, where.col);
    const Index for_cols = Panels<T>::place(region, member, where.col, where.row);
    each_vector<T>([&](int i, int chunk) {
      panels.tiles[for_cols * kTileVectors<T> + i * kChunks + chunk] = w.vector(i, chunk);
    });
    // Here the lanes run down the lines, which is how shared memory reads a transpose best.
    for (int v = thread(); !where.diagonal() && v < kTileVectors<T>; v += kThreads) {
      const int j = v / 2 % kSide<T>, chunk = v % 2 + v / (2 * kSide<T>)*2;
      panels.tiles[for_rows * kTileVectors<T> + j * kChunks + chunk] = w.transposed(j, chunk);
    }
    const int down = thread() / 64, line = thread() % 64;
    if (where.diagonal() && !down) return;
    const Index place = down ? for_cols : for_rows;
    if (line == 0) panels.direct[place] = direct;
    if constexpr (kSingle<T>) {
      T sum = 0;
      const auto add = [&](Vec<T> v) { sum += (v[0] + v[1]) + (v[2] + v[3]); };
      if (down) {
#pragma unroll 2
        for (int chunk = 0; chunk < kChunks; ++chunk) add(w.transposed(line, chunk));
      } else {
#pragma unroll 2
        for (int chunk = 0; chunk < kChunks; ++chunk) add(w.vector(line, chunk));
      }
      panels.sums[place * kSide<T> + line] = sum;
    }
  }
};

}  // namespace hsic::gpu
