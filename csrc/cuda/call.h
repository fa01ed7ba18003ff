// A whole call, from the median rule to the gradients, as launches that never wait for the device.
//
// Only the device knows whether float32 was good enough. It leaves a flag at the start of the
// workspace, which lets either the float32 or the float64 launches of the backward pass run.
#pragma once

#include "../shared/problem.h"
#include "first_pass.h"
#include "gram.h"

namespace hsic::gpu {

// A problem, and the layout of its workspace.
struct Program {
  // Where one input's parts lie in the workspace. An offset of 0 means that there is no such part.
  struct Parts {
    Index pairs[2], frames, centres;  // Of its Store.
    Index kept;                       // Its float32 tiles.
    Index tie_bits;
  };

  Problem problem;
  Resources resources;
  WorkspaceLayout layout;
  Parts parts[2] = {};

  Program() = default;
  Program(const Problem& problem, Resources resources, bool may_store = true)
      : problem(problem), resources(resources), layout(problem, false) {
    for (int side = 0; side < problem.sides(); ++side) {
      const Operand& x = problem.operands[side];
      parts[side].tie_bits =
          layout.take<unsigned>(x.has_slopes() * x.count * TieBits::words(x.sample().n));
      // The two passes cut the matrix differently, so a range does not meet the same tiles in both.
      if (x.kernel.given() || problem.tiles.partial() || problem.mode == Mode::median) continue;
      if (may_store) take_store(x, parts[side]);
      take_kept(x, side == 1 && problem.averages(), parts[side]);
    }
  }

  // Neither the median rule nor a Gram matrix can start again if float32 rounds a number.
  bool measures_in_float64(const Operand& x) const {
    return problem.is_double ||
           (x.type == Storage::float64 && (x.by_median() || problem.sides() == 1));
  }

 private:
  void take_store(const Operand& x, Parts& to) {
    const Index size = x.count * StoredPairs<double>::size(x.n);
    if (8 * size > resources.budget || (x.by_median() && x.n > kMostRows)) return;
    const bool is_wide =
        Slices::sharing(x.d, x.count * Region::whole<float>(x.n).tiles(), resources) > 1;
    if (!is_wide && !x.by_median() && !(problem.is_double && problem.is_differentiated())) return;
    to.pairs[0] = layout.take<double>(size);
    if (measures_in_float64(x)) {
      to.pairs[1] = to.pairs[0];
    } else if (is_wide && (problem.sides() == 2 || x.has_slopes())) {
      to.pairs[1] = layout.take<double>(size);
    }
    to.frames = layout.take<Frame>(x.count);
    to.centres = layout.take<double>(x.count * x.d);
  }

  void take_kept(const Operand& x, bool averaged, Parts& to) {
    if (problem.sides() == 1 || problem.is_double || !problem.is_differentiated()) return;
    const Index matrix = triangle(divide_up(x.n, kSide<float>)) * kSide<float> * kSide<float>;
    const Index size = averaged ? matrix : x.count * matrix;
    if ((averaged || !to.pairs[0]) && 4 * size <= resources.budget)
      to.kept = layout.take<float>(size);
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
    const Program::Parts& parts = program_.parts[side];
    input.by_median = x.by_median();
    input.store = {{at<double>(parts.pairs[0]), at<double>(parts.pairs[1])},
                   at<Frame>(parts.frames),
                   at<double>(parts.centres)};
    return input;
  }

  void forward(void* output, Launcher launcher) const {
    Float64Flags flags{};
    if (!problem_.is_double && problem_.sides() == 2)
      flags = {launcher.take<float>(1), nullptr, launcher.take<float>(problem_.outputs())};
    if (!problem_.is_double && problem_.is_differentiated()) flags.gradients = needs_float64();
    double* const found = problem_.mode == Mode::median ? static_cast<double*>(output) : nullptr;
    // The first launch of the call clears the flags.
    const Float64Flags to_clear = first_pass(found, flags, launcher) ? Float64Flags{} : flags;
    const Numbers results{output, problem_.is_double};
    if (problem_.sides() == 2) {
      hsic_forward(pass(), results, flags, to_clear, launcher);
    } else if (problem_.mode != Mode::median) {
      const auto write = gram_in_float64() ? gram_forward<double> : gram_forward<float>;
      write(input(0), centring(), results, to_clear, launcher);
      measure_again(input(0), nullptr, launcher.when(flags.gradients, true));
    }
  }

