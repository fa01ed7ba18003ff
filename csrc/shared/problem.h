// A call as Python describes it. hsic_kernels/core/spec.py explains the fields, and
// hsic_kernels/backends/native/pointers.py fills them in. They have all been checked.
#pragma once

#include <algorithm>

#include "ranges.h"
#include "types.h"

namespace hsic {

enum class Mode : int { paired, class_mean, cka, gram, centered_gram, median };
enum class Bandwidth : int { none, number, tensor, per_member, median };

// The median rule's constants, from hsic_kernels/core/bandwidth.py.
constexpr Index kMostRows = 4096;
constexpr double kTie = 1e-12;

// `count` members, each of n rows of d numbers. Strides count elements.
struct Operand {
  Storage type;
  Index count, n, d, batch_stride, row_stride, col_stride;
  Kernel kernel;
  Bandwidth bandwidth;
  int needs_grad, needs_sigma_grad;

  bool by_median() const { return bandwidth == Bandwidth::median; }
  // Whether a part of its gradient flows through the median rule.
  bool has_slopes() const { return by_median() && needs_grad; }

  // The rows that the median rule looks at. If they are not all, they are a contiguous copy.
  Operand sample() const {
    if (n <= kMostRows) return *this;
    return {type, count, kMostRows, d, kMostRows * d, d, 1, kernel, bandwidth, needs_grad, false};
  }
};

// The part of a call that does not depend on the data.
struct Problem {
  Mode mode;
  Operand operands[2];
  int unbiased, is_double;
  TileRange tiles;

  int sides() const { return mode < Mode::gram ? 2 : 1; }
  Index n() const { return operands[0].n; }
  Index outputs() const {
    return std::max(operands[0].count, mode == Mode::class_mean ? 1 : operands[1].count);
  }
  // Whether y stands for the mean of several Gram matrices.
  bool averages() const { return mode == Mode::class_mean && operands[1].count > 1; }
  Estimator estimator() const { return Estimator::of(n(), unbiased); }
  bool is_differentiated() const {
    const auto& [x, y] = operands;
    return x.needs_grad || x.needs_sigma_grad || y.needs_grad || y.needs_sigma_grad;
  }
};

// One input's data for one call.
struct Data {
  const void* rows;
  double sigma;          // The bandwidth, if it is a number.
  const double* sigmas;  // The bandwidths, if they are a tensor.
  const void* sample;    // The rows of Operand::sample.
  const int* slots;      // (count, n): each row's place in the sample, or -1. Null if that is all.
};

// Where things lie in the workspace that a forward pass leaves for the backward pass, in bytes. It
// begins as hsic_kernels/backends/workspace.py says: a float32 flag, the terms and the offsets.
struct WorkspaceLayout {
  static constexpr Index kAlignment = 128;

  Index bytes = kAlignment, terms, offsets;
  Index sigmas[2], slopes[2];  // What the median rule found: (count) and (count, sample, d).

  WorkspaceLayout() = default;
  // The GPU keeps the tied pairs in place of the slopes.
  explicit WorkspaceLayout(const Problem& problem, bool with_slopes = true) {
    const Index outputs = problem.sides() == 2 ? problem.outputs() : 0;
    terms = take<double>(outputs * 3);
    offsets = take<double>(outputs * 2 * problem.n());
    for (int side = 0; side < problem.sides(); ++side) {
      const Operand x = problem.operands[side].sample();
      sigmas[side] = take<double>(x.by_median() * x.count);
      slopes[side] = take<double>((with_slopes && x.has_slopes()) * x.count * x.n * x.d);
    }
  }

  // Returns 0 for no numbers at all, which `at` turns into a null pointer.
  template <class T>
  Index take(Index count) {
    const Index start = count ? bytes : 0;
    bytes += (count * sizeof(T) + kAlignment - 1) / kAlignment * kAlignment;
    return start;
  }

  template <class T>
  static T* at(void* workspace, Index offset) {
    return offset ? reinterpret_cast<T*>(static_cast<char*>(workspace) + offset) : nullptr;
  }
};

}  // namespace hsic
