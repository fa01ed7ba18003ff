// What the CPU's kernels and the GPU's both take from Python, and the spelling of code for both.
#pragma once

#include <cstdint>

#if defined(__CUDACC__)
#define HSIC_INLINE __host__ __device__ __forceinline__
#define HSIC_UNROLL _Pragma("unroll")
#define HSIC_NO_UNROLL _Pragma("unroll 1")
#else
#define HSIC_INLINE inline __attribute__((always_inline))
#define HSIC_UNROLL _Pragma("GCC unroll 32")
#define HSIC_NO_UNROLL _Pragma("GCC unroll 1")
#endif

namespace hsic {

using Index = long long;

// With the last two, the data is the Gram matrix itself. A `given` one is symmetric and float64.
enum class Metric : int { inner_product, distance, given, precomputed };
enum class Function : int { identity, gaussian, imq, matern1, matern3, matern5, root, step };

constexpr int kMostScales = 16;

// Polynomials in place of a function, on the CPU alone. csrc/cpu/table.h explains them.
struct Table {
  struct Octave {
    std::int32_t shift, offset;
  };

  const Octave* octaves = nullptr;
  const void *singles = nullptr, *doubles = nullptr;
};

// A kernel is a metric on pairs of rows, and a function of that metric. BuiltIn in
// hsic_kernels/core/functions.py explains the other fields.
struct Kernel {
  Metric metric;
  Function function;
  double halfway = 0, harmless = 0;
  int scales = 0;
  double factors[kMostScales] = {};
  Table table = {};

  HSIC_INLINE bool linear() const { return metric == Metric::inner_product; }
  HSIC_INLINE bool radial() const { return metric == Metric::distance; }
  HSIC_INLINE bool given() const { return metric >= Metric::given; }
  HSIC_INLINE bool precomputed() const { return metric == Metric::precomputed; }

  // How many of the scales, from the widest on, are above one half at this s.
  HSIC_INLINE int scales_near_one(double s) const {
    int count = 0;
    while (count < scales && s * factors[count] < halfway) ++count;
    return count;
  }
};

// Where an input's gradients go: contiguous (count, n, d), and (count) for its bandwidth. A null
// pointer means that this one is not asked for.
struct Gradient {
  void* data;
  double* sigma;

  bool wanted() const { return data || sigma; }
};

// The coefficients of hsic_kernels/core/estimators.py, which explains them.
struct Estimator {
  int diagonal;
  double row, total, scale;

  static Estimator of(Index rows, bool unbiased = false) {
    const double n = double(rows), less_one = n > 1 ? n - 1 : 1;
    if (unbiased) return {false, 1 / (n - 2), 1 / (n - 1) / (n - 2), 1 / n / (n - 3)};
    return {true, 1 / n, 1 / n / n, 1 / (less_one * less_one)};
  }

  // From the sum of K∘L, the product k·l of the row sums, and the product of the totals.
  HSIC_INLINE double hsic(double products, double rows, double totals) const {
    return scale * (products - 2 * row * rows + total * totals);
  }
};

enum class Storage : int { float16, bfloat16, float32, float64 };

// hsic_kernels/core/fixed_point.py explains these. The fixed-point sum may be null.
struct Bank {
  void* queue;
  Storage type;
  Index classes, n, d;
  std::uint64_t* gram_sum;
  int digits, lowest;
  Kernel kernel;
  double inverse;
};

}  // namespace hsic
