// Kernel functions of s = |a - b|² / sigma², which is finite and not negative, or NaN.
//
// Each gives its value, less 1 if `less_one`, to full relative accuracy, and its slope, -2 df/ds.
// They work on Lanes::Of<T>, which is a vector on the CPU and one number on the GPU. Lanes also has
// `root`, and `shift`, which moves the bits of each number to the left.
#pragma once

#include <limits>

#include "numerics.h"

namespace hsic {

template <class V>
struct ValueAndSlope {
  V value, slope;
};

// (ln 2)^power / power!
template <int Power>
constexpr long double kTaylorOfTwo =
    kTaylorOfTwo<Power - 1> * (0.693147180559945309417232121458L / Power);
template <>
constexpr long double kTaylorOfTwo<0> = 1;

// exp(-s/2) = 2^k (1 + p), with k whole and p = 2^r - 1 for |r| <= 1/2. Near s = 0, k is 0 and p
// is expm1 itself, so one polynomial serves exp and expm1.
template <class Lanes>
struct Gaussian {
  template <class T, int Power>
  static constexpr T kTerm = T(kTaylorOfTwo<Power>);

  // The terms of 2^r from this power on, divided by r to that power.
  template <class T, int Power, class V>
  static HSIC_INLINE V horner(V r) {
    if constexpr (Power == (sizeof(T) == 4 ? 7 : 13)) {
      return V{} + kTerm<T, Power>;
    } else {
      return horner<T, Power + 1>(r) * r + kTerm<T, Power>;
    }
  }

  template <class T, class V = typename Lanes::template Of<T>>
  static HSIC_INLINE ValueAndSlope<V> at(V s, bool less_one) {
    constexpr int kMantissa = std::numeric_limits<T>::digits - 1;
    constexpr int kBias = std::numeric_limits<T>::max_exponent - 1;
    constexpr T kToLog2 = T(-0.721347520444481703679962340501);
    // Adding this rounds to a whole number and leaves the exponent field of 2^k in the low bits.
    constexpr T kRounder = T(3 * (Index(1) << (kMantissa - 1)) + kBias);

    s = at_most(s, V{} - kBias / kToLog2);  // There the field is 0, and so is the result.
    const V rounded = s * kToLog2 + kRounder;
    const V r = s * kToLog2 - (rounded - kRounder);
    const V power = Lanes::template shift<T>(rounded, kMantissa);
    const V p = horner<T, 1>(r) * r;
    return {power * p + (power - T(less_one)), power * p + power};
  }
};

// With r = sqrt(1 + s): 1/r = (1 + r) q and 1/r - 1 = -s q, where q = 1 / (r (1 + r)).
template <class Lanes>
struct Imq {
  template <class T, class V = typename Lanes::template Of<T>>
  static HSIC_INLINE ValueAndSlope<V> at(V s, bool less_one) {
    const V r = Lanes::template root<T>(1 + s), q = 1 / (r * r + r), value = r * q + q;
    return {less_one ? -s * q : value, value * value * value};
  }
};

// The linear kernel is no function of distance, so `body` is not called for it. Python refuses a
// function that is not listed here before it gets this far.
template <class Lanes, class F>
HSIC_INLINE void with_function(Kernel kernel, F body) {
  if (kernel.function == Function::gaussian) body(Gaussian<Lanes>{});
  if (kernel.function == Function::imq) body(Imq<Lanes>{});
}

}  // namespace hsic
