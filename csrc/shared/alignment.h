// CKA from its three terms: HSIC of x with y, of x with itself and of y with itself.
// hsic_kernels/core/estimators.py has the same.
#pragma once

#include <cmath>

#include "numerics.h"

namespace hsic {

// The derivative of CKA by one of its terms. Where a square is 0, so are CKA and its derivatives.
HSIC_INLINE double alignment_slope(const double* terms, int which) {
  if (terms[1] == 0 || terms[2] == 0) return 0;
  const double slope = 1 / (sqrt(terms[1]) * sqrt(terms[2]));
  return which == 0 ? slope : terms[0] * slope / terms[which] / -2;
}

// Rounding must not take it past 1, where an arc cosine would be NaN.
HSIC_INLINE double alignment(const double* terms) {
  return at_least(at_most(terms[0] * alignment_slope(terms, 0), 1.0), -1.0);
}

}  // namespace hsic
