// The gradients of HSIC with linear kernels. With centred rows and M = XᵀY, dX = 2 scale Y Mᵀ.
//
// A layer's gradient is one sum over all the layers that it meets, each with its weight. Its terms
// may cancel, as they do where CKA is near 1. So a gradient from float32 products is measured
// against its terms afterwards, and the caller is told if too little is left.
#pragma once

#include <cmath>
#include <numeric>

#include "covariance_rows.h"

namespace hsic {

template <class T>
class CovarianceGradients {
 public:
  // `weights` has the derivative by each pair's HSIC.
  CovarianceGradients(const CovariancePlan& plan, const CovarianceState& state,
                      void* const* tensors, const std::vector<double>& weights, int threads)
      : plan_(plan),
        state_(state),
        tensors_(tensors),
        weights_(weights),
        thread_pool_{plan.work < 1e6 ? 1 : threads} {}

  // Writes these layers' gradients, and returns the layers for which T may not have been enough.
  std::vector<Index> write(const std::vector<Index>& layers, void* const* gradients) const {
    std::vector<Target> targets;
    Index size = 0;
    for (const Index l : layers) targets.push_back(describe(l, size));
    const Buffer<T> factors(size);
    pack(targets, factors.data());
    if (!plan_.estimator.diagonal) find_means(targets);
    const Span all{0, plan_.n};
    const Index count = targets.size();
    std::vector<double> squares(count * all.tiles());
    // A thread takes all layers of some rows, which then come from memory once.
    thread_pool_.for_each(count * all.tiles(), [&](Index task) {
      const Index t = task % count, tile = task / count;
      squares[t * all.tiles() + tile] =
          write_rows(targets[t], all.tile(tile), factors.data(), gradients);
    });
    std::vector<Index> in_doubt;
    for (Index t = 0; kSingle<T> && t < count; ++t) {
      const double* const own = &squares[t * all.tiles()];
      if (!(targets[t].terms <=
            plan_.kMostCancelled * std::accumulate(own, own + all.tiles(), 0.0)))
        in_doubt.push_back(targets[t].layer);
    }
    return in_doubt;
  }

 private:
  using Link = CovariancePlan::Link;

  struct Target {
    Index layer;
    double unit = 0;                 // Its factors are divided by this, to keep them in range.
    double terms = 0;                // No less than the sum of the squares of its terms.
    std::vector<Index> starts = {};  // Of each link's packed factor.
    // What flows through the diagonals: row i gets own[i] times itself, less the mean of that.
    std::vector<double> own = {}, means = {};
  };

  double weight_of(Index p) const { return plan_.gradient_factor(p, weights_[p]); }

  Target describe(Index l, Index& size) const {
    const Estimator& estimator = plan_.estimator;
    Target target{l};
    target.own.resize(!estimator.diagonal * plan_.n);
    for (const Link& link : plan_.links[l]) {
      const CovariancePlan::Strip &from = plan_.strips[link.source],
                                  &to = plan_.strips[link.target];
      target.starts.push_back(size);
      size += Panels<T>::size_for(to.cols.size, from.cols.size);
      if (from.cols.begin || to.cols.begin) continue;  // What follows is once for each pair.
      const Index p = plan_.tiles[link.tile].pair;
      const double weight = weight_of(p);
      const CovarianceState::Sums& sums = state_.pairs[p];
      // Either is no less than the largest eigenvalue of the source's covariance.
      const double stretch =
          plan_.cka ? std::sqrt(state_.pairs[from.layer].squares) : state_.traces[from.layer];
      target.unit = std::max(target.unit, std::abs(weight) * std::sqrt(sums.squares));
      target.terms += weight * weight * stretch * (sums.squares + sums.noise);
      if (estimator.diagonal) continue;
      const double* const norms = state_.norms + from.layer * plan_.n;
      const double total = estimator.total * std::reduce(norms, norms + plan_.n);
      for (Index i = 0; i < plan_.n; ++i)
        target.own[i] += weight * (total - (1 + 2 * estimator.row) * norms[i]);
    }
    if (!kSingle<T> || target.unit == 0) target.unit = 1;
    return target;
  }

  Panels<T> factor(const Target& target, Index k, T* factors) const {
    const Index depth = plan_.strips[plan_.links[target.layer][k].source].cols.size;
    return {factors + target.starts[k], Panels<T>::stride_for(depth)};
  }

