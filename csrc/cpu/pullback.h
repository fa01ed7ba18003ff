// From a symmetric G = d(result)/dK to the gradients of the rows and of the bandwidth:
//
//   dx_i = -2/sigma² sum over j of W_ij (x_i - x_j),  dsigma = sum of W∘s / sigma,  W = G∘slope
//   dx_i = 2 sum over j of G_ij x_j                   for the linear kernel
//   dK = G                                            for a precomputed matrix
//
// Block by block, in two steps. `add` computes each tile of W once. `apply` then gives each strip
// of rows to one thread, for the product W X, which reads a tile as it is for its rows and
// transposed for its columns. Near pairs are left out of it and added by direct differences.
//
// For direct rows, `add` takes each tile of W on to its sums of differences, and `apply` adds
// those.
#pragma once

#include "reader.h"
#include "weights.h"

namespace hsic {

// One input's gradients while they are summed over the blocks.
template <class T>
struct GradientSums {
  GradientSums(const Input& input, Gradient gradient)
      : data(static_cast<T*>(gradient.data)),
        sigma(gradient.sigma),
        row_sums(data ? input.count * input.n : 0) {
    if (data) ask_for_huge_pages(data, input.count * input.n * input.d * sizeof(T));
    if (sigma) std::fill_n(sigma, input.count, 0.0);
  }

  T* data;
  double* sigma;
  std::vector<double> row_sums;  // The sums along the rows of W.
};

template <class T>
class Pullback {
 public:
  Pullback(const Input& input, Gradient gradient, Grid grid)
      : linear_(!input.kernel.radial()),
        given_(input.given()),
        to_rows_(gradient.data),
        to_sigma_(gradient.sigma),
        weights_(gradient.wanted() && !given_ ? grid.block_tiles() * kTileSize : 0),
        columns_(grid.block_strips() * divide_up(input.depth(), kTile),
                 Panels<T>::size_for(std::min(input.d, kTile), kTile)),
        near_(to_rows_ && !linear_ ? grid.block_tiles() * kTileSize : 0),
        summaries_(gradient.wanted() ? grid.block_tiles() : 0) {}

  static Index bytes(const Input& input, Grid grid) {
    const Index rows = grid.block_strips() * kTile;
    return (rows * input.depth() + 2 * grid.block_tiles() * kTileSize) * sizeof(T);
  }

  // The tiles that follow are this member's, and G is to be multiplied by `factor`.
  void start(Index member, double factor, GradientSums<T>& totals) {
    member_ = member, factor_ = factor, totals_ = &totals;
  }

  // The margin of `g` must be clear. `pairs` and `slopes` are from Reader::read.
  void add(const Tile& tile, const Reader<T>& reader, const T* g, const T* pairs, const T* slopes) {
    if (given_) return write_gradient(tile, g, reader.frame().n());
    TileSummary& summary = summaries_[tile.index];
    T* const w = weights(tile);
    summary.has_near = false;
    if (linear_) return void(std::copy_n(g, tile.rows.size * kTile, w));
    TileBuffer<T> scratch;
    const bool direct = reader.frame().direct();
    weigh(tile, g, pairs, slopes, direct ? scratch.data : w, summary);
    if (to_sigma_) summary.sigma *= reader.to_s();
    if (!to_rows_) return;
    if (!direct) return sum_lines(tile, w, summary.row_sums, summary.col_sums);
    sum_differences(tile, scratch.data, reader.packed(tile.rows), reader.packed(tile.cols),
                    reader.frame().d(), w);
  }

  // Adds the block's share to the totals.
  void apply(const Block& block, const Frame<T>& frame, ThreadPool thread_pool) {
    if (to_sigma_)
      for (Index t = 0; t < block.tiles(); ++t)
        totals_->sigma[member_] += factor_ * summaries_[t].sigma / frame.sigma();
    if (!to_rows_ || given_) return;
    double* const row_sums = &totals_->row_sums[member_ * frame.n()];
    if (!linear_ && !frame.direct()) collect_row_sums(block, row_sums);
    const Job job{block, frame, totals_->data + member_ * frame.n() * frame.d(), row_sums,
                  2 * factor_ * frame.to_s() * frame.scale()};
    const Span features{0, frame.d()};
    const Index strips = block.strips();
    if (!frame.direct()) columns_.start(strips * features.tiles(), thread_pool, Packer{job});

    // With few strips, threads share a strip by its columns. Neighbouring tasks have the larger
    // factor in common: a part of X if the rows are long, and otherwise a strip of W.
    const bool wide = frame.d() >= block.rows.size;
    const Index parts =
        wide ? features.tiles()
             : std::min(features.tiles(), divide_up(32 * thread_pool.threads - 31, strips));
    thread_pool.for_each(strips * parts, [&](Index task) {
      const Index part = wide ? task / strips : task % parts;
      pull_strip(job, wide ? task % strips : task / parts, features.cut(part, parts, kTile));
    });
  }

