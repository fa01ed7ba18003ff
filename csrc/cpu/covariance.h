// HSIC and CKA with linear kernels, in time linear in n. With centred rows and M = XᵀY,
//
//   HSIC = scale |M|²,  dX = 2 scale Y Mᵀ,  dY = 2 scale X M.
//
// A mean over classes has an M for each class, and CKA has XᵀX and YᵀY too. The unbiased estimator
// takes the diagonals back off, which are the rows' squared norms.
//
// All of it is float64, because M may be a small remainder of its terms. The rows are read once for
// M: a typical row is taken off them, and what is then left of the means is taken off M.
#pragma once

#include <numeric>

#include "../shared/problem.h"
#include "buffer.h"
#include "product.h"
#include "threads.h"

namespace hsic {

// Covariances of one shape: of x with y, of x with itself, or of y with itself.
struct CovarianceGroup {
  int sides[2];
  Index count, start;  // Its matrices lie one after another in the state, from `start` on.
  // Matrix t is of the members t / divisor % (the number of members), on each side.
  Index divisors[2];
};

// The state is for the backward pass. It holds each member's mean in two parts, then the groups'
// matrices, and last the squared norms of all rows if the estimator is unbiased.
struct CovarianceLayout {
  explicit CovarianceLayout(const Problem& problem) {
    const auto& [x, y] = problem.operands;
    const Index classes = problem.mode == Mode::class_mean ? y.count : 1;
    const Index counts[3] = {problem.outputs() * classes, x.count, y.count};
    group_count = problem.mode == Mode::cka ? 3 : 1;
    norms = 2 * (x.count * x.d + y.count * y.d);
    for (int g = 0; g < group_count; ++g) {
      groups[g] = {{g == 2, g != 1}, counts[g], norms, {classes, 1}};
      norms += counts[g] * problem.operands[g == 2].d * problem.operands[g != 1].d;
    }
    size = norms + problem.unbiased * (x.count + y.count) * x.n;
  }

  CovarianceGroup groups[3];
  int group_count;
  Index norms, size;
};

template <class T>
class Covariance {
 public:
  Covariance(const Problem& problem, const Input (&inputs)[2], int threads, double* state)
      : inputs_(inputs),
        layout_(problem),
        estimator_(problem.estimator()),
        n_(problem.n()),
        outputs_(problem.outputs()),
        classes_(layout_.groups[0].divisors[0]),
        thread_pool_{double(n_) * work_for_each_row() < 1e6 ? 1 : threads},
        state_(state) {}

  // Writes each output's HSIC, and for CKA its two squares.
  void forward(double* terms) const {
    each_member([&](const Member& m) {
      for (Index k = 0; k < m.d; k += kWideLanes) {
        const auto sample = [&](int i) {
          return load_some_wide(m.row(sample_row(i, n_)) + k, m.d - k);
        };
        store_some(m.typical + k, ninther(sample), m.d - k);
      }
    });
    for (int g = 0; g < layout_.group_count; ++g) {
      const CovarianceGroup& group = layout_.groups[g];
      const std::vector<double> squares = sum_group(group, g == 0);
      const Index each = inputs_[group.sides[0]].d * classes_;
      for (Index output = 0; output < outputs_; ++output) {
        const auto own = squares.begin() + output % (group.count / classes_) * each;
        terms[3 * output + g] = estimator_.scale / classes_ * std::accumulate(own, own + each, 0.0);
      }
    }
    if (!estimator_.diagonal) take_diagonals_off(terms);
  }

