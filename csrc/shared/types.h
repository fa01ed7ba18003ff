// What the CPU's kernels and the GPU's both take from Python, and the spelling of code for both.
#pragma once

#include <cstdint>

#if defined(__CUDACC__)
#define HSIC_INLINE __host__ __device__ __forceinline__
#define HSIC_UNROLL _Pragma("unroll")
#else
#define HSIC_INLINE inline __attribute__((always_inline))
#define HSIC_UNROLL _Pragma("GCC unroll 32")
#endif

namespace hsic {

using Index = long long;

// With `given`, the data is the Gram matrix itself.
enum class Metric : int { inner_product, distance, given };
enum class Function : int { identity, gaussian, imq };

// A kernel is a metric on pairs of rows, and a function of that metric.
struct Kernel {
  Metric metric;
  Function function;

  HSIC_INLINE bool linear() const { return metric == Metric::inner_product; }
  HSIC_INLINE bool radial() const { return metric == Metric::distance; }
  HSIC_INLINE bool given() const { return metric == Metric::given; }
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