 private:
  // What `add` leaves for `apply` about a tile of W: its sums, and its near pairs.
  struct TileSummary {
    T row_sums[kTile], col_sums[kTile];
    double sigma;
    std::uint64_t near[kTile];  // Bit j of word i: the pair's weight is in near_, not in weights_.
    bool has_near;
  };

  struct Job {
    const Block& block;
    const Frame<T>& frame;
    T* out;
    const double* row_sums;
    double factor;
  };

  T* weights(const Tile& tile) const { return &weights_[tile.index * kTileSize]; }

  void write_gradient(const Tile& tile, const T* g, Index n) const {
    TileBuffer<T> scaled;
    each_vector<double>(tile, [&, factor = factor_](Index, Index, Index at) {
      store_wide(scaled.data + at, factor * load_wide(g + at));
    });
    write_tile(tile, scaled.data, n, totals_->data + member_ * n * n, !tile.diagonal());
  }

  // X is packed in pieces of one strip and one tile of features.
  static Panels<T> panels(T* piece) { return {piece, Panels<T>::stride_for(kTile)}; }
  struct Packer {
    const Job& job;
    void operator()(Index piece, T* to) const {
      const Index strips = job.block.strips();
      pack_columns(job.frame, job.block.strip(piece % strips),
                   Span{0, job.frame.d()}.tile(piece / strips), panels(to));
    }
  };
  Panels<T> columns(const Job& job, Span rows, Span features) const {
    const Index piece = features.begin / kTile * job.block.strips() + job.block.strip_of(rows);
    return panels(columns_.get(piece, Packer{job}));
  }

  void weigh(const Tile& tile, const T* g, const T* pairs, const T* slopes, T* w,
             TileSummary& summary) {
    Bits<T> any{};
    each_vector<T>(tile, [&](Index, Index, Index at) {
      __builtin_prefetch(w + at + kTileSize, 1, 2);  // Other threads have read the last W there.
      store(w + at, load(g + at) * load(slopes + at));
      any |= Bits<T>(load(pairs + at));
    });
    clear_margin(tile, w);
    clear_diagonal(tile, w);
    if (to_sigma_) {
      Wide sums[kTile / kWideLanes] = {}, sum{};
      each_vector<double>(tile, [&](Index, Index j, Index at) {
        sums[j / kWideLanes] += load_wide(w + at) * magnitude<double>(load_wide(pairs + at));
      });
      for (Wide part : sums) sum += part;
      summary.sigma = (tile.diagonal() ? 1 : 2) * sum_lanes<double>(sum);
    }
    if (!to_rows_ || !sign_bits<T>(any)) return;
    summary.has_near = true;
    std::fill_n(summary.near, kTile, 0);
    T* const near = &near_[tile.index * kTileSize];
    each_entry_where(
        tile, pairs, [](Vec<T> s) { return s; },
        [&](Index i, Index j) {
          const Index at = i * kTile + j;
          near[at] = std::exchange(w[at], T(0));
          summary.near[i] |= std::uint64_t(near[at] != 0 && pairs[at] != 0) << j;
        });
  }

  void collect_row_sums(const Block& block, double* sums) const {
    for (Index t = 0; t < block.tiles(); ++t) {
      const Tile tile = block.tile(t);
      for (Index j = 0; j < tile.cols.size; ++j)
        sums[tile.cols.begin + j] += summaries_[t].col_sums[j];
      if (tile.diagonal()) continue;
      for (Index i = 0; i < kTile; ++i) sums[tile.rows.begin + i] += summaries_[t].row_sums[i];
    }
  }

  __attribute__((noinline)) static void pack_columns(const Frame<T>& frame, Span rows,
                                                     Span features, Panels<T> to) {
    const Index stride = frame.row_stride();
    for (Index k = 0; k < features.size; k += kLanes<T>) {
      const auto map = frame.map(features.begin + k);
      const T* const from = frame.row(rows.begin) + features.begin + k;
      T* const lines = to.at(k, 0);
      for (Index i = 0; i < rows.size; ++i)
        store(lines + i * kPanel, map(load_some(from + i * stride, features.size - k)));
    }
  }

