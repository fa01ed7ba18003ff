// Squared distances in float64 by direct differences, from two rows to a vector's worth of others.
//
// A pair gives the same bits wherever its rows stand among the arguments, and in either order. The
// fixed-point sum relies on that. Rows are read once, so the time goes to memory, not to float64.
#pragma once

#include <array>
#include <cmath>

#include "storage.h"

namespace hsic {

template <class Stored>
using Widened = decltype(widen(Stored{}));

// Hands out rows as float32 or float64. Those of 16 bits are widened into numbered places.
template <class Stored>
class Widener {
 public:
  Widener(Index places, Index d) : d_(d), scratch_(sizeof(Stored) == 2 ? places * d : 0) {}

  const Widened<Stored>* operator()(const Stored* row, Index place) const {
    if constexpr (sizeof(Stored) == 2) {
      float* const to = &scratch_[place * d_];
      for (Index k = 0, d = d_; k < d; ++k) to[k] = widen(row[k]);
      return to;
    } else {
      return row;
    }
  }

 private:
  Index d_;
  Buffer<float> scratch_;
};

template <class T>
using Others = std::array<const T*, kWideLanes>;

// Meanwhile it asks for the rows at `ahead`, whose numbers have `ahead_bytes` each. Reading down
// columns defeats the hardware's prefetcher.
template <class T>
__attribute__((noinline)) std::array<Wide, 2> differences(const T* first, const T* second,
                                                          const Others<T>& others, Index d,
                                                          const void* ahead, Index ahead_bytes) {
  Wide sums[2][kWideLanes] = {};
  const auto add = [&](auto read) __attribute__((always_inline)) {
    const Wide own[2] = {read(first), read(second)};
    HSIC_UNROLL
    for (int j = 0; j < kWideLanes; ++j) {
      const Wide other = read(others[j]);
      HSIC_UNROLL
      for (int i = 0; i < 2; ++i) sums[i][j] = add_square(sums[i][j], own[i] - other);
    }
  };
  Index k = 0;
  for (; k + kWideLanes <= d; k += kWideLanes) {
    const char* const line = static_cast<const char*>(ahead) + k * kWideLanes * ahead_bytes;
    HSIC_UNROLL
    for (std::size_t at = 0; at < kWideLanes * kWideLanes * sizeof(T); at += 64)
      __builtin_prefetch(line + at);
    add([&](const T* row) { return load_wide(row + k); });
  }
  if (k < d) add([&](const T* row) { return load_some_wide(row + k, d - k); });
  std::array<Wide, 2> totals{};
  HSIC_UNROLL
  for (int i = 0; i < 2; ++i) {
    transpose<double>(sums[i]);
    HSIC_UNROLL
    for (int j = 0; j < kWideLanes; ++j) totals[i] += sums[i][j];
  }
  return totals;
}

}  // namespace hsic
