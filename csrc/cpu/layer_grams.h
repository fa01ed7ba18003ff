// CKA's terms for many wide layers, from each one's linear Gram matrix.
//
// A pair's HSIC is the sum of the products of two centred matrices. Each entry is centred in
// float64 as it is read, so nothing large cancels in that sum. The layers whose float32 entries
// shared/accuracy.h does not vouch for are computed once more, in float64.
#pragma once

#include <cmath>
#include <numeric>

#include "../shared/accuracy.h"
#include "../shared/numerics.h"
#include "layer_gram.h"

namespace hsic {

// What a forward pass leaves for the backward pass.
struct GramState : StateLayout {
  // Of a matrix before centring: the sums of the squares and of the fourth powers of the entries
  // that the estimator counts, and the largest entry.
  struct Sizes {
    double squares, fourth_powers, largest;
  };

  GramState(const LayerPairs& asked, void* memory, bool is_double)
      : StateLayout{memory},
        is_double(is_double),
        line(round_up(asked.n, kWideLanes)),
        entries(whole_matrix(asked.n).tiles() * kTileSize) {
    needs_float64 = take(1), hsic = take(asked.pairs.size()), sizes = take<Sizes>(asked.count());
    offsets = take(asked.count() * line), diagonals = take(asked.count() * line);
    tiles = take<char>(asked.count() * entries * (is_double ? 8 : 4));
  }

  template <class T>
  T* tiles_of(Index layer) const {
    return reinterpret_cast<T*>(tiles) + layer * entries;
  }

  bool is_double;         // The type of the tiles.
  Index line, entries;    // The room for a layer's offsets or diagonal, and for its tiles.
  double* needs_float64;  // Not zero if the backward pass cannot be float32.
  double* hsic;           // Of each pair.
  Sizes* sizes;
  double* offsets;    // Entry (i, j) is centred by taking off offsets i and j.
  double* diagonals;  // Centred in that way.
  char* tiles;
};

class LayerGrams {
 public:
  LayerGrams(const LayerPairs& asked, const GramState& state, void* const* tensors, int threads)
      : asked_(asked),
        state_(state),
        tensors_(tensors),
        matrix_(whole_matrix(asked.n)),
        thread_pool_(threads_for(asked, threads)),
        exact_(asked.count()),
        spare_(asked.count()) {}

  static ThreadPool threads_for(const LayerPairs& asked, int threads) {
    Index columns = 0;
    for (const Layer& layer : asked.layers) columns += layer.d + 64;
    return ThreadPool::for_job(threads, 1, asked.n, columns);
  }

  // Fills in the state.
  void sum() {
    std::vector<Index> single, exact;
    for (Index l = 0; l < asked_.count(); ++l)
      (state_.is_double || asked_.layers[l].type == Storage::float64 ? exact : single).push_back(l);
    *state_.needs_float64 = false;
    write<float>(single);
    do {
      write<double>(exact);
      multiply_pairs();
      exact = find_doubts();
    } while (!exact.empty());
  }

  void write_triangles(double* triangles) const {
    const Index n = asked_.n;
    thread_pool_.for_each(asked_.count() * matrix_.tiles(), [&](Index task) {
      const Index l = task / matrix_.tiles();
      const Tile tile = matrix_.tile(task % matrix_.tiles());
      TileBuffer<double> centred;
      centre(l, tile, {0, tile.rows.size}, kTile, centred.data);
      if (state_.hsic[l] == 0) std::fill_n(centred.data, kTileSize, 0.0);
      for (Index i = 0; i < tile.rows.size; ++i) {
        const Index row = tile.rows.begin + i, first = tile.diagonal() ? i + 1 : 0;
        const Index before = (l + 1) * triangle(n - 1) - triangle(n - 1 - row);
        std::copy_n(centred.data + i * kTile + first, tile.cols.size - first,
                    triangles + before + (tile.cols.begin + first - row - 1));
      }
    });
  }

 private:
  static constexpr Index kSlice = 8;  // Rows of a tile, which fit the cache for all layers at once.

