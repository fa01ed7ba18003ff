// HSIC with linear kernels, in time linear in n. With centred rows and M = XᵀY, it is scale |M|².
// The unbiased estimator takes the diagonals back off, which are the rows' squared norms.
//
// The rows are read once for M. The mean of a few rows is taken off them, and what is then left of
// the means is taken off M. The products of a block of rows are float32, and the blocks are added
// in float64. Each block is first multiplied by a factor of its own, and its products are divided
// by the square of that. Otherwise data with few distinct values would round the same way in every
// block, and the errors would add up as n, not as its root.
//
// M may be a small remainder of its terms. Such pairs are summed once more, all in float64.
#pragma once

#include <cmath>
#include <numeric>

#include "../shared/alignment.h"
#include "covariance_rows.h"

namespace hsic {

class Covariances {
 public:
  Covariances(const CovariancePlan& plan, const CovarianceState& state, void* const* tensors,
              int threads)
      : plan_(plan),
        state_(state),
        tensors_(tensors),
        thread_pool_{plan.work < 1e6 ? 1 : threads} {}

  // Fills in the state.
  void sum(bool in_float64) {
    // Rows that fit one vector of float64 gain nothing from float32.
    in_float64 |= plan_.is_double || plan_.widest <= kWideLanes;
    *state_.needs_float64 = in_float64;
    std::vector<char> wanted(plan_.pairs.size(), true);
    choose_centres();
    in_float64 ? sum_pairs<double>(wanted, true) : sum_pairs<float>(wanted, true);
    if (!plan_.estimator.diagonal) measure_rows();
    finish(wanted);
    if (!in_float64 && find_doubts(wanted)) sum_pairs<double>(wanted, false), finish(wanted);
    *state_.little_left = false;
    for (Index l = 0; l < plan_.count(); ++l)
      if (leaves_less(l, plan_.is_double ? 1e-4 : 1e-8)) *state_.little_left = true;
  }

 private:
  using Tile = CovariancePlan::Tile;

  static constexpr Index kSampleRows = 64;
  // In float32, |M| is off by up to 1e-6 of the root of its noise. The noise of unrelated inputs is
  // about |M|², and may be so many times that.
  static constexpr double kMostNoise = 3;
  // A layer's mean square, and its inverse. Beyond this, products leave the range of float32.
  static constexpr double kRange = 0x1p80;

  // What the threads add up, apart, over one part of the rows.
  struct Part {
    double *entries, *totals, *traces;  // For each tile's entries, each column and each strip.
    double* noises;                     // Two for each tile.
  };

  StripReader reader() const { return {plan_, state_, tensors_}; }

  // Whether CKA divides by less than this share of a layer's |M|². The unbiased estimator takes
  // nearly all of it away if one row is wild, and with it the digits of every pair of that layer.
  bool leaves_less(Index l, double share) const {
    return plan_.cka && state_.hsic[l] < share * plan_.estimator.scale * state_.pairs[l].squares;
  }

  // The mean of a few rows, seen from the first, so that constant columns come out as exact zeros.
  void choose_centres() const {
    std::fill_n(state_.centres, plan_.columns, 0.0);
    const Index count = std::min(kSampleRows, plan_.n), runs = std::min<Index>(count, 8);
    thread_pool_.for_each(plan_.strips.size(), [&](Index s) {
      StripReader rows = reader();
      double* const centre = state_.centres + plan_.strips[s].column;
      Wide sums[StripReader::kVectors] = {};
      const auto add = [&](Span some) {
        rows.read<false>(s, some, [&](Index, int v, Wide x) { sums[v] += x; });
      };
      const auto move_centre = [&](Index rows_added) {
        for (Index k = 0; k < plan_.strips[s].cols.size; k += kWideLanes)
          store(centre + k, load(centre + k) +
                                std::exchange(sums[k / kWideLanes], Wide{}) / double(rows_added));
      };
      add({0, 1}), move_centre(1);
      for (Index run = 0; run < runs; ++run) {
        const Span around = Span{0, plan_.n}.cut(run, runs);
        add({around.begin + (around.size - count / runs) / 2, count / runs});
      }
      move_centre(count / runs * runs);
    });
  }