  void gram_block(const Window& window, const Launcher& launcher) const {
    first_pass(nullptr, {}, launcher);
    const auto write = gram_in_float64() ? gram_window<double> : gram_window<float>;
    write(input(0), true, window, launcher, {});
  }

  void backward(void* grad_output, const Gradient (&gradients)[2], Launcher launcher) const {
    Target to[2] = {};
    for (int side = 0; side < problem_.sides(); ++side) {
      const Operand& x = problem_.operands[side];
      const Index size = x.count * x.n * x.d;
      to[side] = {{gradients[side].data, problem_.is_double}, gradients[side].sigma, ties(side)};
      if (problem_.mode == Mode::median) {
        to[side].sigmas = static_cast<double*>(grad_output);
        return add_ties(to[side], x.n, nullptr, launcher);
      }
      if (x.has_slopes()) to[side].sigmas = launcher.take<double>(x.count);
      if (!problem_.tiles.partial()) continue;  // A range leaves some rows untouched.
      const Numbers& rows = to[side].rows;
      if (rows.data) launcher.clear(static_cast<char*>(rows.data), size * (rows.is_double ? 8 : 4));
      if (to[side].sigmas) launcher.clear(to[side].sigmas, x.count);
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
    } else {
      const Input x = input(0), matrices = matrices_at(weights, x.count, x.n);
      // In float32, only the median rule can have asked for float64.
      const float* const flag = to[0].ties.bits && !gram_in_float64() ? needs_float64() : nullptr;
      if (!gram_in_float64())
        gram_backward<float>(x, centring(), matrices, to[0], launcher.when(flag, false));
      if (gram_in_float64() || flag)
        gram_backward<double>(x, centring(), matrices, to[0], launcher.when(flag, true));
    }
  }

 private:
  template <class T>
  T* at(Index offset) const {
    return WorkspaceLayout::at<T>(workspace_, offset);
  }
  float* needs_float64() const { return static_cast<float*>(workspace_); }
  double* sigmas(int side) const { return at<double>(program_.layout.sigmas[side]); }
  bool gram_in_float64() const { return program_.measures_in_float64(problem_.operands[0]); }

  Input sample(int side) const {
    return input_of(problem_.operands[side].sample(), data_[side].sample);
  }
  Ties ties(int side) const {
    return {at<unsigned>(program_.parts[side].tie_bits), sigmas(side), sample(side),
            data_[side].slots};
  }

  // Fills the stores and applies the median rule. Returns false if there is neither. `found`
  // gets the bandwidths too, unless it is null.
  bool first_pass(double* found, const Float64Flags& flags, const Launcher& launcher) const {
    std::optional<FirstPass> pass;
    for (int side = 0; side < problem_.sides(); ++side) {
      const Operand& x = problem_.operands[side];
      const bool is_stored = program_.parts[side].pairs[0];
      if (!is_stored && !x.by_median()) continue;
      if (!pass) pass.emplace(flags, launcher);
      pass->add(side, is_stored ? input(side) : sample(side), problem_.mode != Mode::gram,
                program_.measures_in_float64(x), sigmas(side), found, ties(side));
    }
    if (pass) pass->launch();
    return pass.has_value();
  }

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
            {at<float>(program_.parts[0].kept), at<float>(program_.parts[1].kept)},
            problem_.tiles};
  }

  const Program& program_;
  const Problem& problem_;
  void* workspace_;
  const Data (&data_)[2];
};

}  // namespace hsic::gpu