  // `weights` has the derivatives by each output's HSIC, or by its three terms for CKA.
  void backward(int side, const double* weights, T* gradient) const {
    const Input& own = inputs_[side];
    const CovarianceGroup& cross = layout_.groups[0];
    const bool cka = layout_.group_count == 3;
    const double factor = 2 * estimator_.scale / classes_;
    const Factors from_other = pack(
        cross, side, [&](Index t) { return factor * weights[t / classes_ * layout_.group_count]; });
    const Factors from_itself =
        !cka ? Factors{} : pack(layout_.groups[1 + side], side, [&](Index t) {
          return 2 * factor * weights[3 * t + 1 + side];
        });
    const ThroughNorms norms = estimator_.diagonal ? ThroughNorms{} : through_norms(side, weights);

    const Span all{0, n_}, features{0, own.d};
    ask_for_huge_pages(gradient, own.count * n_ * own.d * sizeof(T));
    thread_pool_.for_each(own.count * all.tiles(), [&](Index task) {
      const Index m = task / all.tiles(), each = cross.count / own.count;
      const Span rows = all.tile(task % all.tiles());
      const Buffer<double> sums(features.tiles() * kTileSize);
      for (Index k = 0; k < each; ++k) {
        const Index t = side ? k * own.count + m : m * each + k;
        add_product(member_of(cross, t, 1 - side), rows, from_other.of(t), own.d, k > 0, sums);
      }
      if (cka) add_product(member(side, m), rows, from_itself.of(m), own.d, true, sums);
      for (Index t = 0; t < features.tiles(); ++t) {
        const Span part = features.tile(t);
        double* const from = &sums[t * kTileSize];
        if (!estimator_.diagonal)
          member(side, m).template read<true>(rows, part, [&](Index i, Index k, Wide v) {
            const Wide mean = load_some(&norms.means[m * own.d + part.begin + k], part.size - k);
            double* const sum = from + i * kTile + k;
            store(sum, load(sum) + norms.factors[m * n_ + rows.begin + i] * v - mean);
          });
        for (Index i = 0; i < rows.size; ++i) {
          T* const to = gradient + (m * n_ + rows.begin + i) * own.d + part.begin;
          for (Index k = 0; k < part.size; k += kWideLanes)
            store_some_wide(to + k, load(from + i * kTile + k), part.size - k);
        }
      }
    });
  }

 private:
  static constexpr Index kSide = 2 * kTile;  // Of the square of M that one task sums,
  static constexpr Index kRows = 64;         // over so many rows at a time.

  // Its mean is typical + rest. Their sum would round away what a large offset hides.
  struct Member {
    const T* data;
    Index d, stride;
    double *typical, *rest, *norms;

    const T* row(Index i) const { return data + i * stride; }

    // Calls body(i, k, vector) for a part of the rows, less the typical one or the whole mean.
    template <bool Centred, class F>
    HSIC_INLINE void read(Span rows, Span cols, F body) const {
      for (Index k = 0; k < cols.size; k += kWideLanes) {
        const Index at = cols.begin + k, count = cols.size - k, step = stride;
        const Wide first = load_some(typical + at, count);
        const Wide second = Centred ? load_some(rest + at, count) : Wide{};
        const T* const from = row(rows.begin) + at;
        for (Index i = 0; i < rows.size; ++i) {
          __builtin_prefetch(from + (i + rows.size) * step);
          body(i, k, load_some_wide(from + i * step, count) - first - second);
        }
      }
    }
  };

  // A group's matrices, weighted, and packed as the right factors of the backward product.
  struct Factors {
    Buffer<double> packed;
    Index size = 0, stride = 0;

    Panels<double> of(Index t) const { return {&packed[t * size], stride}; }
  };

  // What flows through the diagonals: row i gets factors[i] times itself, less the mean of that.
  struct ThroughNorms {
    std::vector<double> factors, means;
  };

  double work_for_each_row() const {
    double work = 0;
    for (int g = 0; g < layout_.group_count; ++g) {
      const auto& [a, b] = layout_.groups[g].sides;
      work += double(layout_.groups[g].count) * (inputs_[a].d + 16) * (inputs_[b].d + 16);
    }
    return work;
  }

  Member member(int side, Index m) const {
    const Input &x = inputs_[0], &own = inputs_[side];
    double* const centre = state_ + 2 * (side * x.count * x.d + m * own.d);
    double* const norms =
        estimator_.diagonal ? nullptr : state_ + layout_.norms + (side * x.count + m) * n_;
    return {own.rows<T>(m), own.d, own.row_stride, centre, centre + own.d, norms};
  }

  // The left (0) or the right (1) member of a group's matrix t.
  Member member_of(const CovarianceGroup& group, Index t, int which) const {
    const int side = group.sides[which];
    return member(side, t / group.divisors[which] % inputs_[side].count);
  }

  template <class F>
  void each_member(F body) const {
    for (int side = 0; side < 2; ++side)
      for (Index m = 0; m < inputs_[side].count; ++m) body(member(side, m));
  }