  // Writes the wanted pairs' covariances and sums, from products of type T.
  template <class T>
  void sum_pairs(const std::vector<char>& wanted, bool finds_means) const {
    const Index jobs = plan_.jobs.size(), tiles = plan_.tiles.size(), strips = plan_.strips.size();
    const Index threads = thread_pool_.threads;
    // With few jobs, threads share each by its rows.
    const Index count = std::min({threads, divide_up(4 * threads, jobs), divide_up(plan_.n, 64)});
    const Index small = round_up(plan_.columns + strips + 2 * tiles, 16);
    const Buffer<double> others((count - 1) * plan_.entries), sums(count * small);
    std::fill_n(sums.data(), count * small, 0.0);
    std::vector<Part> parts;
    for (Index p = 0; p < count; ++p) {
      double* const own = &sums[p * small];
      parts.push_back({p ? &others[(p - 1) * plan_.entries] : state_.entries, own,
                       own + plan_.columns, own + plan_.columns + strips});
    }
    std::vector<Index> owners(strips);  // The one job that adds up each strip's columns.
    for (Index j = 0; j < jobs; ++j)
      for (const Index t : plan_.jobs[j].tiles)
        owners[plan_.tiles[t].left] = owners[plan_.tiles[t].right] = j;
    thread_pool_.for_each(count * jobs, [&](Index task) {
      const Index p = task / jobs;
      sum_job<T>(task % jobs, Span{0, plan_.n}.cut(p, count), wanted, owners, parts[p]);
    });
    for (Index p = 1; p < count; ++p)
      for (Index k = 0; k < small; ++k) sums[k] += sums[p * small + k];
    if (finds_means) {
      for (Index k = 0; k < plan_.columns; ++k) state_.rests[k] = parts[0].totals[k] / plan_.n;
      for (Index l = 0; l < plan_.count(); ++l) {
        const double* const own = parts[0].traces + plan_.strips_of[l].begin;
        state_.traces[l] = std::accumulate(own, own + plan_.strips_of[l].size, 0.0);
      }
    }
    std::vector<double> squares(tiles);
    thread_pool_.for_each(tiles, [&](Index t) {
      if (wanted[plan_.tiles[t].pair]) squares[t] = finish_tile(plan_.tiles[t], parts);
    });
    for (Index p = 0; p < Index(plan_.pairs.size()); ++p) {
      if (!wanted[p]) continue;
      const auto [left, right] = plan_.pairs[p];
      double total = 0, noises[2] = {};
      for (Index t = plan_.tiles_of[p].begin; t < plan_.tiles_of[p].end(); ++t) {
        const int copies = left == right && !plan_.tiles[t].diagonal() ? 2 : 1;
        total += copies * squares[t];
        for (int k = 0; k < 2; ++k) noises[k] += copies * parts[0].noises[2 * t + k];
      }
      state_.pairs[p] = {total, kSingle<T> ? std::max(noises[0], noises[1]) : 0};
    }
  }

