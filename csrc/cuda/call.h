// A whole call, from the median rule to the gradients, as launches that never wait for the device.
//
// Only the device knows whether float32 was good enough. It leaves a flag at the start of the
// workspace, which lets either the float32 or the float64 launches of the backward pass run.
#pragma once

#include "../shared/problem.h"
#include "median.h"

namespace hsic::gpu {

// A problem, and the layout of its workspace.
struct Program {
  Problem problem;
  Resources resources;
  WorkspaceLayout layout;
  Index kept[2] = {};  // The offsets of each input's float32 tiles, or 0 if they are not kept.

  Program() = default;
  Program(const Problem& problem, Resources resources)
      : problem(problem), resources(resources), layout(problem) {
    // The two passes cut the matrix differently, so a range does not meet the same tiles in both.
    if (problem.sides() == 1 || problem.is_double || problem.tiles.partial()) return;
    const Index matrix =
        triangle(divide_up(problem.n(), kSide<float>)) * kSide<float> * kSide<float>;
    for (int side = 0; side < 2 && problem.is_differentiated(); ++side) {
      const Operand& x = problem.operands[side];
      const Index size = side == 1 && problem.averages() ? matrix : x.count * matrix;
      if (!x.kernel.given() && 4 * size <= resources.budget) kept[side] = layout.take<float>(size);
    }
  }
};

// A thread gives the derivative of the loss by one of CKA's three terms, for one output.
struct WeighTerms {
  static constexpr int kResident = 4;
  struct Shared {};

  Numbers grad_output;
  const double* terms;
  Index outputs;
  double* weights;

  HSIC_DEVICE void operator()(Index task, Shared&) const {
    const Index at = task * kThreads + thread(), output = at / 3;
    if (output < outputs)
      weights[at] = grad_output.get(output) * alignment_slope(terms + 3 * output, int(at % 3));
  }
};

// A thread adds dloss/dsigma times dsigma/dx to one number of a gradient, and only then rounds it.
struct AddThroughMedian {
  static constexpr int kResident = 4;
  struct Shared {};

  Operand x;
  Index sampled;
  const int* slots;
  const double *rest, *to_sigmas, *slopes;  // `rest` is the gradient at a fixed sigma, or null.
  Numbers gradient;

  HSIC_DEVICE void operator()(Index task, Shared&) const {
    const Index at = task * kThreads + thread(), row = at / x.d, member = row / x.n;
    if (member >= x.count) return;
    const Index slot = slots ? slots[row] : row % x.n;
    const double slope = slot < 0 ? 0 : slopes[(member * sampled + slot) * x.d + at % x.d];
    gradient.set(at, (rest ? rest[at] : 0) + to_sigmas[member] * slope);
  }
};

inline Input input_of(const Operand& x, const void* rows) {
  return {rows, x.type, x.count, x.n, x.d, x.batch_stride, x.row_stride, x.col_stride, x.kernel};
}

class Call {
 public:
  Call(const Program& program, void* workspace, const Data (&data)[2])
      : program_(program), problem_(program.problem), workspace_(workspace), data_(data) {}

  Input input(int side) const {
    const Operand& x = problem_.operands[side];
    Input input = input_of(x, data_[side].rows);
    input.sigmas = x.by_median() ? sigmas(side) : data_[side].sigmas;
    input.sigma_stride = x.by_median() || x.bandwidth == Bandwidth::per_member;
    if (x.bandwidth == Bandwidth::number) input.sigma = data_[side].sigma;
    return input;
  }

  // Only HSIC can start again, so a Gram matrix of float64 numbers takes float64 at once.
  bool gram_in_float64() const { return problem_.operands[0].type == Storage::float64; }