  // Writes a group's matrices, and returns the sum of the squares of each of their rows. The first
  // group also finds the rest of each mean.
  std::vector<double> sum_group(const CovarianceGroup& group, bool finds_means) const {
    const Index height = inputs_[group.sides[0]].d, width = inputs_[group.sides[1]].d;
    const Index down = divide_up(height, kSide), across = divide_up(width, kSide);
    const Index squares = group.count * down * across, size = layout_.norms;
    // With few squares of M, threads share one by its rows. Each part has a state of its own.
    const Index parts = std::min(divide_up(thread_pool_.threads, squares), divide_up(n_, kRows));
    const Buffer<double> others((parts - 1) * size);
    const auto state_of = [&](Index part) { return part ? &others[(part - 1) * size] : state_; };
    thread_pool_.for_each(squares * parts, [&](Index task) {
      const Index part = task / squares, square = task % squares;
      sum_square(group, square / (down * across), Span{0, n_}.cut(part, parts),
                 {Span{0, height}.cut(square / across % down, down, kWideLanes),
                  Span{0, width}.cut(square % across, across, kWideLanes)},
                 finds_means, state_of(part));
    });

    if (finds_means)
      each_member([&](const Member& m) {
        for (Index k = 0; k < m.d; ++k) {
          for (Index part = 1; part < parts; ++part)
            m.rest[k] += state_of(part)[m.rest - state_ + k];
          m.rest[k] /= n_;
        }
      });
    std::vector<double> sums(group.count * height);
    thread_pool_.for_each(group.count * down, [&](Index task) {
      const Index t = task / down, top = task % down * kSide;
      const double *left = member_of(group, t, 0).rest, *right = member_of(group, t, 1).rest;
      for (Index f = top; f < std::min(top + kSide, height); ++f) {
        const Index row = group.start + (t * height + f) * width;
        Wide sum{};
        for (Index g = 0; g < width; g += kWideLanes) {
          Wide m{};
          for (Index part = 0; part < parts; ++part)
            m += load_some(state_of(part) + row + g, width - g);
          m -= n_ * left[f] * load_some(right + g, width - g);
          store_some(state_ + row + g, m, width - g);
          sum += m * m;
        }
        sums[t * height + f] = sum_lanes<double>(sum);
      }
    });
    return sums;
  }

  // Writes a square of matrix t, and the sums of the columns that no other square is to write.
  void sum_square(const CovarianceGroup& group, Index t, Span rows, const Span (&spans)[2],
                  bool finds_means, double* state) const {
    const Index size = Panels<double>::size_for(kSide, kRows);
    const auto [left, right] = spans;
    const Index across = right.tiles();
    const Buffer<double> packed(2 * size), sums(left.tiles() * across * kTileSize);
    const Panels<double> panels[2] = {{&packed[0], Panels<double>::stride_for(kRows)},
                                      {&packed[size], Panels<double>::stride_for(kRows)}};
    const Member members[2] = {member_of(group, t, 0), member_of(group, t, 1)};
    const auto tile = [&](Index a, Index b) { return &sums[(a * across + b) * kTileSize]; };
    double totals[2][kSide] = {};
    for (Index top = rows.begin; top < rows.end(); top += kRows) {
      stop_if_interrupted();
      const Span some{top, std::min(kRows, rows.end() - top)};
      for (int side = 0; side < 2; ++side) {
        Wide total{};
        members[side].template read<false>(some, spans[side], [&](Index i, Index k, Wide v) {
          store(panels[side].at(k, i), v);
          total = i ? total + v : v;
          if (i == some.size - 1) store(totals[side] + k, load(totals[side] + k) + total);
        });
      }
      for (Index a = 0; a < left.tiles(); ++a)
        for (Index b = 0; b < across; ++b)
          multiply(panels[0].from(a * kTile), panels[1].from(b * kTile),
                   {left.tile(a).size, right.tile(b).size, some.size, top > rows.begin},
                   tile(a, b));
    }
    for (int side = 0; finds_means && side < 2; ++side) {
      const Index divisor = group.divisors[side];
      const bool first_of_member = t % divisor == 0 && t / divisor < inputs_[side].count;
      if (first_of_member && spans[1 - side].begin == 0)
        std::copy_n(totals[side], spans[side].size,
                    state + (members[side].rest - state_) + spans[side].begin);
    }
    double* const matrix = state + group.start + t * members[0].d * members[1].d;
    for (Index f = 0; f < left.size; ++f)
      for (Index b = 0; b < across; ++b)
        std::copy_n(tile(f / kTile, b) + f % kTile * kTile, right.tile(b).size,
                    matrix + (left.begin + f) * members[1].d + right.tile(b).begin);
  }

