// A whole call on the linear route: HSIC, its mean over classes, or CKA, of any pairs of layers.
//
// Tall layers take covariances, and many wide ones take their Gram matrices. Either form gives each
// pair's HSIC, and takes the derivatives by those back to the layers.
//
// Both passes return false, and write no result, if the covariances of unbiased CKA have lost too
// many digits even in float64. Python then takes a slower way that subtracts no diagonal.
#pragma once

#include <optional>

#include "../shared/alignment.h"
#include "covariance.h"
#include "covariance_gradients.h"
#include "layer_gram_gradients.h"

namespace hsic {

class LinearProgram {
 public:
  // Each is written unless it is null.
  struct Results {
    void* outputs;
    double* terms;      // CKA's three terms, as (3, outputs).
    double* triangles;  // Each layer's centred Gram matrix above its diagonal, row by row.
  };

  LinearProgram(LayerPairs asked, bool by_grams) : asked_(std::move(asked)) {
    if (!by_grams) plan_.emplace(asked_);
  }

  Index workspace_bytes() const {
    return sizeof(double) * (plan_ ? CovarianceState(*plan_, nullptr).size
                                   : GramState(asked_, nullptr, asked_.is_double).size);
  }

  bool forward(void* workspace, void* const* tensors, int threads, const Results& to) const {
    if (plan_) {
      const CovarianceState state(*plan_, workspace);
      Covariances(*plan_, state, tensors, threads).sum(false);
      if (*state.little_left) return false;
      write(state.hsic, to);
    } else {
      const GramState state(asked_, workspace, asked_.is_double);
      LayerGrams grams(asked_, state, tensors, threads);
      grams.sum();
      if (to.triangles) grams.write_triangles(to.triangles);
      write(state.hsic, to);
    }
    return true;
  }

  // `gradients` has a pointer for each tensor, which is null if it needs none.
  bool backward(void* workspace, void* const* tensors, int threads, const void* grad_output,
                void* const* gradients) const {
    std::vector<Index> layers;  // Those that are still to be written.
    for (Index l = 0; l < asked_.count(); ++l) {
      const Layer& layer = asked_.layers[l];
      if (!gradients[layer.tensor]) continue;
      layers.push_back(l);
      layer.with_gradient(
          gradients, [&](auto* to) { ask_for_huge_pages(to, asked_.n * layer.d * sizeof *to); });
    }
    if (plan_) {
      const auto pull = [&](auto zero, const CovarianceState& state) {
        const std::vector<double> by_pair = slopes(state.hsic, grad_output);
        layers = CovarianceGradients<decltype(zero)>(*plan_, state, tensors, by_pair, threads)
                     .write(layers, gradients);
      };
      const CovarianceState state(*plan_, workspace);
      if (*state.little_left) return false;
      if (!*state.needs_float64) pull(0.0f, state);
      if (layers.empty()) return true;
      const auto is_exact = [](const CovarianceState::Sums& sums) { return sums.noise == 0; };
      const bool has_float64 =
          std::all_of(state.pairs, state.pairs + asked_.pairs.size(), is_exact);
      const Buffer<double> memory(has_float64 ? 0 : state.size);
      const CovarianceState exact(*plan_, has_float64 ? workspace : memory.data());
      if (!has_float64) Covariances(*plan_, exact, tensors, threads).sum(true);
      pull(0.0, exact);
    } else {
      const auto pull = [&](auto zero, const GramState& state) {
        const std::vector<double> by_pair = slopes(state.hsic, grad_output);
        layers = LayerGramGradients<decltype(zero)>(asked_, state, tensors, by_pair, threads)
                     .write(layers, gradients);
      };
      const GramState state(asked_, workspace, asked_.is_double);
      if (!*state.needs_float64) pull(0.0f, state);
      if (layers.empty()) return true;
      const Buffer<double> memory(state.is_double ? 0 : GramState(asked_, nullptr, true).size);
      const GramState exact(asked_, state.is_double ? workspace : memory.data(), true);
      if (!state.is_double) LayerGrams(asked_, exact, tensors, threads).sum();
      pull(0.0, exact);
    }
    return true;
  }

 private:
  std::array<double, 3> terms_of(const double* hsic, Index output) const {
    if (asked_.cka) {
      const auto& [cross, x, y] = asked_.terms[output];
      return {hsic[cross], hsic[x], hsic[y]};
    }
    double sum = 0;
    for (Index k = 0; k < asked_.each; ++k) sum += hsic[asked_.terms[output * asked_.each + k][0]];
    return {sum / asked_.each, 0, 0};
  }

  void write(const double* hsic, const Results& to) const {
    for (Index i = 0; i < asked_.outputs(); ++i) {
      const std::array<double, 3> terms = terms_of(hsic, i);
      for (int k = 0; to.terms && k < 3; ++k) to.terms[k * asked_.outputs() + i] = terms[k];
      if (!to.outputs) continue;
      const double value = asked_.cka ? alignment(terms.data()) : terms[0];
      asked_.is_double ? narrow(value, static_cast<double*>(to.outputs)[i])
                       : narrow(value, static_cast<float*>(to.outputs)[i]);
    }
  }

  // The derivative of the loss by each pair's HSIC.
  std::vector<double> slopes(const double* hsic, const void* grad_output) const {
    std::vector<double> found(asked_.pairs.size());
    for (Index t = 0; t < Index(asked_.terms.size()); ++t) {
      const Index i = t / asked_.each;
      const double weight = asked_.is_double ? static_cast<const double*>(grad_output)[i]
                                             : static_cast<const float*>(grad_output)[i];
      const auto& [cross, x, y] = asked_.terms[t];
      if (!asked_.cka) {
        found[cross] += weight / asked_.each;
      } else if (x != y) {  // A layer's CKA with itself is constant.
        const std::array<double, 3> terms = terms_of(hsic, i);
        for (int k = 0; k < 3; ++k)
          found[asked_.terms[t][k]] += weight * alignment_slope(terms.data(), k);
      }
    }
    return found;
  }

  LayerPairs asked_;
  std::optional<CovariancePlan> plan_;  // There is none for Gram matrices.
};

}  // namespace hsic
