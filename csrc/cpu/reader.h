// Tiles of one member's Gram matrix, less a typical value, and of the kernel's slope.
//
// Centring removes any constant. Taking a typical one off first, with expm1 where the kernel is
// near 1, leaves the digits that centring would otherwise cancel.
#pragma once

#include "kernels.h"
#include "matrices.h"
#include "pairs.h"

namespace hsic {

// Where one block's tiles of an input are stored, if anywhere.
template <class T>
struct Stored {
  enum Content { nothing, room_for_pairs, pairs, values };

  Content content = nothing;
  T* data = nullptr;
  Index member_stride = 0;
  const double* to_s = nullptr;  // For each member, what turns its pairs into s. Null stands for 1.
};

template <class T>
class Reader {
 public:
  // Unless `centred`, the values are the kernel's own.
  Reader(const Input& input, Grid grid, bool centred = true)
      : input_(input), centred_(centred), pairs_(input, grid, centred || input.sigma) {}

  const Frame<T>& frame() const { return pairs_.frame; }

  // What turns the pairs that it returns into s.
  T to_s() const { return to_s_; }

  // A strip of direct rows, in their frame.
  Panels<T> packed(Span rows) const { return pairs_.packed(rows); }

  // An input with one member answers for every member of a batch. Without `values`, only slopes
  // can be read, until it seeks another member.
  void seek(Index member, const Block& block, Stored<T> stored, ThreadPool thread_pool,
            bool values = true) {
    if (input_.count == 1) member = 0;
    stored_ = stored;
    stored_.data += member * stored.member_stride;
    to_s_ = stored.to_s ? T(stored.to_s[member]) : 1;
    if (stored.content == Stored<T>::values) return;
    if (member != member_) select(member, values);
    if (input_.given()) return;
    if (frame().direct() || (stored.content != Stored<T>::pairs && (values || !frame().linear())))
      pairs_.pack(block, thread_pool);
  }

  // Returns the tile of pairs.h, which may be in `scratch`.
  const T* pairs(const Tile& tile, T* scratch) const {
    T* to = stored_.content == Stored<T>::nothing ? scratch : stored_.data + tile.index * kTileSize;
    if (stored_.content != Stored<T>::pairs) pairs_.compute(tile, to);
    return to;
  }

  // Fills `values` and `slopes`, of which one may be null, and returns the tile of pairs. That may
  // be in `scratch`, which may be `values`. The linear kernel has no slopes.
  const T* read(const Tile& tile, T* scratch, T* values, T* slopes = nullptr) const {
    if (!input_.kernel.radial() && !values) return nullptr;
    const bool known = stored_.content == Stored<T>::values;
    if (input_.given() && !known) return copy_given(tile, values);
    const T* from = known ? stored_.data + tile.index * kTileSize : pairs(tile, scratch);
    if (known || frame().linear()) {
      if (values != from)
        each_vector<T>(tile, [&](Index, Index, Index at) { store(values + at, load(from + at)); });
    } else if (values && slopes) {
      evaluate<true, true>(tile, from, values, slopes);
    } else if (values) {
      evaluate<true, false>(tile, from, values, slopes);
    } else {
      evaluate<false, true>(tile, from, values, slopes);
    }
    if (values) clear_margin(tile, values);
    return from;
  }

 private:
  const T* copy_given(const Tile& tile, T* values) const {
    if (input_.kernel.precomputed()) {
      read_symmetric(tile, input_.rows<T>(member_), input_.row_stride, level_.typical, values);
    } else {
      for (Index i = 0; i < tile.rows.size; ++i)
        std::copy_n(
            input_.rows<double>(0) + (tile.rows.begin + i) * input_.row_stride + tile.cols.begin,
            tile.cols.size, values + i * kTile);
    }
    clear_margin(tile, values);
    return values;
  }

  void select(Index member, bool values) {
    member_ = member;
    if (!input_.given()) pairs_.frame.select(member);
    if (!centred_ || !values) return;
    if (input_.kernel.precomputed())
      level_.typical = typical_entry(input_.n, [&](Index i, Index j) {
        return input_.rows<T>(member)[i * input_.row_stride + j];
      });
    if (!input_.kernel.radial()) return;
    const T s = T(frame().typical_distance() * frame().to_s());
    level_ = {input_.kernel.scales_near_one(s)};
    with_kernel_function(input_.kernel, level_,
                         [&](auto function) { level_.typical = function(splat(s)).value[0]; });
  }

  template <bool Values, bool Slopes>
  void evaluate(const Tile& tile, const T* pairs, T* values, T* slopes) const {
    const T to_s = to_s_;
    // Stored tiles are read in order, from far away.
    const T* const ahead = pairs + (stored_.content == Stored<T>::pairs ? kTileSize : 0);
    with_kernel_function(input_.kernel, level_, [=](auto function) {
      // Past the last row it takes what the product left there.
      static_assert(kRegisterRows % kBundle == 0);
      for (Index i = 0; i < tile.rows.size; i += kBundle)
        for (Index j = tile.first_col(i); j < tile.cols.size; j += kLanes<T>) {
          const Index at = i * kTile + j;
          const auto s =
              Bundle<T>::of([&](int r) { return magnitude<T>(load(pairs + at + r * kTile)); }) *
              to_s;
          const auto sample = function(s);
          HSIC_UNROLL
          for (int r = 0; r < kBundle; ++r) {
            __builtin_prefetch(ahead + i * kTile + j * kBundle + r * kLanes<T>, 0, 2);
            if (Values) store(values + at + r * kTile, sample.value.parts[r]);
            if (Slopes) store(slopes + at + r * kTile, sample.slope.parts[r]);
          }
        }
    });
  }

  Input input_;
  bool centred_;
  Pairs<T> pairs_;
  Stored<T> stored_;
  Index member_ = -1;
  Level<T> level_;
  T to_s_ = 1;
};

// Takes offsets i and j off entry (i, j). In float64: a wild row's offset is far larger than what
// is left of its entries.
template <class From, class To>
void centre(const Tile& tile, const From* from, const double* offsets, To* to) {
  alignas(64) double cols[kTile];
  for (Index j = 0; j < tile.cols.size; j += kWideLanes)
    store(cols + j, load_some(offsets + tile.cols.begin + j, tile.cols.size - j));
  const double* rows = offsets + tile.rows.begin;
  each_vector<double>(tile, [&](Index i, Index j, Index at) {
    store_wide(to + at, load_wide(from + at) - (rows[i] + load(cols + j)));
  });
  clear_margin(tile, to);
}

}  // namespace hsic
