// A whole call, from the median rule to the gradients, for any mode and any type of input.
//
// The forward pass runs in float32 if the result is to be float32. If shared/accuracy.h does not
// vouch for a value, or for a gradient that is needed, it runs once more in float64. The workspace
// tells the backward pass which of the two it follows.
#pragma once

#include "../shared/alignment.h"
#include "backward.h"
#include "gram.h"
#include "median_rule.h"
#include "storage.h"

namespace hsic {

// A problem, and the layout of its workspace. That must not depend on strides: a hook on saved
// tensors may hand the backward pass a copy of an input.
struct Program {
  Problem problem;
  Index block;
  WorkspaceLayout layout;
  // The offsets of what only the CPU keeps. An offset of 0 means that it is not kept.
  Index kept[2] = {}, tied_rows[2] = {}, to_s[2] = {};  // See Kept.

  Program() = default;
  Program(const Problem& problem, Index block, Index kept_bytes)
      : problem(problem), block(block), layout(problem) {
    const Index n = problem.n(), size = problem.is_double ? 8 : 4;
    if (problem.tiles.partial()) this->block = evenest_block(n, block, problem.tiles);
    for (int side = 0; side < problem.sides(); ++side) {
      const Operand& x = problem.operands[side];
      tied_rows[side] = layout.take<char>(x.has_slopes() * x.count * x.sample().n);
      const bool averaged = side == 1 && problem.averages();
      const Index bytes = (averaged ? 1 : x.count) * Grid{n, block}.tiles() * kTileSize * size;
      if (bytes > kept_bytes || problem.mode == Mode::median) continue;
      const bool measures_all = x.by_median() && n <= kMostRows && !problem.tiles.partial();
      // With few rows or columns, computing a tile again beats moving it through memory.
      const auto worth_it = [&](Index least) { return n >= kTile / 2 && x.d >= least; };
      const bool by_median = measures_all && (averaged ? n <= block : worth_it(kMostDirect + 1));
      const bool for_backward = problem.sides() == 2 && problem.is_differentiated() &&
                                (averaged || (worth_it(64) && !x.kernel.given()));
      if (by_median || for_backward) kept[side] = layout.take<char>(bytes);
      to_s[side] = layout.take<double>(by_median * x.count);
    }
  }
};

class Call {
 public:
  Call(const Program& program, void* workspace, const Data (&data)[2], int threads)
      : program_(program),
        problem_(program.problem),
        workspace_(workspace),
        data_(data),
        resources_{threads, program.block} {}

  void forward(void* output) {
    needs_float64() = !problem_.is_double && has_wide_integers();
    with_precision([&](auto zero) { forward_in<decltype(zero)>(output); });
  }

  void backward(const void* grad_output, const Gradient (&gradients)[2]) {
    with_precision([&](auto zero) { backward_in<decltype(zero)>(grad_output, gradients); });
  }

  // One block of the only member's matrix, less a typical value. It needs no workspace.
  void write_block(const Block& block, void* out) {
    const auto write = [&](auto zero) {
      using T = decltype(zero);
      load<T>();
      const Output<T> entries(out, result_type(), block.rows.size * block.cols.size);
      gram_block(inputs_[0], block, resources_.threads, entries.data());
      entries.finish(resources_.threads);
    };
    problem_.is_double || has_wide_integers() ? write(0.0) : write(0.0f);
  }

 private:
  template <class T>
  T* at(Index offset) const {
    return WorkspaceLayout::at<T>(workspace_, offset);
  }
  float& needs_float64() const { return *static_cast<float*>(workspace_); }
  double* terms() const { return at<double>(program_.layout.terms); }
  Storage result_type() const { return problem_.is_double ? Storage::float64 : Storage::float32; }

  template <class F>
  void with_precision(F body) {
    problem_.is_double || needs_float64() ? body(0.0) : body(0.0f);
  }

  // Whether float32 would round an input, such as time stamps. Python has copied such integers to
  // contiguous float64.
  bool has_wide_integers() const {
    bool found = false;
    for (int side = 0; side < problem_.sides(); ++side) {
      const Operand& x = problem_.operands[side];
      if (x.type != Storage::float64 || x.kernel.metric == Metric::given) continue;
      const double* const numbers = static_cast<const double*>(data_[side].rows);
      for (Index i = 0, end = (x.batch_stride ? x.count : 1) * x.n * x.d; i < end; ++i)
        found |= std::abs(numbers[i]) > 0x1p24;
    }
    return found;
  }

