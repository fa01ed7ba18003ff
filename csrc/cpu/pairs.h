// Tiles of what a kernel needs to know of each pair of rows: a·b for the linear kernel, and
// s = |a - b|² / sigma² for the others.
//
// s comes from |a|² + |b|² - 2 a·b. Where that has lost its digits the pair is "near": it is
// measured again by direct differences, and stored with its sign bit set, so that the backward pass
// takes direct differences too. Direct rows have near pairs only at the ends of the type's range.
#pragma once

#include "inner.h"

namespace hsic {

template <class T>
class Pairs : public InnerProducts<T> {
 public:
  using InnerProducts<T>::frame;
  using InnerProducts<T>::kTiny;

  static constexpr T kNear = T(kNearShare);

  Pairs(const Input& input, Grid grid, bool centred)
      : InnerProducts<T>(input, grid, centred),
        harmless_(input.sigma ? input.kernel.harmless : -1) {}

  // Writes one tile of the block that was last packed.
  void compute(const Tile& tile, T* out) const {
    const auto [rows, cols] = this->multiply_rows(tile, out);
    if (frame.linear()) return;
    const bool has_near = frame.direct() ? from_differences(tile, *rows, *cols, out)
                                         : from_products(tile, *rows, *cols, out);
    if (has_near) measure_near_pairs(tile, out);
  }

 private:
  // Both turn what `out` holds into s, and return whether any pair is near.
  bool from_differences(Tile tile, const Norms<T>& rows, const Norms<T>& cols, T* out) const {
    const T to_s = T(frame.to_s()), unreliable = std::max(rows.largest, cols.largest);
    const T below = unreliable <= harmless_ ? 0 : unreliable;
    each_vector<T>(tile, [=](Index, Index, Index at) {
      const Vec<T> distance = load(out + at);
      store(out + at, distance < below ? -distance : distance * to_s);
    });
    return below > 0;
  }

  bool from_products(Tile tile, const Norms<T>& rows, const Norms<T>& cols, T* out) const {
    const T to_s = T(frame.to_s());
    // Close to the centre on the scale of sigma, the lost digits are below a kernel's own rounding.
    // Plain distances have no such scale.
    const T harmless = T(std::min(harmless_ / frame.to_s(), 1e30));
    Bits<T> any{};
    const auto convert = [&](auto may_be_near) __attribute__((always_inline)) {
      each_vector<T>(tile, [&, out, to_s](Index i, Index j, Index at) {
        const Vec<T> distance = rows.own[i] + load(cols.own + j) - 2 * load(out + at);
        Bits<T> near{};
        if (may_be_near) {
          const Vec<T> reach = rows.reach[i] + load(cols.reach + j);
          near =
              Bits<T>(distance - (kNear * reach + kTiny)) & Bits<T>(harmless - reach) & kSignBit<T>;
          any |= tile.diagonal() ? near & Bits<T>(lane_numbers<T>() != Int<T>(i - j)) : near;
        }
        store(out + at, Vec<T>(Bits<T>(at_least(distance, Vec<T>{}) * to_s) | near));
      });
    };
    rows.largest + cols.largest <= harmless ? convert(std::false_type{})
                                            : convert(std::true_type{});
    if (tile.diagonal())
      for (Index i = 0; i < tile.rows.size; ++i) out[i * kTile + i] = rows.own[i] * to_s * 0;
    return sign_bits<T>(any);
  }

  void measure_near_pairs(const Tile& tile, T* out) const {
    const T to_s = T(frame.to_s());
    each_entry_where(
        tile, out, [](Vec<T> s) { return s; },
        [&](Index i, Index j) {
          T& s = out[i * kTile + j];
          if (std::isnan(s)) return;
          s = tile.diagonal() && j < i ? out[j * kTile + i]
                                       : -to_s * frame.distance(frame.row(tile.rows.begin + i),
                                                                frame.row(tile.cols.begin + j));
        });
  }

  double harmless_;
};

}  // namespace hsic
