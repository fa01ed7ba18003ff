// The layout of a member's stored pairs, and how a pass reads them.
//
// They are float64 tiles of 32 x 32, on and above the diagonal, whichever type measured them. A
// distance is stored as s, or as |a - b|² under the median rule, where sigma is not yet known. In
// place of its zero, the diagonal has the centred row's squared norm, which tells the backward
// pass which pairs are near.
#pragma once

#include "near.h"

namespace hsic::gpu {

template <class Number>
struct StoredPairs {
  static constexpr int kRows = kSide<double>, kEntries = kRows * kRows;

  Number* pairs;

  static HSIC_INLINE Index size(Index n) { return triangle(divide_up(n, kRows)) * kEntries; }
  static HSIC_DEVICE StoredPairs of(Number* all, Index member, Index n) {
    return {all + member * size(n)};
  }
  // Whether (i, j) is in a stored tile, if j is.
  static HSIC_DEVICE bool holds(unsigned i, unsigned j) { return i / kRows <= j / kRows; }

  HSIC_DEVICE Number& operator()(unsigned i, unsigned j) const {
    return pairs[(triangle(j / kRows) + i / kRows) * kEntries + i % kRows * kRows + j % kRows];
  }
  // For an even j.
  HSIC_DEVICE auto& vector(unsigned i, unsigned j) const {
    using Vector = std::conditional_t<std::is_const_v<Number>, const Vec<double>, Vec<double>>;
    return reinterpret_cast<Vector&>((*this)(i, j));
  }
};

template <bool Marks, class T>
HSIC_DEVICE void read_stored(const Framed& x, Index member, TileIndex where, Tile<T>& tile) {
  const Input& input = x.input;
  const auto stored =
      StoredPairs<const double>::of(input.store.pairs[!kSingle<T>], member, input.n);
  const double inverse = x.frames[member].stored_inverse;
  const int last = int(input.n - 1), left = int(where.left<T>()) + thread() % kChunks * kLanes<T>;
  const auto to_s = [&](double v) {
    return T(at_most<double>(v * inverse * inverse, kFarthest<T>));
  };
  // A norm that is cut off counts as infinite.
  const auto norm = [&](int i) {
    const T found = Marks && i <= last ? to_s(stored(i, i)) : 0;
    return found < kFarthest<T> ? found : T(INFINITY);
  };
  Vec<T> col_norms;
  HSIC_UNROLL
  for (int lane = 0; lane < kLanes<T>; ++lane) col_norms[lane] = norm(left + lane);
  each_vector<T>([&](int in_tile, int chunk) {
    const int i = int(where.top<T>()) + in_tile;
    const T own = norm(i);
    Vec<T> v{};
    HSIC_UNROLL
    for (int piece = 0; piece < kLanes<T>; piece += 2) {
      const int j = left + piece;
      if (i > last || j > last) continue;
      const Vec<double> two =
          stored.holds(i, j) ? stored.vector(i, j) : Vec<double>{{stored(j, i), stored(j + 1, i)}};
      HSIC_UNROLL
      for (int k = 0; k < 2; ++k) {
        const T s = to_s(two[k]), norms = own + col_norms[piece + k];
        const bool near = Marks && (s < T(kNearShare) * norms) & (norms > T(input.kernel.harmless));
        v[piece + k] = !input.radial() ? T(two[k]) : i == j + k ? s * 0 : near ? -s : s;
      }
    }
    tile.vector(in_tile, chunk) = v;
  });
}

}  // namespace hsic::gpu