  template <class T>
  void write(const std::vector<Index>& layers) {
    if (layers.empty()) return;
    std::vector<typename GramWriter<T>::Target> targets;
    for (const Index l : layers) {
      T* tiles = state_.tiles_of<T>(l);
      if constexpr (!kSingle<T>) {
        if (!state_.is_double) spare_[l].grow(state_.entries), tiles = spare_[l].data();
        exact_[l] = tiles, *state_.needs_float64 = true;
      }
      targets.push_back({l, tiles});
    }
    GramWriter<T>(asked_, tensors_, thread_pool_).write(targets);
    thread_pool_.for_each(targets.size(), [&](Index t) {
      measure(targets[t].layer, targets[t].tiles, targets[t].noise);
    });
  }

  // Finds a matrix's offsets and sizes. It sets the diagonal to zero if that does not count.
  template <class T>
  void measure(Index l, T* tiles, double noise) const {
    const Estimator& estimator = asked_.estimator;
    double* const sums = state_.offsets + l * state_.line;
    double* const diagonal = state_.diagonals + l * state_.line;
    std::fill_n(sums, state_.line, 0.0);
    GramState::Sizes sizes{noise, 0, 0};
    for (Index t = 0; t < matrix_.tiles(); ++t) {
      const Tile tile = matrix_.tile(t);
      T* const entries = tiles + t * kTileSize;
      for (Index i = 0; tile.diagonal() && i < tile.rows.size; ++i)
        diagonal[tile.rows.begin + i] = entries[i * kTile + i];
      if (!estimator.diagonal) clear_diagonal(tile, entries);
      Wide squares{}, fourth_powers{};
      for (Index i = 0; i < tile.rows.size; ++i) {
        Wide row{}, own_squares{}, own_powers{};
        for (Index j = 0; j < tile.cols.size; j += kWideLanes) {
          const Wide x = load_wide(entries + i * kTile + j), square = x * x;
          row += x, own_squares += square, own_powers += square * square;
          store(sums + tile.cols.begin + j, load(sums + tile.cols.begin + j) + x);
        }
        if (!tile.diagonal()) sums[tile.rows.begin + i] += sum_lanes<double>(row);
        squares += own_squares, fourth_powers += own_powers;
      }
      sizes.squares += (tile.diagonal() ? 1 : 2) * sum_lanes<double>(squares);
      sizes.fourth_powers += (tile.diagonal() ? 1 : 2) * sum_lanes<double>(fourth_powers);
    }
    const double total = std::accumulate(sums, sums + asked_.n, 0.0);
    for (Index i = 0; i < asked_.n; ++i) {
      sizes.largest = std::max(sizes.largest, diagonal[i]);
      sums[i] = estimator.row * sums[i] - estimator.total / 2 * total;
      diagonal[i] -= 2 * sums[i];
    }
    state_.sizes[l] = sizes;
  }

  // Some rows of a tile, centred, with zeros where there is no entry that counts.
  void centre(Index l, const Tile& tile, Span rows, Index stride, double* to) const {
    const double* const offsets = state_.offsets + l * state_.line;
    const Index width = tile.cols.size;
    const auto from = [&](const auto* tiles) {
      for (Index i = rows.begin; i < rows.end(); ++i, to += stride) {
        const auto* const row = tiles + tile.index * kTileSize + i * kTile;
        const double own = offsets[tile.rows.begin + i];
        for (Index j = 0; j < width; j += kWideLanes)
          store(to + j, load_wide(row + j) - own - load(offsets + tile.cols.begin + j));
        std::fill(to + width, to + round_up(width, kWideLanes), 0.0);
        if (tile.diagonal() && !asked_.estimator.diagonal) to[i] = 0;
      }
    };
    exact_[l] ? from(exact_[l]) : from(state_.tiles_of<float>(l));
  }

