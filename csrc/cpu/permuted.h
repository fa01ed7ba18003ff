// For each permutation p, the sum over j <= i of K[i][j] L[p[i]][p[j]], within two strips of rows.
//
// Reading L at p[j] jumps about, so one row of L stays in the first-level cache while a group of
// permutations use it. Each finds the row of K that it pairs with it, and reads that in order.
#pragma once

#include "buffer.h"
#include "simd.h"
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

// Calls add(sums, i, row of K, row of L, p) wherever row i of K meets a row of L under a
// permutation p, with that permutation's own Sums. Then calls finish(number of the permutation,
// sums).
template <class Sums, class T, class Add, class Finish>
void for_each_meeting(Strip k, Strip l, Index n, const std::int32_t* permutations, Index count,
                      int threads, Add add, Finish finish) {
  constexpr Index kGroup = 16;
  const T *const first_rows = static_cast<const T*>(k.rows), *const second_rows =
                                                                 static_cast<const T*>(l.rows);
  ThreadPool::for_job(threads, count, n, 0).for_each(divide_up(count, kGroup), [&](Index group) {
    const Index first = group * kGroup, size = std::min(kGroup, count - first);
    // For each row of L and each permutation, the row of K that meets it, or -1.
    std::vector<std::int32_t> partners(l.height * kGroup, -1);
    for (Index g = 0; g < size; ++g)
      for (Index i = k.top; i < k.top + k.height; ++i) {
        const Index row = permutations[(first + g) * n + i] - l.top;
        if (0 <= row && row < l.height) partners[row * kGroup + g] = i;
      }
    Sums sums[kGroup] = {};
    for (Index row = 0; row < l.height; ++row)
      for (Index g = 0; g < size; ++g) {
        const Index i = partners[row * kGroup + g];
        if (i < 0) continue;
        // Each asks for its share of the next row of L, since jumps would wait for every line.
        const T* const next = second_rows + std::min(row + 1, l.height - 1) * n;
        for (Index j = g * n / kGroup; j < (g + 1) * n / kGroup; j += 64 / sizeof(T))
          __builtin_prefetch(next + j, 0, 2);
        add(sums[g], i, first_rows + (i - k.top) * n, second_rows + row * n,
            permutations + (first + g) * n);
      }
    for (Index g = 0; g < size; ++g) finish(first + g, sums[g]);
  });
}

inline void add_permuted_products(Strip k, Strip l, Index n, const std::int32_t* permutations,
                                  Index count, int threads, double* totals) {
  for_each_meeting<double, double>(
      k, l, n, permutations, count, threads,
      [](double& sum, Index i, const double* first, const double* second, const std::int32_t* p) {
        sum += gathered_dot(first, second, p, i + 1);
      },
      [&](Index permutation, double sum) { totals[permutation] += sum; });
}

// The same over j < i, for every pair of kGrid bandwidths. The strips hold Gaussian kernels in
// float32, whose fourth powers are the kernels of half the bandwidth. So one jump serves all pairs.
constexpr int kGrid = 5;           // GRID in backends/base.py
constexpr Index kGridChunk = 512;  // Pairs whose kernels stay in the first-level cache.
// So many of K's kernels at a time keep their sums with all of L's in registers.
constexpr int kGridRows = kVectorBytes == 64 ? kGrid : 2;

struct GridSums {
  Wide of[kGrid][kGrid];
};

struct Ladder {
  Vec<float> kernels[kGrid];
};

HSIC_INLINE Vec<float> halve_bandwidth(Vec<float> v) { return (v * v) * (v * v); }