  void forward(void* output, Launcher launcher) const {
    Float64Flags flags{};
    if (!problem_.is_double && problem_.sides() == 2)
      flags = {launcher.take<float>(1), nullptr, launcher.take<float>(problem_.outputs())};
    if (!problem_.is_double && problem_.is_differentiated()) flags.gradients = needs_float64();
    Float64Flags to_clear = flags;  // The first launch of the call clears them.
    for (int side = 0; side < problem_.sides(); ++side) {
      const Operand& x = problem_.operands[side];
      if (!x.by_median()) continue;
      double* const found =
          problem_.mode == Mode::median ? static_cast<double*>(output) : sigmas(side);
      median_rule(input_of(x.sample(), data_[side].sample), found, slopes(side), flags,
                  std::exchange(to_clear, {}), launcher);
    }
    const Numbers results{output, problem_.is_double};
    if (problem_.sides() == 2) {
      hsic_forward(pass(), results, flags, to_clear, launcher);
    } else if (problem_.mode != Mode::median) {
      const auto write = gram_in_float64() ? gram_forward<double> : gram_forward<float>;
      write(input(0), centring(), results, to_clear, launcher);
    }
  }

  void backward(void* grad_output, const Gradient (&gradients)[2], Launcher launcher) const {
    Target to[2] = {};
    for (int side = 0; side < problem_.sides(); ++side) {
      const Operand& x = problem_.operands[side];
      const Index size = x.count * x.n * x.d;
      to[side] = {{gradients[side].data, problem_.is_double}, gradients[side].sigma};
      if (problem_.mode == Mode::median) {
        to[side] = {{}, static_cast<double*>(grad_output)};
      } else if (x.has_slopes()) {
        to[side] = {{launcher.take<double>(size), true}, launcher.take<double>(x.count)};
      }
      if (!problem_.tiles.partial()) continue;  // A range leaves some rows untouched.
      const auto& [rows, sigmas] = to[side];
      if (rows.data) launcher.clear(static_cast<char*>(rows.data), size * (rows.is_double ? 8 : 4));
      if (sigmas) launcher.clear(sigmas, x.count);
    }
    Numbers weights{grad_output, problem_.is_double};
    if (problem_.mode == Mode::cka) {
      const WeighTerms job{weights, pass().terms, problem_.outputs(),
                           launcher.take<double>(3 * problem_.outputs())};
      launcher.launch(job, divide_up(3 * job.outputs, kThreads));
      weights = {job.weights, true};
    }
    if (problem_.sides() == 2) {
      hsic_backward(pass(), weights, problem_.is_double ? nullptr : needs_float64(), to, launcher);
    } else if (problem_.mode != Mode::median) {
      const Input x = input(0), matrices = matrices_at(weights, x.count, x.n);
      // In float32, only the median rule can have asked for float64.
      const float* const flag = slopes(0) && !gram_in_float64() ? needs_float64() : nullptr;
      if (!gram_in_float64())
        gram_backward<float>(x, centring(), matrices, to[0], launcher.when(flag, false));
      if (gram_in_float64() || flag)
        gram_backward<double>(x, centring(), matrices, to[0], launcher.when(flag, true));
    }
    for (int side = 0; side < problem_.sides(); ++side) {
      const Operand& x = problem_.operands[side];
      if (!x.has_slopes()) continue;
      const AddThroughMedian job{x,
                                 x.sample().n,
                                 data_[side].slots,
                                 static_cast<double*>(to[side].rows.data),
                                 to[side].sigmas,
                                 slopes(side),
                                 {gradients[side].data, problem_.is_double}};
      launcher.launch(job, divide_up(x.count * x.n * x.d, kThreads));
    }
  }

 private:
  template <class T>
  T* at(Index offset) const {
    return WorkspaceLayout::at<T>(workspace_, offset);
  }
  float* needs_float64() const { return static_cast<float*>(workspace_); }
  double* sigmas(int side) const { return at<double>(program_.layout.sigmas[side]); }
  double* slopes(int side) const { return at<double>(program_.layout.slopes[side]); }

  std::optional<Estimator> centring() const {
    return problem_.mode == Mode::gram ? std::nullopt : std::optional(problem_.estimator());
  }

  Pass pass() const {
    return {{input(0), input(1)},
            bool(problem_.is_double),
            problem_.averages(),
            problem_.mode == Mode::cka,
            problem_.estimator(),
            at<double>(program_.layout.terms),
            at<double>(program_.layout.offsets),
            {at<float>(program_.kept[0]), at<float>(program_.kept[1])},
            problem_.tiles};
  }

  const Program& program_;
  const Problem& problem_;
  void* workspace_;
  const Data (&data_)[2];
};

}  // namespace hsic::gpu