  template <class T>
  void sum_job(Index number, Span rows, const std::vector<char>& wanted,
               const std::vector<Index>& owners, const Part& part) const {
    constexpr Index kRows = 1024 / sizeof(T), kGroup = CovariancePlan::kGroup;
    const CovariancePlan::Job& job = plan_.jobs[number];
    const Index blocks = divide_up(rows.size, kRows), depth = divide_up(rows.size, blocks);
    const Buffer<T> packed(Panels<T>::size_for(2 * kGroup, depth));
    const auto place = [&](Index s) {
      return (plan_.strips[s].group != job.left_group) * kGroup + plan_.strips[s].in_group;
    };
    const auto panels = [&](Index s) {
      return Panels<T>{packed.data(), Panels<T>::stride_for(depth)}.from(place(s));
    };
    StripReader source = reader();
    for (Index b = 0; b < blocks; ++b) {
      stop_if_interrupted();
      const Span some = rows.cut(b, blocks);
      const double factor = kSingle<T> ? 1 + std::fmod((some.begin + 1) * 0.6180339887, 1) : 1;
      bool is_packed[2 * kGroup / kPanel] = {};
      double traces[2 * kGroup / kPanel];
      const auto trace_of = [&](Index s) {  // It packs the strip, the first time.
        const Index slot = place(s) / kPanel;
        if (!std::exchange(is_packed[slot], true)) {
          double* const totals = owners[s] == number ? part.totals : nullptr;
          traces[slot] = pack(source, s, some, factor, panels(s), totals);
          if (totals) part.traces[s] += traces[slot];
        }
        return traces[slot];
      };
      for (const Index t : job.tiles) {
        const Tile& tile = plan_.tiles[t];
        if (!wanted[tile.pair]) continue;
        // Rounding is relative to the sums on the way. Those of unrelated columns are this large,
        part.noises[2 * t] += trace_of(tile.left) * trace_of(tile.right) / some.size;
        TileBuffer<T> products;
        double* const entries = part.entries + tile.start;
        const Prefetch next{entries, Index(tile.height * tile.stride * sizeof(double))};
        multiply(panels(tile.left), panels(tile.right),
                 {tile.height, tile.width, some.size, false, tile.diagonal(), next}, products.data);
        // and those of related ones are as large as the block's own products.
        part.noises[2 * t + 1] +=
            add_block(tile, products.data, 1 / (factor * factor), b > 0, entries);
      }
    }
  }

  // Returns the sum of the squares, and adds each column's sum to `totals`, if there are any.
  template <class T>
  HSIC_ONE_COPY double pack(StripReader& source, Index s, Span rows, double factor, Panels<T> to,
                            double* totals) const {
    const Index width = plan_.strips[s].cols.size;
    Wide sums[StripReader::kVectors] = {}, squares[4] = {};
    source.read<false>(s, rows, [&](Index i, int v, Wide x) __attribute__((always_inline)) {
      sums[v] += x, squares[v % 4] += x * x;
      store_wide(to.at(v * kWideLanes, i), kSingle<T> ? x * factor : x);
    });
    if (round_up(width, kWideLanes) % kLanes<T>)
      for (Index i = 0; i < rows.size; ++i)
        store_wide(to.at(round_up(width, kWideLanes), i), Wide{});
    _Pragma("GCC unroll 8") for (int v = 0; v < StripReader::kVectors; ++v) {
      if (!totals || v * kWideLanes >= width) break;
      double* const total = totals + plan_.strips[s].column + v * kWideLanes;
      store(total, load(total) + sums[v]);
    }
    return sum_lanes<double>(squares[0] + squares[1] + squares[2] + squares[3]);
  }

  // Adds a block's products to a tile's entries, and returns the sum of their squares.
  template <class T>
  static double add_block(const Tile& tile, const T* products, double factor, bool add,
                          double* entries) {
    const Index height = tile.height, stride = tile.stride;
    const bool diagonal = tile.diagonal();
    Wide squares{};
    for (Index i = 0; i < height; ++i) {
      Wide row{};
      for (Index j = diagonal ? i / kWideLanes * kWideLanes : 0; j < stride; j += kWideLanes) {
        const Wide x = load_wide(products + i * kTile + j) * factor;
        store(entries + i * stride + j, add ? load(entries + i * stride + j) + x : x);
        row += x * x;
      }
      squares += row;
    }
    return sum_lanes<double>(squares);
  }

