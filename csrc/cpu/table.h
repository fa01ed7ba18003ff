// A user's kernel function, from the polynomials of hsic_kernels/backends/native/table.py.
//
// A segment of s has a row: its centre, the inverse of its radius, the value at its centre in two
// parts, and then the coefficients of the value and of the slope, in t = (s - centre) / radius.
#pragma once

#include "../shared/functions.h"
#include "simd.h"

namespace hsic {

// The value less `origin`, and the slope. Each lane loads its row, and those are transposed.
template <class T>
HSIC_ONE_COPY ValueAndSlope<Vec<T>> look_up(const Table& table, Vec<T> s, T origin) {
  constexpr int kTerms = kSingle<T> ? 6 : 14, kValue = 4, kSlope = kValue + kTerms;
  constexpr int kWidth = kSlope + kTerms;
  const T* const all = static_cast<const T*>(kSingle<T> ? table.singles : table.doubles);
  s = at_most(s, splat(T(0x1.fffffep126)));
  const T* rows[kLanes<T>];
  HSIC_UNROLL
  for (int lane = 0; lane < kLanes<T>; ++lane) {
    // A NaN finds the first row, and t hands it on.
    const std::int32_t bits = same_bits<std::int32_t>(float(s[lane])) & 0x7fffffff;
    const Table::Octave octave = table.octaves[bits >> 23];
    rows[lane] = all + ((bits >> octave.shift) + octave.offset) * kWidth;
  }
  Vec<T> v[kWidth];
  HSIC_UNROLL
  for (int k = 0; k < kWidth; k += kLanes<T>) {
    HSIC_UNROLL
    for (int lane = 0; lane < kLanes<T>; ++lane) v[k + lane] = load(rows[lane] + k);
    transpose<T>(v + k);
  }
  const Vec<T> t = (s - v[0]) * v[1];
  Vec<T> change = v[kValue + kTerms - 1], slope = v[kSlope + kTerms - 1];
  HSIC_UNROLL
  for (int k = kTerms - 2; k >= 0; --k)
    change = change * t + v[kValue + k], slope = slope * t + v[kSlope + k];
  return {(v[2] - origin) + (change * t + v[3]), slope};
}

}  // namespace hsic