  // Each link's tile, weighted, as the right factor of a product.
  void pack(const std::vector<Target>& targets, T* factors) const {
    std::vector<std::pair<const Target*, Index>> tasks;
    for (const Target& target : targets)
      for (Index k = 0; k < Index(target.starts.size()); ++k) tasks.push_back({&target, k});
    thread_pool_.for_each(tasks.size(), [&](Index task) {
      const auto [target, k] = tasks[task];
      const Link& link = plan_.links[target->layer][k];
      const CovariancePlan::Tile& tile = plan_.tiles[link.tile];
      const double* const entries = state_.entries + tile.start;
      const double weight = weight_of(tile.pair) / target->unit;
      const Panels<T> to = factor(*target, k, factors);
      const bool upright = link.source == tile.left;
      const Index depth = upright ? tile.height : tile.width;
      const Index width = upright ? tile.width : tile.height;
      const Index down = upright ? tile.stride : 1, across = upright ? 1 : tile.stride;
      for (Index first = 0; first < width; first += kPanel)
        for (Index i = 0; i < depth; ++i) {
          T* const line = to.at(first, i);
          std::fill_n(line, kPanel, T(0));
          for (Index j = first; j < std::min(first + kPanel, width); ++j)
            line[j - first] = T(weight * entries[i * down + j * across]);
        }
    });
  }

  void find_means(std::vector<Target>& targets) const {
    const Index parts = std::min<Index>(thread_pool_.threads, divide_up(plan_.n, kTile));
    const Index width = round_up(plan_.widest, kTile);
    std::vector<double> sums(parts * targets.size() * width);
    thread_pool_.for_each(parts * targets.size(), [&](Index task) {
      const Target& target = targets[task % targets.size()];
      const Span rows = Span{0, plan_.n}.cut(task / targets.size(), parts);
      const Span strips = plan_.strips_of[target.layer];
      StripReader source(plan_, state_, tensors_);
      for (Index t = 0; t < rows.tiles(); ++t)
        for (Index s = 0; s < strips.size; ++s) {
          const double* const own = &target.own[rows.tile(t).begin];
          double* const to = &sums[task * width + s * kTile];
          Wide found[StripReader::kVectors] = {};
          source.read<true>(strips.begin + s, rows.tile(t),
                            [&](Index i, int v, Wide x) { found[v] += own[i] * x; });
          for (Index k = 0; k < kTile; k += kWideLanes)
            store(to + k, load(to + k) + found[k / kWideLanes]);
        }
    });
    for (Index task = 0; task < parts * Index(targets.size()); ++task) {
      std::vector<double>& means = targets[task % targets.size()].means;
      means.resize(width);
      for (Index k = 0; k < width; ++k) means[k] += sums[task * width + k] / plan_.n;
    }
  }

  // Returns the sum of their squares.
  double write_rows(const Target& target, Span rows, T* factors, void* const* gradients) const {
    const std::vector<Link>& links = plan_.links[target.layer];
    const Span strips = plan_.strips_of[target.layer];
    const Buffer<T> sums(strips.size * kTileSize);
    StripReader source(plan_, state_, tensors_);
    TileBuffer<T> centred;
    for (Index k = 0; k < Index(links.size()); ++k) {
      const Link& link = links[k];
      if (link.target == strips.begin)
        source.read<true>(link.source, rows, [&](Index i, int v, Wide x) {
          store_wide(centred.data + i * kTile + v * kWideLanes, x);
        });
      multiply(TileFactor<T, false>{centred.data}, factor(target, k, factors),
               {rows.size, plan_.strips[link.target].cols.size, plan_.strips[link.source].cols.size,
                k >= strips.size},
               &sums[(link.target - strips.begin) * kTileSize]);
    }
    const double unit = target.unit;
    Wide squares[4] = {};
    for (Index s = 0; s < strips.size; ++s) {
      const Span cols = plan_.strips[strips.begin + s].cols;
      T* const tile = &sums[s * kTileSize];
      const auto finish = [&](Index i, int v, Wide through_norms) __attribute__((always_inline)) {
        T* const at = tile + i * kTile + v * kWideLanes;
        const Wide x = unit * load_wide(at) + through_norms;
        squares[v % 4] += x * x;
        store_wide(at, x);
      };
      if (plan_.estimator.diagonal) {
        for (Index i = 0; i < rows.size; ++i) {
          _Pragma("GCC unroll 8") for (int v = 0; v < StripReader::kVectors; ++v) {
            if (v * kWideLanes < cols.size) finish(i, v, Wide{});
          }
        }
      } else {
        const double *const own = &target.own[rows.begin], *const means = &target.means[cols.begin];
        source.read<true>(strips.begin + s, rows, [&](Index i, int v, Wide x) {
          finish(i, v, own[i] * x - load(means + v * kWideLanes));
        });
      }
      plan_.layers[target.layer].write_gradient(gradients, rows, cols, tile);
    }
    return sum_lanes<double>(squares[0] + squares[1] + squares[2] + squares[3]);
  }

  const CovariancePlan& plan_;
  const CovarianceState& state_;
  void* const* tensors_;
  const std::vector<double>& weights_;
  ThreadPool thread_pool_;
};

}  // namespace hsic
