// For each permutation p, the sum over j <= i of K[i][j] L[p[i]][p[j]], within two strips of rows.
//
// Reading L at p[j] jumps about, so one row of L stays in the first-level cache while a group of
// permutations use it. Each finds the row of K that it pairs with it, and reads that in order.
#pragma once

#include "buffer.h"
#include "threads.h"

namespace hsic {

inline double gathered_dot(const double* k, const double* l, const std::int32_t* p, Index size) {
  constexpr int kSums = 4;
  using Pair = double __attribute__((vector_size(16)));
  Pair sums[kSums] = {};
  Index j = 0;
  for (; j + 2 * kSums <= size; j += 2 * kSums) {
    HSIC_UNROLL
    for (int s = 0; s < kSums; ++s) {
      // Loads are what bounds this loop, so each fetches two numbers where it can.
      std::uint32_t places[2];
      Pair weights;
      std::memcpy(places, p + j + 2 * s, sizeof places);
      std::memcpy(&weights, k + j + 2 * s, sizeof weights);
      sums[s] += weights * Pair{l[places[0]], l[places[1]]};
    }
  }
  const Pair pair = (sums[0] + sums[1]) + (sums[2] + sums[3]);
  double sum = pair[0] + pair[1];
  for (; j < size; ++j) sum += k[j] * l[p[j]];
  return sum;
}

inline void add_permuted_products(Strip k, Strip l, Index n, const std::int32_t* permutations,
                                  Index count, int threads, double* totals) {
  constexpr Index kGroup = 16;
  ThreadPool::for_job(threads, count, n, 0).for_each(divide_up(count, kGroup), [&](Index group) {
    const Index first = group * kGroup, size = std::min(kGroup, count - first);
    // For each row of L and each permutation, the row of K that meets it, or -1.
    std::vector<std::int32_t> partners(l.height * kGroup, -1);
    for (Index g = 0; g < size; ++g)
      for (Index i = k.top; i < k.top + k.height; ++i) {
        const Index row = permutations[(first + g) * n + i] - l.top;
        if (0 <= row && row < l.height) partners[row * kGroup + g] = i;
      }
    double sums[kGroup] = {};
    for (Index row = 0; row < l.height; ++row)
      for (Index g = 0; g < size; ++g)
        if (const Index i = partners[row * kGroup + g]; i >= 0)
          sums[g] += gathered_dot(k.rows + (i - k.top) * n, l.rows + row * n,
                                  permutations + (first + g) * n, i + 1);
    for (Index g = 0; g < size; ++g) totals[first + g] += sums[g];
  });
}

}  // namespace hsic