  // Adds up the parts of a tile, centres it, and returns the sum of its squares.
  double finish_tile(const Tile& tile, const std::vector<Part>& parts) const {
    const double* const left = state_.rests + plan_.strips[tile.left].column;
    const double* const right = state_.rests + plan_.strips[tile.right].column;
    double* const entries = state_.entries + tile.start;
    Wide squares{};
    for (Index i = 0; i < tile.height; ++i) {
      double* const row = entries + i * tile.stride;
      const Index first = tile.diagonal() ? i / kWideLanes * kWideLanes : 0;
      for (Index j = 0; j < first; ++j) row[j] = entries[j * tile.stride + i];
      for (Index j = first; j < tile.stride; j += kWideLanes) {
        Wide sum{};
        for (const Part& part : parts) sum += load(part.entries + tile.start + i * tile.stride + j);
        store(row + j, sum - plan_.n * left[i] * load(right + j));
      }
      Wide own{};
      for (Index j = 0; j < tile.stride; j += kWideLanes) own += load(row + j) * load(row + j);
      squares += own;
    }
    return sum_lanes<double>(squares);
  }

  void measure_rows() const {
    const Span all{0, plan_.n};
    thread_pool_.for_each(plan_.layers.size() * all.tiles(), [&](Index task) {
      const Index l = task / all.tiles();
      const Span rows = all.tile(task % all.tiles());
      StripReader source = reader();
      Wide sums[kTile] = {};
      for (Index s = plan_.strips_of[l].begin; s < plan_.strips_of[l].end(); ++s)
        source.read<true>(s, rows, [&](Index i, int, Wide x) { sums[i] += x * x; });
      for (Index i = 0; i < rows.size; ++i)
        state_.norms[l * plan_.n + rows.begin + i] = sum_lanes<double>(sums[i]);
    });
  }

  // Without its diagonal, each row of a centred linear Gram matrix sums to minus its own norm.
  void finish(const std::vector<char>& wanted) const {
    const Estimator& estimator = plan_.estimator;
    const Index n = plan_.n;
    (estimator.diagonal ? ThreadPool{} : thread_pool_).for_each(wanted.size(), [&](Index p) {
      if (!wanted[p]) return;
      const double* const k = state_.norms + !estimator.diagonal * plan_.pairs[p][0] * n;
      const double* const l = state_.norms + !estimator.diagonal * plan_.pairs[p][1] * n;
      Wide products{}, k_total{}, l_total{};
      for (Index i = 0; !estimator.diagonal && i < n; i += kWideLanes) {
        const Wide a = load_some(k + i, n - i), b = load_some(l + i, n - i);
        products += a * b, k_total += a, l_total += b;
      }
      const double own = sum_lanes<double>(products);
      state_.hsic[p] = estimator.hsic(state_.pairs[p].squares - own, own,
                                      sum_lanes<double>(k_total) * sum_lanes<double>(l_total));
    });
  }

  // Marks the pairs for which float32 may miss the contract, and returns whether there are any. An
  // unbiased value is judged against the biased one. A NaN is in doubt.
  bool find_doubts(std::vector<char>& in_doubt) const {
    const auto in_range = [&](Index l) {
      const double mean_square = state_.traces[l] / plan_.n / plan_.layers[l].d;
      return mean_square == 0 || (mean_square < kRange && mean_square * kRange > 1);
    };
    for (Index p = 0; p < Index(plan_.pairs.size()); ++p) {
      const auto [left, right] = plan_.pairs[p];
      const auto [squares, noise] = state_.pairs[p];
      const bool fits = in_range(left) && in_range(right);
      if (!fits) *state_.needs_float64 = true;
      in_doubt[p] = !(fits && squares < INFINITY && noise <= kMostNoise * squares) ||
                    leaves_less(left, 0.5) || leaves_less(right, 0.5);
      // Inputs that are aligned get exactly 1, not the number below it.
      const double terms[3] = {state_.hsic[p], state_.hsic[plan_.cka * left],
                               state_.hsic[plan_.cka * right]};
      const double gap = plan_.cka ? std::abs(1 - terms[0] * alignment_slope(terms, 0)) : 1;
      if (gap > 1e-12 && gap < 1e-6) in_doubt[p] = in_doubt[left] = in_doubt[right] = true;
    }
    return std::count(in_doubt.begin(), in_doubt.end(), true);
  }

  const CovariancePlan& plan_;
  const CovarianceState& state_;
  void* const* tensors_;
  ThreadPool thread_pool_;
};

}  // namespace hsic