  void multiply_pairs() const {
    constexpr Index kSlices = kTile / kSlice, kRoom = kSlice * kTile + 8;
    const Index pairs = asked_.pairs.size(), slices = matrix_.tiles() * kSlices;
    const Index parts = std::min<Index>(slices, 4 * thread_pool_.threads);
    std::vector<double> sums(parts * pairs);
    thread_pool_.for_each(parts, [&](Index part) {
      const Buffer<double> centred(asked_.count() * kRoom);
      const Span own = Span{0, slices}.cut(part, parts);
      for (Index slice = own.begin; slice < own.end(); ++slice) {
        const Tile tile = matrix_.tile(slice / kSlices);
        const Index top = slice % kSlices * kSlice, height = std::min(kSlice, tile.rows.size - top);
        if (height <= 0) continue;
        stop_if_interrupted();
        const Index width = round_up(tile.cols.size, kWideLanes), size = kSlice * width;
        for (Index l = 0; l < asked_.count(); ++l) {
          centre(l, tile, {top, height}, width, &centred[l * kRoom]);
          std::fill(&centred[l * kRoom + height * width], &centred[l * kRoom + size], 0.0);
        }
        for (Index p = 0; p < pairs; ++p) {
          const double* const k = &centred[asked_.pairs[p][0] * kRoom];
          const double* const l = &centred[asked_.pairs[p][1] * kRoom];
          Wide found[4] = {};
          for (Index at = 0; at < size; at += 4 * kWideLanes)
            for (int v = 0; v < 4; ++v)
              found[v] += load(k + at + v * kWideLanes) * load(l + at + v * kWideLanes);
          sums[part * pairs + p] += (tile.diagonal() ? 1 : 2) *
                                    sum_lanes<double>(found[0] + found[1] + found[2] + found[3]);
        }
      }
    });
    for (Index p = 0; p < pairs; ++p) {
      double total = 0;
      for (Index part = 0; part < parts; ++part) total += sums[part * pairs + p];
      if (p < asked_.count() && total < kNothingLeft * state_.sizes[p].squares) total = 0;
      state_.hsic[p] = asked_.estimator.scale * total;
    }
  }

  // What the diagonals add to a pair's unbiased HSIC to make it about the biased one.
  double through_diagonals(Index a, Index b) const {
    const double *const k = state_.diagonals + a * state_.line, n = asked_.n;
    const double* const l = state_.diagonals + b * state_.line;
    Wide products{}, k_total{}, l_total{};
    for (Index i = 0; i < asked_.n; i += kWideLanes) {
      const Wide x = load_some(k + i, asked_.n - i), y = load_some(l + i, asked_.n - i);
      products += x * y, k_total += x, l_total += y;
    }
    const double totals = sum_lanes<double>(k_total) * sum_lanes<double>(l_total);
    return asked_.estimator.scale * (sum_lanes<double>(products) * (1 - 2 / n) + totals / n / n);
  }

  bool holds(Index p) const {
    const auto [a, b] = asked_.pairs[p];
    if (exact_[a] && exact_[b]) return true;
    if (a != b && !(state_.hsic[a] > 0 && state_.hsic[b] > 0)) return true;  // CKA is 0 or NaN.
    const double scale = asked_.estimator.scale, cross = state_.hsic[p];
    const double biased = cross + (asked_.estimator.diagonal ? 0 : through_diagonals(a, b));
    accuracy::Moments m{
        double(asked_.n), std::max(std::abs(cross), biased), cross, {}, {}, 1, {1, 1}};
    for (int side = 0; side < 2; ++side) {
      const Index l = asked_.pairs[p][side];
      // float64 entries have no error of their own and no limit to their range, so they count as a
      // centred matrix of size 1. By Cauchy-Schwarz, the fourth powers bound the sum of (K∘L)².
      const double unit = exact_[l] ? std::sqrt(state_.hsic[l]) : 1;
      m.size /= unit, m.cross /= unit;
      m.centred[side] = exact_[l] ? 1 : state_.hsic[l];
      m.whole[side] = exact_[l] ? 1 : scale * state_.sizes[l].squares;
      m.squared_terms *= scale * std::sqrt(state_.sizes[l].fourth_powers) / unit / unit;
    }
    return accuracy::judge(m, true).value;
  }

  // The layers that are next to be computed in float64. One that fails with itself comes first,
  // and may save those that it meets.
  std::vector<Index> find_doubts() const {
    std::vector<char> in_doubt(asked_.count());
    for (Index p = 0; p < Index(asked_.pairs.size()); ++p) {
      if (p == asked_.count() && std::count(in_doubt.begin(), in_doubt.end(), true)) break;
      if (!holds(p)) in_doubt[asked_.pairs[p][0]] = in_doubt[asked_.pairs[p][1]] = true;
    }
    std::vector<Index> layers;
    for (Index l = 0; l < asked_.count(); ++l)
      if (in_doubt[l] && !exact_[l]) layers.push_back(l);
    return layers;
  }

  const LayerPairs& asked_;
  const GramState& state_;
  void* const* tensors_;
  Block matrix_;
  ThreadPool thread_pool_;
  std::vector<const double*> exact_;   // Each layer's tiles if they are float64, or null.
  std::vector<Buffer<double>> spare_;  // They lie here if the state has room only for float32.
};

}  // namespace hsic
