// Kernel functions of s = |a - b|² / sigma², which is finite and not negative, or NaN.
//
// Each gives its value, less 1 if `less_one`, to full relative accuracy, and its slope, -2 df/ds.
#pragma once

#include <array>

#include "simd.h"

namespace hsic {

template <class T>
struct Sample {
  Vec<T> value, slope;
};

// exp(-s/2) = 2^k (1 + p), with k whole and p = 2^r - 1 for |r| <= 1/2. Near s = 0, k is 0 and p
// is expm1 itself, so one polynomial serves exp and expm1.
struct Gaussian {
  template <class T>
  static constexpr auto taylor() {
    std::array<T, kSingle<T> ? 7 : 13> terms{};
    long double term = 1;
    for (std::size_t i = 0; i < terms.size(); ++i)
      terms[i] = T(term *= 0.693147180559945309417232121458L / (i + 1));
    return terms;
  }

  template <class T>
  static HSIC_INLINE Sample<T> at(Vec<T> s, bool less_one) {
    constexpr int kMantissa = std::numeric_limits<T>::digits - 1;
    constexpr int kBias = std::numeric_limits<T>::max_exponent - 1;
    constexpr T kToLog2 = T(-0.721347520444481703679962340501L);
    // Adding this rounds to a whole number and leaves the exponent field of 2^k in the low bits.
    constexpr T kRounder = T(3 * (Index(1) << (kMantissa - 1)) + kBias);
    constexpr auto kTerms = taylor<T>();

    s = at_most(s, splat<T>(-kBias / kToLog2));  // There the field is 0, and so is the result.
    const Vec<T> rounded = s * kToLog2 + kRounder;
    const Vec<T> r = s * kToLog2 - (rounded - kRounder);
    const Vec<T> power = Vec<T>(Bits<T>(rounded) << kMantissa);
    Vec<T> p = splat(kTerms.back());
    HSIC_UNROLL
    for (int i = kTerms.size() - 2; i >= 0; --i) p = p * r + kTerms[i];
    p *= r;
    return {power * p + (power - T(less_one)), power * p + power};
  }
};

// With r = sqrt(1 + s): 1/r = (1 + r) q and 1/r - 1 = -s q, where q = 1 / (r (1 + r)).
struct Imq {
  template <class T>
  static HSIC_INLINE Sample<T> at(Vec<T> s, bool less_one) {
    const Vec<T> r = root<T>(1 + s), q = 1 / (r * r + r), value = r * q + q;
    return {less_one ? -s * q : value, value * value * value};
  }
};

// The linear kernel is no function of distance, and never gets here.
template <class F>
void with_kernel_function(Kernel kernel, F body) {
  if (kernel == Kernel::gaussian) body(Gaussian{});
  if (kernel == Kernel::imq) body(Imq{});
}

}  // namespace hsic
