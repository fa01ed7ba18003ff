// The gradients of HSIC. For an input with matrix K, G = d(result)/dK is
//
//   scale (sum over the outputs o that a member serves of grad_output[o] (L_o, centred)),
//
// plus 2 scale grad_output (K, centred) if the result includes the input's own square. Region by
// region, weights.h makes W from G, and pull.h multiplies it into the gradient. The pass is queued
// in both types, and the flag that the forward pass left lets one of them run.
#pragma once

#include <optional>

#include "pull.h"
#include "weighted_sum.h"

namespace hsic::gpu {

// The matrices whose weighted sum is G, for the input on one side. The partner is the other input.
struct Terms {
  int side;
  Source partner, own;
  Weighting partner_weighting, own_weighting;
  enum { each_its_own, first_for_all, mean_of_members, sum_over_outputs } meeting;
  bool diagonal;
  double factor;
};

template <class T>
void pull_back(const Terms& terms, Target to, TileRange range, Preparer& preparer,
               Launcher launcher) {
  const Input& input = terms.own.x.input;
  const bool is_matrix = input.kernel.precomputed();
  const bool summed = terms.meeting == Terms::sum_over_outputs;
  const bool needs_sum = summed || terms.meeting == Terms::mean_of_members;
  const Partition partition(divide_up(input.n, kSide<T>),
                            Panels<T>::kTileBytes + needs_sum * WeightedSum<T>::kTileBytes,
                            launcher.resources, range);
  Weigh<T> weigh{{terms.partner, terms.own},
                 {summed ? Weighting{} : terms.partner_weighting, terms.own_weighting},
                 terms.meeting == Terms::first_for_all,
                 terms.diagonal,
                 {},
                 {},
                 {},
                 {is_matrix ? to.rows : Numbers{}, 0, input.n, 0, input.n},
                 terms.factor};
  if (is_matrix) to = {};  // There are no rows to pull on.
  auto& [partner, own] = weigh.sources;
  std::optional<WeightedSum<T>> weighted_sum;
  if (needs_sum) {
    weighted_sum.emplace(partner, 1 - terms.side, summed ? terms.partner_weighting : Weighting{},
                         summed ? 1 : 1.0 / partner.x.input.count, partition, launcher);
    partner = weighted_sum->result();
  }
  // The linear kernel's own tiles are not read, so its columns need no packing.
  if (!input.radial() && !terms.own_weighting.weights.data) own.kind = Source::kept_pairs;
  const Index batch = partition.batch(input.count, partner.template strip_bytes<T>(false) +
                                                       own.template strip_bytes<T>(to.rows.data));
  partner.template take_room<T>(batch, partition.slots(), false, launcher);
  own.template take_room<T>(batch, partition.slots(), to.rows.data, launcher);
  weigh.panels = Panels<T>::take(batch * partition.tiles(), to, launcher);
  // The part through the median rule needs the gradient of sigma, and so all regions. If there are
  // several, it is added afterwards, and only then is the gradient rounded.
  const bool ties_wait = to.ties.bits && (!partition.whole() || range.partial());
  // A float64 gradient can hold its own sums so far.
  double* running = static_cast<double*>(to.rows.data);
  if (running && !to.rows.is_double) {
    const Index size = input.count * input.n * input.d;
    running = launcher.take<double>(partition.whole() && !ties_wait ? 0 : size);
    if (ties_wait && range.partial()) launcher.clear(running, size);
  }
  const Target of_pull = ties_wait ? Target{{running, true}, to.sigmas} : to;

  partition.each_region([&, &partner = partner, &own = own](const Region& region) {
    each_batch(input.count, batch, [&](Batch members) {
      weigh.region = region, weigh.members = members;
      partner.select(members), own.select(members);
      preparer.pack(region, (terms.side ? partner : own).packed,
                    (terms.side ? own : partner).packed);
      if (weighted_sum && members.first == 0) weighted_sum->compute(region, preparer, launcher);
      launcher.launch(weigh, members.size * region.tiles());
      const Pull<T> pull{own.x,        own.packed,   region,  members,
                         weigh.panels, terms.factor, of_pull, running};
      if (!is_matrix) launcher.launch(pull, members.size * pull.tasks());
    });
  });
  if (ties_wait) add_ties(to, input.n, running, launcher);
}

template <class T>
Terms terms_of(const Pass& pass, int side, const Numbers& grad_output, const Preparer& preparer) {
  const auto source = [&](int side) {
    Source found = Source::of<T>(preparer.operand(side));
    if (kSingle<T> && pass.kept[side]) {
      found.kind = pass.averaged(side) ? Source::kept_values : Source::kept_pairs;
      found.kept = pass.kept[side];
    }
    return found;
  };
  const auto weighting = [&](int side, Index first, double factor) {
    const Index n = pass.n();
    return Weighting{pass.offsets + side * n, 2 * n, grad_output, pass.cka ? 3 : 1, first, factor};
  };
  const Index members = pass.inputs[side].count, outputs = pass.outputs();
  Terms terms{side,
              source(1 - side),
              pass.averaged(side) ? Source::of<T>(preparer.operand(side)) : source(side),
              weighting(1 - side, 0, 1),
              pass.cka ? weighting(side, 1 + side, 2) : Weighting{},
              Terms::each_its_own,
              bool(pass.estimator.diagonal),
              pass.estimator.scale / (pass.averaged(side) ? members : 1)};
  if (pass.averaged(side) || members < outputs) {
    terms.meeting = outputs == 1 ? Terms::first_for_all : Terms::sum_over_outputs;
  } else if (pass.averaged(1 - side) && terms.partner.kind != Source::kept_values) {
    terms.meeting = Terms::mean_of_members;
  }
  return terms;
}

// `weights` has the derivatives by each output's HSIC, or by its three terms for CKA.
inline void hsic_backward(const Pass& pass, const Numbers& weights, const float* needs_float64,
                          const Target (&to)[2], Launcher launcher) {
  Preparer preparer(launcher, true, pass.inputs[0], &pass.inputs[1]);
  const auto pull_in = [&](auto zero, const Launcher& gated) {
    using T = decltype(zero);
    for (int side = 0; side < 2; ++side)
      if (to[side].rows.data || to[side].sigmas)
        pull_back<T>(terms_of<T>(pass, side, weights, preparer), to[side], pass.tiles, preparer,
                     gated);
  };
  if (!pass.is_double) pull_in(0.0f, launcher.when(needs_float64, false));
  pull_in(0.0, launcher.when(needs_float64, true));
}

}  // namespace hsic::gpu
