// How the covariances of many layers are cut up. It depends only on shapes, and is built once.
//
// A layer's columns are cut into strips of 64, and a tile is the product of two strips. A layer
// meets itself only on and above the diagonal. Strips are gathered in groups that fit the cache. A
// job is the tiles between two groups, which share one packed copy of some rows.
#pragma once

#include "layers.h"
#include "product.h"

namespace hsic {

struct CovariancePlan : LayerPairs {
  static constexpr Index kGroup = 256;  // Columns.

  struct Strip {
    Index layer;
    Span cols;
    Index column;  // Its place among the columns of all layers, each strip padded to whole panels.
    Index group, in_group;
  };
  // It lies in the state from `start` on, as `height` rows of `stride` numbers.
  struct Tile {
    Index pair, left, right;
    Index start, height, width, stride;

    bool diagonal() const { return left == right; }
  };
  struct Job {
    Index left_group;
    std::vector<Index> tiles;
  };
  // A tile takes the rows of a source strip to the gradient of a target strip.
  struct Link {
    Index tile, source, target;
  };

  explicit CovariancePlan(LayerPairs asked) : LayerPairs(std::move(asked)), links(count()) {
    cut_strips();
    for (const auto& [left, right] : pairs) cut_tiles(left, right);
    group_tiles();
  }

  std::vector<Strip> strips;
  std::vector<Span> strips_of;  // Each layer's.
  std::vector<Span> tiles_of;   // Each pair's.
  std::vector<Tile> tiles;
  std::vector<Job> jobs;
  std::vector<std::vector<Link>> links;  // To each layer, in the order of their sources.
  Index columns = 0, entries = 0;        // Of all strips, and of all tiles.
  Index widest = 0;
  double work = 0;  // About the multiply-adds of a forward pass.

 private:
  void cut_strips() {
    Index group = 0, filled = 0;
    for (Index l = 0; l < count(); ++l) {
      const Span all{0, layers[l].d};
      strips_of.push_back({Index(strips.size()), all.tiles()});
      widest = std::max(widest, all.size);
      for (Index t = 0; t < all.tiles(); ++t) {
        const Index padded = round_up(all.tile(t).size, kPanel);
        if (filled + padded > kGroup) ++group, filled = 0;
        strips.push_back({l, all.tile(t), columns, group, filled});
        columns += padded, filled += padded;
      }
    }
  }

  void cut_tiles(Index left, Index right) {
    const Index first = tiles.size();
    for (Index a = strips_of[left].begin; a < strips_of[left].end(); ++a)
      for (Index b = std::max(a, strips_of[right].begin); b < strips_of[right].end(); ++b) {
        const Index height = strips[a].cols.size, width = strips[b].cols.size, t = tiles.size();
        const Index stride = round_up(width, kWideLanes);
        tiles.push_back({Index(tiles_of.size()), a, b, entries, height, width, stride});
        links[right].push_back({t, a, b});
        if (a != b) links[left].push_back({t, b, a});
        entries += height * stride, work += double(n) * (height + 16) * (width + 16);
      }
    tiles_of.push_back({first, Index(tiles.size()) - first});
  }

  void group_tiles() {
    std::map<std::array<Index, 2>, std::vector<Index>> between;
    for (Index t = 0; t < Index(tiles.size()); ++t)
      between[{strips[tiles[t].left].group, strips[tiles[t].right].group}].push_back(t);
    for (auto& [groups, own] : between) jobs.push_back({groups[0], std::move(own)});
    for (std::vector<Link>& own : links)
      std::sort(own.begin(), own.end(), [](const Link& a, const Link& b) {
        return std::pair(a.source, a.target) < std::pair(b.source, b.target);
      });
  }
};

// What a forward pass leaves for the backward pass: views of one array of float64.
struct CovarianceState : StateLayout {
  // Of a pair: the sum of the squares of its covariances, and the sum of the squares that their
  // rounding to float32 was relative to.
  struct Sums {
    double squares, noise;
  };

  CovarianceState(const CovariancePlan& plan, void* memory) : StateLayout{memory} {
    needs_float64 = take(1), little_left = take(1);
    hsic = take(plan.pairs.size()), pairs = take<Sums>(plan.pairs.size());
    traces = take(plan.count()), centres = take(plan.columns), rests = take(plan.columns);
    entries = take(plan.entries), norms = take(!plan.estimator.diagonal * plan.count() * plan.n);
  }

  double* needs_float64;  // Not zero if the backward products cannot be float32.
  double* little_left;    // Not zero if even float64 is not enough for unbiased CKA.
  double* hsic;           // Of each pair.
  Sums* pairs;
  double* traces;  // For each layer, the sum of the squares of its rows less the centre.
  // A column's mean is centre + rest. Their sum would round away what a large offset hides.
  double *centres, *rests;
  double* entries;
  double* norms;  // (layers, n): the squared norms of the centred rows, for the unbiased estimator.
};

}  // namespace hsic
