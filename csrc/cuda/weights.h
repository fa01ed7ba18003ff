// The weights of the backward pass: W = G∘slope, where G = d(result)/dK, and W = G for the linear
// kernel. G is the other input's matrix, centred and weighted, or the gradient of a Gram matrix.
//
// A block makes one tile on or above the diagonal, and lays it out twice: as lines of the product
// for the strip of its rows, and for that of its columns. It also sums W along those lines, and
// W∘s for the bandwidth. The weight of a near pair has its lowest bit set, and all others have it
// clear.
#pragma once

#include "source.h"

namespace hsic::gpu {

template <class T>
HSIC_DEVICE bool is_marked(T weight) {
  return same_bits<Bits<T>>(weight) & 1;
}

// How the near pairs of one tile in a panel reach the gradient.
struct NearPairs {
  int are_many;          // Then the whole tile takes differences, and the rest does not count.
  unsigned partners[2];  // A bit for each of the other strip's rows that is in a near pair.

  HSIC_DEVICE std::uint64_t few() const {
    return are_many ? 0 : partners[0] | std::uint64_t(partners[1]) << 32;
  }
};

// For each member of a batch and each strip of a region, a panel: one tile for each other strip.
template <class T>
struct Panels {
  // A tile is in two panels.
  static constexpr Index kTileBytes =
      2 * (sizeof(Tile<T>) + kSide<T> * (sizeof(T) + sizeof(std::uint64_t)) + sizeof(NearPairs)) +
      kWarps * sizeof(double);

  Vec<T>* tiles;  // A line for each of the other strip's rows.
  // For each of the strip's own rows: the sum of the weights that the product takes, and a bit for
  // each row that it is near to.
  T* sums;
  std::uint64_t* near_to;
  NearPairs* near;
  double* sigmas;  // For each tile of the region and each warp.

  static Panels take(Index tiles, const Target& to, Launcher& launcher) {
    const Index both = to.rows.data ? 2 * tiles : 0;
    return {launcher.take<Vec<T>>(both * kTileVectors<T>), launcher.take<T>(both * kSide<T>),
            launcher.take<std::uint64_t>(both * kSide<T>), launcher.take<NearPairs>(both),
            launcher.take<double>(to.sigmas ? tiles * kWarps : 0)};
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
  // For a precomputed matrix, W times this factor is the gradient, and is written here.
  Window gradient;
  double factor;

  HSIC_DEVICE void operator()(Index task, Shared& space) const {
    const Input& input = sources[kOwn].x.input;
    const Index member = members.first + task / region.tiles();
    const Index partner = one_partner ? 0 : member;
    const TileIndex where = region.tile_at(int(task % region.tiles()));
    const bool needs_own = input.radial() || weightings[kOwn].weights.data;
#pragma unroll 1
    for (int side = 0; side <= needs_own; ++side)
      fetch<true>(sources[side], region, side == kOwn ? member : partner, where, space,
                  space.tiles[side]);
    Tile<T>&w = space.tiles[kPartner], &pairs = space.tiles[kOwn];
    evaluate(sources[kPartner], partner, w);
    weightings[kPartner].apply(partner, where, input.n, w);
    const int near = needs_own ? weigh(member, where, pairs, w) : 0;
    // Equal rows pull on each other with nothing but rounding error.
    clear_margin(where, input.n, diagonal && !input.radial(), w);

    if (gradient.numbers.data) return gradient.write(member, where, w, factor);
    if (panels.sigmas) {
      double sum = 0;
      each_entry(w, [&](int i, int j, T v) {
        sum += v == 0 ? 0 : double(v) * std::abs(pairs.entry(i, j));
      });
      sum = warp_sum(sum) * (where.diagonal() ? 1 : 2);
      if (thread() % kWarp == 0) panels.sigmas[task * kWarps + thread() / kWarp] = sum;
    }
    if (!panels.tiles) return;
    // From about a fifth of the pairs on, differences for the whole tile cost less.
    const bool many = __syncthreads_count(5 * near > OwnEntry<T>::kCount) > kThreads / 2;
    lay_out(member - members.first, where, many, w);
  }

 private:
  // Returns how many of the thread's pairs are near.
  HSIC_DEVICE int weigh(Index member, TileIndex where, Tile<T>& pairs, Tile<T>& w) const {
    const Framed& x = sources[kOwn].x;
    const Weighting& own = weightings[kOwn];
    const Evaluator<T> function(x, member);
    const Centring<T> centre = own.centring<T>(member, where, x.input.n);
    const double weight = own.weight(member);
    int count = 0;
    each_vector<T>([&](int i, int chunk) {
      const Vec<T> s = pairs.vector(i, chunk);
      const ValueAndSlope<Vec<T>> found = function(s);
      const Vec<T> more = own.weights.data ? centre(found.value, i, weight) : Vec<T>{};
      Vec<T> v = w.vector(i, chunk);
      HSIC_UNROLL
      for (int lane = 0; lane < kLanes<T>; ++lane) {
        v[lane] += more[lane];
        if (!x.input.radial()) continue;
        const T product = v[lane] * found.slope[lane];
        const bool near = has_sign(s[lane]) & (product != 0);
        v[lane] = same_bits<T>((same_bits<Bits<T>>(product) & ~Bits<T>(1)) | near);
        count += near;
      }
      w.vector(i, chunk) = v;
    });
    return count;
  }

  HSIC_DEVICE void lay_out(Index member, TileIndex where, bool many, Tile<T>& w) const {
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
    const bool radial = sources[kOwn].x.input.radial();
    T sum = 0;
    std::uint64_t near_to = 0;
#pragma unroll 2
    for (int chunk = 0; radial && !many && line < kSide<T> && chunk < kChunks; ++chunk) {
      const Vec<T> v = down ? w.transposed(line, chunk) : w.vector(line, chunk);
      T part = 0;
      unsigned bits = 0;
      HSIC_UNROLL
      for (int lane = 0; lane < kLanes<T>; ++lane) {
        part += is_marked(v[lane]) ? 0 : v[lane];
        bits |= is_marked(v[lane]) << lane;
      }
      sum += part, near_to |= std::uint64_t(bits) << chunk * kLanes<T>;
    }
    // A tile on the diagonal is in one panel only, as that of its columns.
    const Index place = down ? for_cols : for_rows, opposite = down ? for_rows : for_cols;
    const unsigned partners = __ballot_sync(~0u, near_to != 0);
    if (line % kWarp == 0 && !(where.diagonal() && down)) {
      panels.near[opposite].partners[line / kWarp] = partners;
      if (line == 0) panels.near[opposite].are_many = many;
    }
    if (line < kSide<T> && (down || !where.diagonal()))
      panels.sums[place * kSide<T> + line] = sum, panels.near_to[place * kSide<T> + line] = near_to;
  }
};

}  // namespace hsic::gpu
