// The gradients of wide layers, from the stored Gram matrices.
//
// A layer's gradient is W X, where W is the weighted sum of the centred matrices of all the layers
// that it meets. So it takes one product, however many pairs it is in. As with covariances, a
// float32 gradient is measured against its terms afterwards.
#pragma once

#include "layer_grams.h"

namespace hsic {

// T is the type of the state's tiles too.
template <class T>
class LayerGramGradients {
 public:
  // `slopes` has the derivative by each pair's HSIC.
  LayerGramGradients(const LayerPairs& asked, const GramState& state, void* const* tensors,
                     const std::vector<double>& slopes, int threads)
      : asked_(asked),
        state_(state),
        tensors_(tensors),
        slopes_(slopes),
        matrix_(whole_matrix(asked.n)),
        thread_pool_(LayerGrams::threads_for(asked, threads)),
        weights_(state.entries) {}

  // Writes these layers' gradients, and returns the layers for which T may not have been enough.
  std::vector<Index> write(const std::vector<Index>& layers, void* const* gradients) const {
    std::vector<Index> in_doubt;
    for (const Index l : layers) {
      std::vector<Term> terms;
      double squares = 0;
      for (Index p = 0; p < Index(asked_.pairs.size()); ++p) {
        const auto [a, b] = asked_.pairs[p];
        if ((a != l && b != l) || slopes_[p] == 0) continue;
        const Term term{a + b - l, asked_.gradient_factor(p, slopes_[p])};
        squares += term.factor * term.factor * state_.sizes[term.layer].squares;
        terms.push_back(term);
      }
      // W is divided by this, to keep it in the range of float32.
      const double unit = kSingle<T> && squares > 0 ? std::sqrt(squares) : 1;
      add_matrices(terms, unit);
      const double found = pull(asked_.layers[l], unit, gradients);
      if (kSingle<T> && !(squares * state_.sizes[l].largest <= asked_.kMostCancelled * found))
        in_doubt.push_back(l);
    }
    return in_doubt;
  }

 private:
  struct Term {
    Index layer;
    double factor;
  };

  void add_matrices(std::vector<Term>& terms, double unit) const {
    constexpr int kVectors = 8;
    std::vector<double> offsets(round_up(asked_.n, kTile));
    for (Term& term : terms) {
      term.factor /= unit;
      for (Index i = 0; i < asked_.n; ++i)
        offsets[i] += term.factor * state_.offsets[term.layer * state_.line + i];
    }
    thread_pool_.for_each(matrix_.tiles(), [&](Index t) {
      const Tile tile = matrix_.tile(t);
      T* const to = &weights_[t * kTileSize];
      // Whole lines of a tile are quickest. What lies past its last column is never used.
      for (Index i = 0; i < tile.rows.size; ++i)
        for (Index j = 0; j < tile.cols.size; j += kVectors * kWideLanes) {
          Wide sums[kVectors] = {};
          for (const Term& term : terms) {
            const T* const from = state_.tiles_of<T>(term.layer) + t * kTileSize + i * kTile + j;
            HSIC_UNROLL
            for (int v = 0; v < kVectors; ++v)
              sums[v] += term.factor * load_wide(from + v * kWideLanes);
          }
          HSIC_UNROLL
          for (int v = 0; v < kVectors; ++v) {
            const Index col = j + v * kWideLanes;
            store_wide(to + i * kTile + col, sums[v] - offsets[tile.rows.begin + i] -
                                                 load(&offsets[tile.cols.begin + col]));
          }
        }
      if (!asked_.estimator.diagonal) clear_diagonal(tile, to);
    });
  }

  // Writes unit W X, and returns the sum of its squares.
  double pull(const Layer& layer, double unit, void* const* gradients) const {
    const Index n = asked_.n, down = matrix_.rows.tiles();
    // A task packs as many columns of all rows as fit the cache, and may take only some rows of W.
    const Index most = std::clamp<Index>(1024 / n * kTile, kTile, ColumnReader<T>::kWidest);
    const Index across = divide_up(layer.d, most), threads = thread_pool_.threads;
    const Index parts =
        std::min(down, across >= 4 * threads ? 1 : threads / std::gcd(across, threads));
    std::vector<double> squares(across * parts);
    thread_pool_.for_each(across * parts, [&](Index task) {
      const Span cols = Span{0, layer.d}.cut(task / parts, across, kPanel);
      const Span own = Span{0, down}.cut(task % parts, parts);
      const Buffer<T> packed(Panels<T>::size_for(cols.size, n));
      const Panels<T> x{packed.data(), Panels<T>::stride_for(n)};
      ColumnReader<T> source(layer, n, tensors_);
      source.select(cols);
      source.pack_columns({0, n}, x);
      for (Index row = own.begin; row < own.end(); ++row)
        for (Index strip = 0; strip < cols.tiles(); ++strip) {
          stop_if_interrupted();
          const Span rows = matrix_.rows.tile(row), part = cols.tile(strip);
          TileBuffer<T> out;
          for (Index col = 0; col < down; ++col) {
            const Span others = matrix_.rows.tile(col);
            const T* const w = &weights_[matrix_.tile(rows, others).index * kTileSize];
            const Panels<T> right = x.from(strip * kTile, others.begin);
            const Product product{rows.size, part.size, others.size, col > 0};
            col < row ? multiply(TileFactor<T, true>{w}, right, product, out.data)
                      : multiply(TileFactor<T, false>{w}, right, product, out.data);
          }
          Wide sum{};
          for (Index i = 0; i < rows.size; ++i) {
            Wide line{};
            for (Index j = 0; j < part.size; j += kWideLanes) {
              const Wide v = unit * load_wide(out.data + i * kTile + j);
              line += v * v, store_wide(out.data + i * kTile + j, v);
            }
            sum += line;
          }
          squares[task] += sum_lanes<double>(sum);
          layer.write_gradient(gradients, rows, part, out.data);
        }
    });
    return std::accumulate(squares.begin(), squares.end(), 0.0);
  }

  const LayerPairs& asked_;
  const GramState& state_;
  void* const* tensors_;
  const std::vector<double>& slopes_;
  Block matrix_;
  ThreadPool thread_pool_;
  Buffer<T> weights_;  // The tiles of W.
};

}  // namespace hsic