  // Until its last block, `out` holds the sum of W_ij x_j, less what near pairs give.
  void pull_strip(const Job& job, Index strip, Span features) const {
    const Block& block = job.block;
    const Span rows = block.strip(strip), others = block.across(strip);
    const Index d = job.frame.d();
    const auto [first, last] = block.ends(strip);
    const bool started = pull_near(job, rows, others, features, first) || !first;
    // Two factors, because a float32 gradient may be in range where their product is not.
    const double root = power_of_two(std::isnormal(job.factor) ? exponent_of(job.factor) / 2 : 0);
    const T factors[2] = {T(root), T(job.factor / root)};

    for (Index t = 0; t < features.tiles(); ++t) {
      const Span part = features.tile(t);
      TileBuffer<T> product;
      const bool direct = job.frame.direct();
      direct ? gather_differences(job, rows, others, product.data)
             : multiply_strip(job, rows, others, part, product.data);
      const Panels<T> own = last && !direct ? columns(job, rows, part) : Panels<T>{};
      for (Index i = 0; i < rows.size; ++i) {
        T* const out = job.out + (rows.begin + i) * d + part.begin;
        const T row_sum = T(job.row_sums[rows.begin + i]);
        for (Index k = 0; k < part.size; k += kLanes<T>) {
          Vec<T> sum = load(product.data + i * kTile + k);
          if (started) sum += load_some(out + k, part.size - k);
          if (own.data) sum -= row_sum * load(own.at(k, i));
          if (last) sum = sum * factors[0] * factors[1];
          store_some(out + k, sum, part.size - k);
        }
      }
    }
  }

  // W X, for one strip of rows and one tile of features.
  void multiply_strip(const Job& job, Span rows, Span others, Span part, T* product) const {
    for (Index u = 0; u < others.tiles(); ++u) {
      const Span other = others.tile(u);
      const T* const w = weights(job.block.tile(rows, other));
      // Another thread may have written the next tile.
      const Span after = u + 1 < others.tiles() ? others.tile(u + 1) : others.tile(0);
      const Prefetch next{weights(job.block.tile(rows, after)),
                          others.tiles() > 1 ? Index(kTileSize * sizeof(T)) : 0};
      const auto times = [&](auto left) {
        multiply(left, columns(job, other, part),
                 {rows.size, part.size, other.size, u > 0, false, next}, product);
      };
      rows.begin < other.begin ? times(TileFactor<T, false>{w}) : times(TileFactor<T, true>{w});
    }
  }

  // The sum of W_ij (x_j - x_i), for one strip of direct rows.
  void gather_differences(const Job& job, Span rows, Span others, T* sums) const {
    const Index d = job.frame.d();
    for (Index k = 0; k < d; k += kLanes<T>)
      for (Index i = 0; i < rows.size; i += kLanes<T>) {
        Vec<T> v[kLanes<T>] = {};
        for (Index u = 0; u < others.tiles(); ++u) {
          const Span other = others.tile(u);
          const T* const lines =
              weights(job.block.tile(rows, other)) + (rows.begin < other.begin ? d * kTile : 0);
          HSIC_UNROLL
          for (int r = 0; r < kLanes<T>; ++r)
            if (k + r < d) v[r] += load(lines + (k + r) * kTile + i);
        }
        transpose<T>(v);
        HSIC_UNROLL
        for (int r = 0; r < kLanes<T>; ++r) store(sums + (i + r) * kTile + k, v[r]);
      }
  }

  // Adds the near pairs by direct differences. Returns whether it wrote to `out`.
  bool pull_near(const Job& job, Span rows, Span others, Span features, bool first) const {
    const Block& block = job.block;
    const Frame<T>& frame = job.frame;
    const T scale = frame.scale();
    const auto out = [&](Index i) { return job.out + i * frame.d() + features.begin; };
    bool wrote = false;
    for (Index t = 0; t < others.tiles(); ++t) {
      const Span other = others.tile(t);
      const bool mirrored = other.begin < rows.begin;
      const Tile tile = block.tile(rows, other);
      const TileSummary& summary = summaries_[tile.index];
      if (!summary.has_near) continue;
      if (!std::exchange(wrote, true) && first)
        for (Index i = rows.begin; i < rows.end(); ++i) std::fill_n(out(i), features.size, T(0));
      for (Index i = 0; i < tile.rows.size; ++i)
        for (std::uint64_t bits = summary.near[i]; bits; bits &= bits - 1) {
          const Index j = __builtin_ctzll(bits);
          const T weight = near_[tile.index * kTileSize + i * kTile + j];
          const Index own = rows.begin + (mirrored ? j : i);
          const T* a = frame.row(own) + features.begin;
          const T* b = frame.row(other.begin + (mirrored ? i : j)) + features.begin;
          T* const to = out(own);
          // The tail is scalar: a masked store would stall the next pair's load.
          Index k = 0;
          for (; k + kLanes<T> <= features.size; k += kLanes<T>)
            store(to + k, load(to + k) + weight * ((load(b + k) - load(a + k)) * scale));
          for (; k < features.size; ++k) to[k] += weight * ((b[k] - a[k]) * scale);
        }
    }
    return wrote;
  }

  bool linear_, given_, to_rows_, to_sigma_;
  Index member_ = 0;
  double factor_ = 0;
  GradientSums<T>* totals_ = nullptr;
  Buffer<T> weights_;
  PanelCache<T> columns_;
  Buffer<T> near_;
  Buffer<TileSummary> summaries_;
};

}  // namespace hsic
