// A tile of pairs from an input's rows: a·b, or |a|² + |b|² - 2 a·b, for centred rows a and b.
//
// Float32 multiplies packed rows. Float64 centres the rows as it reads them, so a call that may be
// redone in it needs no more scratch and no more launches to pack them. A pair whose distance has
// lost its digits is near, and near.h measures it again.
#pragma once

#include "../shared/numerics.h"
#include "near.h"

namespace hsic::gpu {

// Which product gives the pairs, and how they are to be scaled.
template <class T>
struct Product {
  Columns columns;
  int slice;  // The number of those columns among the packed slices.
  int run;    // As kRun.
  Unit<T> unit;
  T harmless_norms;  // As Kernel::harmless.
  // Whether the diagonal gets each row's squared norm in place of 0. It is infinite for a far row.
  bool keeps_norms;
};

// The squared norms of a tile's rows and of its columns.
template <class T>
struct Norms {
  const T *rows, *cols;
};

HSIC_DEVICE Norms<float> inner_products(const Framed& x, const Packed& packed, const Region& region,
                                        Index member, TileIndex where, const Product<float>& how,
                                        SharedTiles<float>& space, Tile<float>& tile) {
  const auto lines = [&](int strip) {
    const Index line = packed.place(region, member, strip) * Packed::depth(x.input);
    return PackedLines<float>{packed.columns + (line + how.columns.begin) * kChunks, kChunks};
  };
  const auto norms = [&](int strip) {
    const Index place = packed.place(region, member, strip);
    return packed.norms + (place * packed.slices.count + how.slice) * kSide<float>;
  };
  multiply(lines(where.row), lines(where.col), how.columns.size(), Times{}, true, space, tile,
           how.run);
  return {norms(where.row), norms(where.col)};
}

HSIC_DEVICE Norms<double> inner_products(const Framed& x, const Packed&, const Region&,
                                         Index member, TileIndex where, const Product<double>& how,
                                         SharedTiles<double>& space, Tile<double>& tile) {
  constexpr int kRows = kSide<double>;
  const Input& input = x.input;
  const double* const centres = x.centres + member * input.d + how.columns.begin;
  const Index depth = how.columns.size();
  const double scale = how.unit.scale;
  Share<double> squares[2] = {};
  const auto lines = [&](int strip, Share<double>& sums) {
    return strip_lines(input, member, strip, how.columns,
                       [=, &sums](double v, Index k, int vector, int lane) {
                         // The last term turns an infinity into NaN.
                         v = v * scale - (k < depth ? centres[k] * scale : 0) + v * 0;
                         sums.vectors[vector][lane] += v * v;
                         return v;
                       });
  };
  multiply(lines(where.row, squares[0]), lines(where.col, squares[1]), depth, Times{}, true, space,
           tile, how.run);
  if (!input.radial()) return {};

  struct Sums {
    Vec<double> shares[2][kStep][kChunks];
    double norms[2][kRows];
  }& sums = space.spare<Sums>();
  HSIC_UNROLL
  for (int side = 0; side < 2; ++side) {
    Vec<double>* const to = &sums.shares[side][Share<double>::k()][Share<double>::chunk()];
    to[0] = squares[side].vectors[0], to[8] = squares[side].vectors[1];
  }
  __syncthreads();
  if (const int side = thread() / kRows, i = thread() % kRows; side < 2) {
    double norm = 0;
    HSIC_UNROLL
    for (int k = 0; k < kStep; ++k) norm += sums.shares[side][k][i / 2][i % 2];
    // The rows beyond the last are all alike, and NaN keeps them from being near.
    sums.norms[side][i] = Index(side ? where.col : where.row) * kRows + i < input.n ? norm : NAN;
  }
  __syncthreads();
  return {sums.norms[0], sums.norms[1]};
}

// Writes the thread's own vectors of `tile`. The distance of a near pair has its sign bit set.
template <class T>
HSIC_DEVICE void compute_pairs(const Framed& x, const Packed& packed, const Region& region,
                               Index member, TileIndex where, const Product<T>& how,
                               SharedTiles<T>& space, Tile<T>& tile) {
  // Outside these norms, squares may have vanished, or numbers have been cut off.
  constexpr T kLeast = T(kSingle<T> ? 0x1p-80 : 0x1p-900), kMost = kFar<T> * kFar<T>;
  const Norms<T> found = inner_products(x, packed, region, member, where, how, space, tile);
  if (!x.input.radial()) return;

  const T to_s = T(how.unit.to_s);
  const Vec<T> col_norms = reinterpret_cast<const Vec<T>*>(found.cols)[thread() % kChunks];
  unsigned near = 0;
  each_vector<T>([&](int i, int chunk) {
    Vec<T> v = tile.vector(i, chunk);
    const T own = found.rows[i];
    const int itself = where.diagonal() ? i - chunk * kLanes<T> : -1;
    const T on_diagonal = how.keeps_norms ? (own >= kMost ? T(INFINITY) : own) * to_s
                                          : at_most(own, kMost) * 0 * to_s;
    HSIC_UNROLL
    for (int lane = 0; lane < kLanes<T>; ++lane) {
      const T norms = own + col_norms[lane], distance = norms - 2 * v[lane];
      const bool lost = (distance < T(kNearShare) * norms) | (norms < kLeast) | (norms >= kMost);
      if (lost & (norms * to_s > how.harmless_norms) & (lane != itself))
        near |= OwnEntry<T>::bit(i, lane);
      v[lane] = at_least(distance, T(0)) * to_s;
      if (!kSingle<T>) v[lane] = at_most(v[lane], kFarthest<T>);
      if (lane == itself) v[lane] = on_diagonal;
    }
    tile.vector(i, chunk) = v;
  });
  Differences<T>{x.input, member, where, how.columns, how.unit.scale}.measure(near, space, tile);
  each_of<T>(near, [&](int i, int j) {
    tile.entry(i, j) = -at_most(tile.entry(i, j) * to_s, kFarthest<T>);
  });
}

}  // namespace hsic::gpu