  // Without its diagonal, each row of a centred linear Gram matrix sums to minus its own norm.
  void take_diagonals_off(double* terms) const {
    const Index strips = divide_up(n_, kTile), members_x = inputs_[0].count;
    thread_pool_.for_each((members_x + inputs_[1].count) * strips, [&](Index task) {
      const Index index = task / strips;
      const Member m = index < members_x ? member(0, index) : member(1, index - members_x);
      const Span rows = Span{0, n_}.tile(task % strips);
      Wide sums[kTile] = {};
      m.template read<true>(rows, {0, m.d}, [&](Index i, Index, Wide v) { sums[i] += v * v; });
      for (Index i = 0; i < rows.size; ++i) m.norms[rows.begin + i] = sum_lanes<double>(sums[i]);
    });
    for (Index output = 0; output < outputs_; ++output) {
      const double* const k = member_of(layout_.groups[0], output, 0).norms;
      const double* const l = member_of(layout_.groups[0], output, 1).norms;
      double products = 0, k_total = 0, l_total = 0;
      for (Index i = 0; i < n_; ++i) products += k[i] * l[i], k_total += k[i], l_total += l[i];
      terms[3 * output] += estimator_.hsic(-products, products, k_total * l_total);
    }
  }

  ThroughNorms through_norms(int side, const double* weights) const {
    const Input& own = inputs_[side];
    ThroughNorms found{std::vector<double>(own.count * n_), std::vector<double>(own.count * own.d)};
    for (Index output = 0; output < outputs_; ++output) {
      const double* const l = member_of(layout_.groups[0], output, 1 - side).norms;
      const double total = estimator_.total * std::accumulate(l, l + n_, 0.0);
      const double weight = 2 * estimator_.scale * weights[output];
      double* const to = &found.factors[output % own.count * n_];
      for (Index i = 0; i < n_; ++i) to[i] += weight * (total - (1 + 2 * estimator_.row) * l[i]);
    }
    const Span all{0, n_}, features{0, own.d};
    thread_pool_.for_each(own.count * features.tiles(), [&](Index task) {
      const Index m = task / features.tiles();
      const Span part = features.tile(task % features.tiles());
      alignas(64) double sums[kTile] = {};
      for (Index t = 0; t < all.tiles(); ++t) {
        const double* const factors = &found.factors[m * n_ + t * kTile];
        member(side, m).template read<true>(all.tile(t), part, [&](Index i, Index k, Wide v) {
          store(sums + k, load(sums + k) + factors[i] * v);
        });
      }
      for (Index k = 0; k < part.size; ++k) found.means[m * own.d + part.begin + k] = sums[k] / n_;
    });
    return found;
  }

  template <class F>
  Factors pack(const CovarianceGroup& group, int side, F weight_of) const {
    const Index d = inputs_[side].d, depth = inputs_[group.sides[1 - side]].d;
    const Index size = Panels<double>::size_for(d, depth), panels = divide_up(d, kPanel);
    Factors factors{Buffer<double>(group.count * size), size, Panels<double>::stride_for(depth)};
    thread_pool_.for_each(group.count * panels, [&](Index task) {
      const Index t = task / panels, first = task % panels * kPanel;
      const double* const m = state_ + group.start + t * d * depth;
      const double weight = weight_of(t);
      double* const to = factors.of(t).at(first, 0);
      for (Index k = 0; k < depth; ++k)
        for (Index f = first; f < first + kPanel; ++f)
          to[k * kPanel + f - first] = f >= d ? 0 : weight * m[side ? k * d + f : f * depth + k];
    });
    return factors;
  }

  // Some centred rows of a member times a packed matrix of `width` columns, a tile for each 64.
  static void add_product(const Member& from, Span rows, Panels<double> matrix, Index width,
                          bool add, const Buffer<double>& sums) {
    const Span features{0, width}, others{0, from.d};
    for (Index u = 0; u < others.tiles(); ++u) {
      TileBuffer<double> centred;
      const Span span = others.tile(u);
      from.template read<true>(
          rows, span, [&](Index i, Index k, Wide v) { store(centred.data + i * kTile + k, v); });
      for (Index t = 0; t < features.tiles(); ++t)
        multiply(TileFactor<double, false>{centred.data}, matrix.from(t * kTile, span.begin),
                 {rows.size, features.tile(t).size, span.size, add || u > 0}, &sums[t * kTileSize]);
    }
  }

  const Input (&inputs_)[2];
  CovarianceLayout layout_;
  Estimator estimator_;
  Index n_, outputs_, classes_;
  ThreadPool thread_pool_;
  double* state_;
};

}  // namespace hsic