  template <class T>
  void load() {
    for (int side = 0; side < problem_.sides(); ++side) {
      const Operand& x = problem_.operands[side];
      const Data& data = data_[side];
      const auto load = x.kernel.metric == Metric::given ? load_input<double> : load_input<T>;
      Input& input = inputs_[side] = load(x, data.rows, resources_.threads, copies_[side]);
      if (x.bandwidth != Bandwidth::none) input.sigma = data.sigmas ? data.sigmas : &data.sigma;
      if (x.by_median()) input.sigma = at<double>(program_.layout.sigmas[side]);
      input.sigma_stride = x.by_median() || x.bandwidth == Bandwidth::per_member;
    }
  }

  MedianSlopes slopes(int side) const {
    return {at<double>(program_.layout.slopes[side]), at<char>(program_.tied_rows[side])};
  }

  template <class T>
  void apply_median_rule(int side) {
    const Operand& x = problem_.operands[side];
    Buffer<char> copy;
    Input rows = inputs_[side];
    if (data_[side].slots)
      rows = load_input<T>(x.sample(), data_[side].sample, resources_.threads, copy);
    if (x.batch_stride == 0) rows.count = 1;
    double* const sigmas = at<double>(program_.layout.sigmas[side]);
    const bool averaged = side == 1 && problem_.averages();
    const Kept to = kept<T>(side).to_s ? kept<T>(side) : Kept{};
    const Index ties = median_rule<T>(rows, resources_, sigmas, slopes(side), to, averaged);
    // In a batch of stride 0, the other members get what the first has.
    for (Index member = rows.count; member < x.count; ++member) {
      sigmas[member] = sigmas[0];
      if (slopes(side)) slopes(side).copy_to(member, rows.n, x.d);
      if (!to.tiles || averaged) continue;
      const Index size = Grid{x.n, resources_.block}.tiles() * kTileSize;
      std::copy_n(static_cast<T*>(to.tiles), size, static_cast<T*>(to.tiles) + member * size);
      to.to_s[member] = to.to_s[0];
    }
    if (accuracy::ties_need_float64(ties, rows.n)) needs_float64() = 1;
  }

  // Tiles are kept in the type of the result, so a pass in another type has none.
  template <class T>
  Kept kept(int side) const {
    if (kStorage<T> != result_type()) return {};
    return {at<char>(program_.kept[side]), at<double>(program_.to_s[side])};
  }

  template <class T>
  Pass pass() const {
    return {{inputs_[0], inputs_[1]},
            {kept<T>(0), kept<T>(1)},
            problem_.averages(),
            problem_.mode == Mode::cka,
            problem_.estimator(),
            terms(),
            at<double>(program_.layout.offsets),
            resources_,
            problem_.tiles};
  }

  std::optional<Estimator> centring() const {
    return problem_.mode == Mode::gram ? std::nullopt : std::optional(problem_.estimator());
  }

  template <class T>
  void forward_in(void* output) {
    load<T>();
    for (int side = 0; side < problem_.sides(); ++side)
      if (problem_.operands[side].by_median()) apply_median_rule<T>(side);
    const Index n = problem_.n(), outputs = problem_.outputs();
    if (problem_.mode == Mode::median) {
      std::copy_n(inputs_[0].sigma, outputs, static_cast<double*>(output));
    } else if (problem_.sides() == 1) {
      const Output<T> matrices(output, result_type(), outputs * n * n);
      gram_forward(inputs_[0], centring(), resources_, kept<T>(0), matrices.data());
      matrices.finish(resources_.threads);
    } else if (problem_.tiles.partial()) {
      Forward<T>(pass<T>()).write_sums(static_cast<double*>(output));
    } else {
      if constexpr (kSingle<T>) {
        sum_in_float32_if_it_holds();
      } else {
        Forward<T>(pass<T>()).finish();
      }
      for (Index i = 0; i < outputs; ++i) {
        const double* const own = terms() + 3 * i;
        const double value = problem_.mode == Mode::cka ? alignment(own) : own[0];
        problem_.is_double ? narrow(value, static_cast<double*>(output)[i])
                           : narrow(value, static_cast<float*>(output)[i]);
      }
    }
  }

