// Kernel functions of s = |a - b|² / sigma², which is finite and not negative, or NaN.
//
// Each gives its value, less 1 if `less_one`, to full relative accuracy, and its slope, -2 df/ds.
// They work on Lanes::Of<T>, which is a vector on the CPU and one number on the GPU. Lanes also has
// `root`; `shift`, which moves the bits of each number to the left; and `below(v, limit, a, b)`,
// which is a where v < limit and b elsewhere.
#pragma once

#include <cmath>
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

// p(t) exp(-t) with t = sqrt(2 nu s), where p is 1 + t, or 1 + t + t²/3 for the smoother one.
template <class Lanes>
struct Matern {
  bool smoother;

  // The terms of exp(t) from this power on, times Power! / t^Power.
  template <class T, int Power, class V>
  static HSIC_INLINE V series(V t) {
    if constexpr (Power == (sizeof(T) == 4 ? 10 : 18)) {
      return V{} + 1;
    } else {
      return series<T, Power + 1>(t) * (t * (T(1) / (Power + 1))) + 1;
    }
  }

  template <class T, class V>
  HSIC_INLINE ValueAndSlope<V> at(V s, bool less_one) const {
    const T third = smoother ? T(1) / 3 : 0;
    const V t = at_most(Lanes::template root<T>(s * T(smoother ? 5 : 3)), V{} + T(1e4));
    const V e = Gaussian<Lanes>::template at<T>(t + t, false).value;
    V value = ((t * third + 1) * t + 1) * e;
    if (less_one) {
      // Near 0 it is exp(-t) (p - exp(t)), and the first terms of that series cancel exactly.
      const V rest = series<T, 3>(t) * (t * (T(1) / 6)) + (smoother ? T(1) / 6 : T(0.5));
      value = Lanes::below(t, T(1), -rest * (t * t) * e, value - 1);
    }
    return {value, (t * (5 * third) + (smoother ? T(5) / 3 : 3)) * e};
  }
};

// Any function, as the mean over its scales. The widest `ones` of them are taken less 1.
template <class Lanes>
struct Mixture {
  const Kernel& kernel;

  template <class T, class V = typename Lanes::template Of<T>>
  HSIC_INLINE ValueAndSlope<V> at(V s, int ones) const {
    constexpr T kFarthest = T(sizeof(T) == 4 ? 0x1p120 : 0x1p1000);
    V value{}, slope{};
    HSIC_NO_UNROLL
    for (int k = 0; k < kernel.scales; ++k) {
      const T factor = T(kernel.factors[k]);
      const auto one = at_one_scale<T>(at_most(s * factor, V{} + kFarthest), k < ones);
      value = value + one.value, slope = slope + one.slope * factor;
    }
    const T share = T(1) / T(kernel.scales);
    return {value * share, slope * share};
  }

 private:
  template <class T, class V>
  HSIC_INLINE ValueAndSlope<V> at_one_scale(V s, bool less_one) const {
    const Function function = kernel.function;
    if (function == Function::gaussian) return Gaussian<Lanes>::template at<T>(s, less_one);
    if (function == Function::imq) return Imq<Lanes>::template at<T>(s, less_one);
    if (function == Function::matern3 || function == Function::matern5)
      return Matern<Lanes>{function == Function::matern5}.template at<T>(s, less_one);
    const V zero = s * T(0);  // It hands on a NaN.
    if (function == Function::step)
      return {Lanes::below(s, T(0.5), zero + 1, zero) - T(less_one), zero};
    // The other two are steep at 0. Equal rows do not pull on each other.
    constexpr T kLeast = T(sizeof(T) == 4 ? 0x1p-126 : 0x1p-1022);
    const V r = Lanes::template root<T>(s), inverse = Lanes::below(s, kLeast, zero, 1 / r);
    if (function == Function::matern1) {
      const auto e = Gaussian<Lanes>::template at<T>(r + r, less_one);
      return {e.value, e.slope * inverse};
    }
    // -r has no bandwidth to bring it into range. Where s may have been cut off it is NaN, which
    // sends a call in float32 to float64.
    const V invalid = zero + T(NAN);
    V value = Lanes::below(s, T(sizeof(T) == 4 ? 0x1p78 : 0x1p900), -r, invalid);
    if constexpr (sizeof(T) == 4)
      value = Lanes::below(s, T(0x1p-78), Lanes::below(-s, T(0), invalid, zero), value);
    return {value, inverse};
  }
};

// Calls body with the kernel's function, if it is one of distance. The two commonest are compiled
// by themselves.
template <class Lanes, class F>
HSIC_INLINE void with_function(const Kernel& kernel, F body) {
  const bool plain = kernel.scales == 1 && kernel.factors[0] == 1;
  if (plain && kernel.function == Function::gaussian) {
    body(Gaussian<Lanes>{});
  } else if (plain && kernel.function == Function::imq) {
    body(Imq<Lanes>{});
  } else if (kernel.radial()) {
    body(Mixture<Lanes>{kernel});
  }
}

}  // namespace hsic