// Writes the kernels, less their means, of `size` entries of a row of L. The last lanes are 0.
HSIC_INLINE void gather_ladders(const float* l, const std::int32_t* p, Index size,
                                const float* means, const float* wanted_next, Ladder* out) {
  constexpr Index kWidth = kLanes<float>;
  const auto write = [&](Vec<float> v, Vec<float> inside) __attribute__((always_inline)) {
    HSIC_UNROLL
    for (int b = 0; b < kGrid; ++b)
      out->kernels[b] = v * inside - means[b] * inside, v = halve_bandwidth(v);
    ++out;
  };
  Index j = 0;
  for (; j + kWidth <= size; j += kWidth) {
    __builtin_prefetch(wanted_next + j);
    Vec<float> v;
    HSIC_UNROLL
    for (int lane = 0; lane < kWidth; ++lane) v[lane] = l[p[j + lane]];
    write(v, splat(1.0f));
  }
  if (j == size) return;
  float met[kWidth] = {}, inside[kWidth] = {};
  for (Index lane = 0; j + lane < size; ++lane) met[lane] = l[p[j + lane]], inside[lane] = 1;
  write(load(met), load(inside));
}

// Adds the products of L's ladders with K's kernels from number Top on.
template <int Top>
HSIC_ONE_COPY void add_ladders(const float* k, const Ladder* ladders, Index size,
                               const float* means, Ladder* out) {
  constexpr int kRows = std::min(kGridRows, kGrid - Top);
  Vec<float> sums[kRows][kGrid];
  const auto each_sum = [&](auto body) __attribute__((always_inline)) {
    HSIC_UNROLL
    for (int a = 0; a < kRows; ++a) {
      HSIC_UNROLL
      for (int b = 0; b < kGrid; ++b) body(sums[a][b], out[Top + a].kernels[b]);
    }
  };
  each_sum([](Vec<float>& sum, const Vec<float>&) { sum = Vec<float>{}; });
  const Ladder* ladder = ladders;
  for (Index j = 0; j < size; j += kLanes<float>, ++ladder) {
    Vec<float> v = load_some(k + j, size - j);
    for (int a = 0; a < Top; ++a) v = halve_bandwidth(v);
    asm volatile("" ::: "memory");  // Reading the means again leaves the registers to the sums.
    HSIC_UNROLL
    for (int a = 0; a < kRows; ++a) {
      const Vec<float> centred = v - means[Top + a];
      v = halve_bandwidth(v);
      HSIC_UNROLL
      for (int b = 0; b < kGrid; ++b) sums[a][b] += centred * ladder->kernels[b];
    }
  }
  each_sum([](const Vec<float>& sum, Vec<float>& total) { total += sum; });
  if constexpr (Top + kRows < kGrid) add_ladders<Top + kRows>(k, ladders, size, means, out);
}

// `means` has kGrid numbers to take off K's kernels, and then as many for L's.
inline void add_grid_row(GridSums& totals, const float* k, const float* l, const std::int32_t* p,
                         Index size, const float* means) {
  Ladder ladders[kGridChunk / kLanes<float>], sums[kGrid] = {};
  for (Index j = 0; j < size; j += kGridChunk) {
    const Index some = std::min(kGridChunk, size - j);
    gather_ladders(l, p + j, some, means + kGrid, k + j, ladders);
    add_ladders<0>(k + j, ladders, some, means, sums);
  }
  for (int a = 0; a < kGrid; ++a)
    for (int b = 0; b < kGrid; ++b) {
      const float* const lanes = reinterpret_cast<const float*>(&sums[a].kernels[b]);
      totals.of[a][b] += load_wide(lanes) + load_wide(lanes + kWideLanes);
    }
}

inline void add_permuted_grid(Strip k, Strip l, Index n, const std::int32_t* permutations,
                              Index count, int threads, double* totals, const float* means) {
  for_each_meeting<GridSums, float>(
      k, l, n, permutations, count, threads,
      [&](GridSums& sums, Index i, const float* first, const float* second, const std::int32_t* p) {
        add_grid_row(sums, first, second, p, i, means);
      },
      [&](Index permutation, const GridSums& sums) {
        for (int a = 0; a < kGrid; ++a)
          for (int b = 0; b < kGrid; ++b)
            totals[(permutation * kGrid + a) * kGrid + b] += sum_lanes<double>(sums.of[a][b]);
      });
}

}  // namespace hsic