  void sum_in_float32_if_it_holds() {
    const Index outputs = problem_.outputs();
    std::vector<char> in_doubt;
    if (!needs_float64()) {
      const Buffer<accuracy::Verdict> holds(outputs);
      Forward<float>(pass<float>()).finish(holds.data());
      for (Index output = 0; output < outputs; ++output) {
        if (!holds[output].gradients && problem_.is_differentiated()) needs_float64() = 1;
        if (!holds[output].value) in_doubt.resize(outputs), in_doubt[output] = true;
      }
      if (!needs_float64() && in_doubt.empty()) return;
    }
    load<double>();
    Pass again = pass<double>();
    // A backward pass in float32 needs the offsets of its own entries, so those stay as they are.
    const Buffer<double> offsets(needs_float64() ? 0 : outputs * 2 * problem_.n());
    if (!needs_float64()) again.offsets = offsets.data();
    Forward<double>(again, needs_float64() ? nullptr : in_doubt.data()).finish();
  }

  // The derivative of the loss by each output's HSIC, or by each of its three terms for CKA.
  Buffer<double> weights(const void* grad_output) const {
    const int terms_each = problem_.mode == Mode::cka ? 3 : 1;
    Buffer<double> weights(problem_.outputs() * terms_each);
    for (Index i = 0; i < problem_.outputs(); ++i) {
      const double weight = problem_.is_double ? static_cast<const double*>(grad_output)[i]
                                               : static_cast<const float*>(grad_output)[i];
      for (int term = 0; term < terms_each; ++term)
        weights[i * terms_each + term] =
            terms_each == 1 ? weight : weight * alignment_slope(terms() + 3 * i, term);
    }
    return weights;
  }

  template <class T>
  void backward_in(const void* grad_output, const Gradient (&gradients)[2]) {
    load<T>();
    const auto& [x, y] = problem_.operands;
    const Output<T> outputs[2] = {{gradients[0].data, x.type, x.count * x.n * x.d},
                                  {gradients[1].data, y.type, y.count * y.n * y.d}};
    Buffer<double> to_medians[2];
    Gradient to[2] = {};
    for (int side = 0; side < problem_.sides(); ++side) {
      const Operand& own = problem_.operands[side];
      to_medians[side].grow(own.has_slopes() * own.count);
      to[side] = {outputs[side].data(),
                  own.has_slopes() ? to_medians[side].data() : gradients[side].sigma};
      // A range of tiles, and the median rule alone, leave some rows untouched.
      if (to[side].data && (problem_.tiles.partial() || problem_.mode == Mode::median))
        std::fill_n(outputs[side].data(), own.count * own.n * own.d, T(0));
    }
    if (problem_.mode == Mode::median) {
      std::copy_n(static_cast<const double*>(grad_output), x.count, to[0].sigma);
    } else if (problem_.sides() == 1) {
      const auto pull = [&](const auto* matrices) {
        gram_backward<T>(inputs_[0], centring(), matrices, to[0], resources_, kept<T>(0));
      };
      problem_.is_double ? pull(static_cast<const double*>(grad_output))
                         : pull(static_cast<const float*>(grad_output));
    } else {
      Backward<T>(pass<T>(), weights(grad_output).data(), to).run();
    }
    for (int side = 0; side < problem_.sides(); ++side) {
      if (problem_.operands[side].has_slopes())
        add_through_median(side, to[side].sigma, outputs[side].data());
      outputs[side].finish(resources_.threads);
    }
  }

  // Adds dloss/dsigma times dsigma/dx, which is zero but for the rows of the tied pairs.
  template <class T>
  void add_through_median(int side, const double* to_sigmas, T* gradient) const {
    const Operand& x = problem_.operands[side];
    const int* const slots = data_[side].slots;
    for (Index member = 0; member < x.count; ++member) {
      const MedianSlopes own = slopes(side).of(member, x.sample().n, x.d);
      for (Index i = 0; i < x.n; ++i) {
        const Index slot = slots ? slots[member * x.n + i] : i;
        if (slot < 0 || !own.tied_rows[slot]) continue;
        T* const to = gradient + (member * x.n + i) * x.d;
        for (Index k = 0; k < x.d; ++k)
          to[k] = T(to[k] + to_sigmas[member] * own.values[slot * x.d + k]);
      }
    }
  }

  const Program& program_;
  const Problem& problem_;
  void* workspace_;
  const Data (&data_)[2];
  Resources resources_;
  Input inputs_[2] = {};
  Buffer<char> copies_[2];
};

}  // namespace hsic
