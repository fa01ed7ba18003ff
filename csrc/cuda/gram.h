// Gram matrices, K or HKH, their gradients, and blocks of them.
//
// A block makes one tile on or above the diagonal, and writes it and its mirror image. To centre a
// matrix, a pass of forward.h over what was written finds its offsets, and a second pass here takes
// them off in place.
#pragma once

#include "backward.h"
#include "forward.h"

namespace hsic::gpu {

template <class T>
struct Write {
  static constexpr int kResident = 3;
  using Shared = SharedTiles<T>;

  Source source;
  Weighting weighting;
  Window window;
  Region region;
  Batch members;

  HSIC_DEVICE void operator()(Index task, Shared& space) const {
    const Index member = members.first + task / region.tiles();
    const TileIndex where = region.tile_at(int(task % region.tiles()));
    Tile<T>& tile = space.tiles[0];
    fetch(source, region, member, where, space, tile);
    evaluate(source, member, tile);
    weighting.apply(member, where, source.x.input.n, tile);
    window.write(member, where, tile);
  }
};

template <class T>
void write_matrices(Write<T> job, Preparer& preparer, Launcher launcher) {
  const Window& window = job.window;
  const Index count = job.source.x.input.count;
  const auto strips = [](Index begin, Index end) {
    return Span{int(begin / kSide<T>), int(divide_up(end - begin, kSide<T>))};
  };
  const Span rows = strips(window.top, window.bottom), cols = strips(window.left, window.right);
  // Only the packed strips take scratch, so a tile's cost is nominal.
  const Partition partition(std::max(rows.size, cols.size), kSide<T>, launcher.resources);
  const Index slots = rows.begin == cols.begin ? partition.slots() : 2 * partition.slots();
  const Index batch = partition.batch(count, job.source.template strip_bytes<T>(false));
  job.source.template take_room<T>(batch, slots, false, launcher);
  partition.each_region({rows, cols}, [&](const Region& region) {
    each_batch(count, batch, [&](Batch some) {
      job.region = region, job.members = some;
      job.source.select(job.members);
      preparer.pack(region, job.source.packed);
      launcher.launch(job, some.size * region.tiles());
    });
  });
}

// In place, for contiguous symmetric matrices.
template <class T>
void centre_matrices(const Numbers& matrices, Index count, Index n, const Estimator& centring,
                     Launcher launcher) {
  Preparer preparer(launcher, true, matrices_at(matrices, count, n));
  const Source source = Source::of<T>(preparer.operand(0));
  const Weighting weighting{offsets_of<T>(source, centring, preparer, launcher), 2 * n};
  write_matrices<T>({source, weighting, {matrices, 0, n, 0, n}}, preparer, launcher);
}

// If `centred`, less a typical value.
template <class T>
void gram_window(const Input& x, bool centred, const Window& window, Launcher launcher,
                 Float64Flags to_clear = {}) {
  Preparer preparer(launcher, centred, x, nullptr, to_clear);
  write_matrices<T>({Source::of<T>(preparer.operand(0)), {}, window}, preparer, launcher);
}

template <class T>
void gram_forward(const Input& x, const std::optional<Estimator>& centring, const Numbers& matrices,
                  Float64Flags to_clear, const Launcher& launcher) {
  gram_window<T>(x, centring.has_value(), {matrices, 0, x.n, 0, x.n}, launcher, to_clear);
  if (centring) centre_matrices<T>(matrices, x.count, x.n, *centring, launcher);
}

template <class T>
void gram_backward(const Input& x, const std::optional<Estimator>& centring,
                   const Input& grad_output, const Target& to, Launcher launcher) {
  Preparer preparer(launcher, centring.has_value(), x, &grad_output);
  Source partner = Source::of<T>(preparer.operand(1));
  partner.kind = Source::any_matrix;
  const double* const offsets =
      centring ? offsets_of<T>(partner, *centring, preparer, launcher) : nullptr;
  const Terms terms{0,
                    partner,
                    Source::of<T>(preparer.operand(0)),
                    {offsets, 2 * x.n},
                    {},
                    Terms::each_its_own,
                    true,
                    1};
  pull_back<T>(terms, to, {}, preparer, launcher);
}

}  // namespace hsic::gpu
