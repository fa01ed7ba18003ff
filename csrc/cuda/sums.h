// The sums that HSIC is made of: the row sums of K and L, and those of K∘L, K∘K and L∘L.
//
// A block takes one tile of both matrices from inner products to its share of these sums, without
// leaving shared memory. Each thread sums one row or one column, in float64, so the result is the
// exact HSIC of the rounded entries. The shares of a region's tiles are then added in a fixed
// order.
#pragma once

#include "source.h"

namespace hsic::gpu {

// Sums over the entries off the diagonal. The last tells how large the terms of HSIC are.
enum Total { kKL, kKK, kLL, kSquaredKL, kTotals };

// Where the sums of all regions end up, for each output.
struct RunningSums {
  double* rows;       // (2, n), without the diagonal.
  double* diagonals;  // (2, n)
  double* totals;     // (strips, kTotals)
  Index n, strips;

  static RunningSums take(Index outputs, Index n, Index strips, Launcher& launcher) {
    return {launcher.take<double>(outputs * 2 * n), launcher.take<double>(outputs * 2 * n),
            launcher.take<double>(outputs * strips * kTotals), n, strips};
  }
  void clear(Index outputs, const Launcher& launcher) const {
    for (double* lines : {rows, diagonals}) launcher.clear(lines, outputs * 2 * n);
    launcher.clear(totals, outputs * strips * kTotals);
  }
  HSIC_DEVICE Index at(Index output, int side, Index row) const {
    return (2 * output + side) * n + row;
  }
};

template <class T>
struct TileSums {
  double lines[2][2][kSide<T>];  // Of rows and of columns, for K and for L.
  double totals[kWarps][2];  // The first two warps have K∘L and its square, the rest K∘K and L∘L.
};

template <class T>
struct Sum {
  static constexpr int kResident = 3;
  using Shared = SharedTiles<T>;

  Source sources[2];
  int sides;                      // With one source, K serves as L too.
  const double* earlier_offsets;  // To be taken off each entry, or null.
  Region region;
  Batch outputs;
  TileSums<T>* sums;
  RunningSums running;
  Float64Flags flags;

  HSIC_DEVICE void operator()(Index task, Shared& space) const {
    const Index output = outputs.first + task / region.tiles();
    if (!kSingle<T> && !flags.concern(output)) return;
    const TileIndex where = region.tile_at(int(task % region.tiles()));
#pragma unroll 1
    for (int side = 0; side < sides; ++side) {
      Tile<T>& tile = space.tiles[side];
      fetch(sources[side], region, output, where, space, tile);
      evaluate(sources[side], output, tile);
      if (!kSingle<T> && earlier_offsets)
        Weighting{earlier_offsets + side * running.n, 2 * running.n}.apply(output, where, running.n,
                                                                           tile);
      if (where.diagonal())
        each_entry(tile, [&](int i, int j, T v) {
          const Index row = where.top<T>() + i;
          if (i == j && row < running.n) running.diagonals[running.at(output, side, row)] = v;
          if (i == j && row < running.n && sides == 1)
            running.diagonals[running.at(output, 1, row)] = v;
        });
      clear_margin(where, running.n, false, tile);
    }
    __syncthreads();
    sum_lines(space.tiles[0], space.tiles[sides - 1], sums[task]);
  }

 private:
  template <bool Down>
  static HSIC_DEVICE void sum_line(Tile<T>& first, Tile<T>& second, int line, double (&totals)[2],
                                   TileSums<T>& out) {
    double k_sum = 0, l_sum = 0;
#pragma unroll 2
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const Vec<T> ks = Down ? first.transposed(line, chunk) : first.vector(line, chunk);
      const Vec<T> ls = Down ? second.transposed(line, chunk) : second.vector(line, chunk);
      HSIC_UNROLL
      for (int lane = 0; lane < kLanes<T>; ++lane) {
        const double k = ks[lane], l = ls[lane];
        k_sum += k, l_sum += l;
        totals[0] += Down ? k * k : k * l;
        totals[1] += Down ? l * l : (k * l) * (k * l);
      }
    }
    out.lines[Down][0][line] = k_sum, out.lines[Down][1][line] = l_sum;
  }

  static HSIC_DEVICE void sum_lines(Tile<T>& first, Tile<T>& second, TileSums<T>& out) {
    const int down = thread() / 64, line = thread() % 64;
    double totals[2] = {};
    if (line < kSide<T> && down) sum_line<true>(first, second, line, totals, out);
    if (line < kSide<T> && !down) sum_line<false>(first, second, line, totals, out);
    HSIC_UNROLL
    for (int i = 0; i < 2; ++i) {
      const double total = warp_sum(totals[i]);
      if (thread() % kWarp == 0) out.totals[thread() / kWarp][i] = total;
    }
  }
};

// Adds a region's shares to the running sums. A block takes one strip of one output.
template <class T>
struct Collect {
  static constexpr int kResident = 4;
  struct Shared {};

  Region region;
  Batch outputs;
  const TileSums<T>* sums;
  RunningSums running;
  Float64Flags flags;

  HSIC_DEVICE void operator()(Index task, Shared&) const {
    const Index output = outputs.first + task / region.slots();
    if (kSingle<T> || flags.concern(output)) add(output, region.strip(int(task % region.slots())));
  }

  HSIC_DEVICE void add(Index output, int strip) const {
    const TileSums<T>* const tiles = sums + (output - outputs.first) * region.tiles();
    const Span others = region.others(strip);
    const int side = thread() / 64, line = thread() % 64;
    const Index row = Index(strip) * kSide<T> + line;
    if (line < kSide<T> && row < running.n) {
      double& to = running.rows[running.at(output, side, row)];
      double sum = others.begin ? to : 0;
#pragma unroll 8
      for (int other = others.begin; other < others.end(); ++other) {
        const TileIndex where{at_most(strip, other), at_least(strip, other)};
        sum += tiles[region.index(where)].lines[other < strip][side][line];
      }
      to = sum;
    }
    // A warp for each total, of the tiles above this strip's diagonal one, and of that.
    const int total = thread() / kWarp, down = total == kKK || total == kLL;
    const int which = total == kLL || total == kSquaredKL;
    double sum = 0;
    for (int other = others.begin + thread() % kWarp; other < at_most(others.end(), strip + 1);
         other += kWarp) {
      const auto& totals = tiles[region.index({other, strip})].totals;
      sum += (totals[2 * down][which] + totals[2 * down + 1][which]) * (other == strip ? 1 : 2);
    }
    sum = warp_sum(sum);
    double& to = running.totals[(output * running.strips + strip) * kTotals + total];
    if (thread() % kWarp == 0) to = others.begin ? to + sum : sum;
  }
};

}  // namespace hsic::gpu
