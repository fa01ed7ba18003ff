// The digits that terms are cut into for a bank's fixed-point sum.
// hsic_kernels/core/fixed_point.py describes their format.
#pragma once

#include <cmath>

#include "numerics.h"

namespace hsic {

constexpr int kDigitBits = 42;

// All of the following count in units of the least digit.
HSIC_INLINE double ceiling_of(const Bank& bank) { return power_of_two(kDigitBits * bank.digits); }

// A term's two digits. `high` goes to digit number `place`, and `low` to the one before.
struct Digits {
  int place;
  Index high, low;

  // For a term from 0 to the ceiling.
  static HSIC_INLINE Digits of(double term, const Bank& bank) {
    const int place = at_least(at_most(exponent_of(term) / kDigitBits, bank.digits - 1), 1);
    const double scaled = term * power_of_two(-kDigitBits * place);
    const Index high = Index(scaled);
    return {place, high, Index((scaled - high) * power_of_two(kDigitBits))};
  }
};

HSIC_INLINE std::uint64_t* sum_entry(const Bank& bank, Index i, Index j) {
  return bank.gram_sum + (i * bank.n + j) * bank.digits;
}

// The sum for slots i and j, or NaN if it has reached the ceiling.
HSIC_INLINE double read_sum(const Bank& bank, Index i, Index j) {
  const std::uint64_t *one = sum_entry(bank, i, j), *other = sum_entry(bank, j, i);
  double sum = 0;
  for (int k = bank.digits - 1; k >= 0; --k)
    sum = sum * power_of_two(kDigitBits) + double(Index(one[k] + other[k]));
  return sum < ceiling_of(bank) ? sum : NAN;
}

}  // namespace hsic
