// The rule for when float32 entries meet the contract. Where they may not, float64 takes over.
// hsic_kernels/core/accuracy.py spells the same rule in Python, and explains each limit.
#pragma once

#include "types.h"

namespace hsic::accuracy {

constexpr double kValue = 6;
constexpr double kGradient = 1000;
constexpr double kCentring = 40000;
constexpr double kSquarePerRow = 32;
constexpr double kRange = 0x1p160;
constexpr double kCkaRange = 0x1p80;
constexpr int kRowsPerTie = 4;

// What the rule looks at, scaled as the estimator scales HSIC. The pairs are for x and for y.
struct Moments {
  double n, size, cross, centred[2], whole[2], squared_terms, roughness[2];
};

// Whether the value and whether the gradients meet the contract.
struct Verdict {
  bool value, gradients;
};

// A NaN passes no limit.
HSIC_INLINE Verdict judge(const Moments& m, bool cka) {
  const double spread = m.whole[0] / m.n * m.whole[1] / m.n;
  const auto terms_within = [&](double limit) {
    const double most = m.size * m.size * limit * limit;
    return m.squared_terms <= most && spread <= most;
  };
  const double apart = cka ? (1 - m.cross / m.centred[0] * m.cross / m.centred[1]) / 4 : 1;
  const double range = cka ? kCkaRange : kRange;
  Verdict holds{terms_within(kValue), terms_within(kGradient)};
  HSIC_UNROLL
  for (int side = 0; side < 2; ++side) {
    const double whole = m.whole[side] * (cka ? m.roughness[side] : 1), left = m.centred[side];
    const bool in_range = m.whole[side] < range && m.whole[side] * range > 1;
    holds.value &= in_range;
    if (cka) holds.value &= whole <= left * m.n * kSquarePerRow && whole <= left * kCentring;
    holds.gradients &= in_range && whole <= left * (apart * kCentring);
  }
  if (cka) holds.gradients &= holds.value;
  return holds;
}

inline double roughness(Kernel kernel, Index d) { return kernel.radial() && d > 32 ? d / 32.0 : 1; }

// Whether the part of a gradient that flows through the median rule may cancel the rest.
HSIC_INLINE bool ties_need_float64(Index ties, Index rows) { return ties * kRowsPerTie >= rows; }

}  // namespace hsic::accuracy
