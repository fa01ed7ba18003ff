// What keeps the digits of a distance, on numbers or on vectors of them.
#pragma once

#include <cstring>

#include "types.h"

namespace hsic {

// A pair is near if |a - b|² < kNearShare (|a|² + |b|²), which is where three bits are lost.
constexpr double kNearShare = 0.125;

// hsic_kernels/core/estimators.py explains these.
constexpr double kLittleLeft = 1e-5, kNothingLeft = 1e-24;

// std::ldexp(1, exponent) and std::ilogb, for normal numbers.
HSIC_INLINE double power_of_two(int exponent) {
  const std::uint64_t bits = std::uint64_t(exponent + 1023) << 52;
  double power;
  memcpy(&power, &bits, sizeof power);
  return power;
}

HSIC_INLINE int exponent_of(double number) {
  std::uint64_t bits;
  memcpy(&bits, &number, sizeof bits);
  return int(bits >> 52 & 0x7ff) - 1023;
}

// Both hand on a NaN in their first argument.
template <class V>
HSIC_INLINE V at_most(V v, V limit) {
  return limit < v ? limit : v;
}
template <class V>
HSIC_INLINE V at_least(V v, V limit) {
  return limit > v ? limit : v;
}

template <class V>
HSIC_INLINE V median_of_three(V a, V b, V c) {
  return at_least(at_most(a, b), at_most(at_least(a, b), c));
}

// The median of three medians of three, of get(0) to get(8).
template <class F>
HSIC_INLINE auto ninther(F get) {
  return median_of_three(median_of_three(get(0), get(3), get(6)),
                         median_of_three(get(1), get(4), get(7)),
                         median_of_three(get(2), get(5), get(8)));
}

// One row from each ninth, at uneven places so that periodic data does not fool the sample.
HSIC_INLINE Index sample_row(int i, Index n) {
  return (16 * i + (7 * i * i + 5 * i + 3) % 16) * n / 144;
}

// A typical entry of an n x n matrix, off its diagonal, from entry(row, column).
template <class F>
HSIC_INLINE auto typical_entry(Index n, F entry) {
  return ninther([&](int i) { return entry(sample_row(i, n), sample_row((i + 4) % 9, n)); });
}

}  // namespace hsic
