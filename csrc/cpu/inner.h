// The inner products of a block's rows, in their frame, a tile at a time. Direct rows give their
// squared distances instead.
//
// Usually the rows are packed whole, and each tile is one product. But a few long rows make too few
// tiles to share, and panels that outgrow the cache. Threads then share the features instead: each
// sums all of the block's products over its part, a slice at a time.
#pragma once

#include "packing.h"
#include "panel_cache.h"

namespace hsic {

template <class T>
class InnerProducts {
 public:
  InnerProducts(const Input& input, Grid grid, bool centred)
      : frame(input, centred),
        // A paired product is exact on the scale of the norms, which is all that a distance can be.
        // The inner product of a short row and a long one would lose digits.
        paired_(has_spare_adders() && !input.kernel.linear()),
        packed_(grid.block_strips(), kHeader + Panels<T>::size_for(kTile, input.depth())) {}

  static Index bytes(const Input& input, Grid grid) {
    return grid.block_strips() * kTile * (input.depth() + 3) * sizeof(T);
  }

  // Makes ready for the tiles of one block, of the member that the frame has selected.
  void pack(const Block& block, ThreadPool thread_pool) {
    block_ = block;
    const Index slices = divide_up(frame.d(), kSlice);
    const bool is_long = frame.d() >= 2 * std::max(kSlice, block.strips() * kTile);
    parts_ = is_long && slices >= std::min<Index>(thread_pool.threads, block.tiles())
                 ? std::min<Index>(thread_pool.threads, slices)
                 : 0;
    if (!parts_) return packed_.start(block.strips(), thread_pool, Packer{*this});
    products_.grow(parts_ * block.tiles() * kTileSize);
    squares_.assign(parts_ * block.strips(), {});
    thread_pool.for_each(parts_, [&](Index part) { sum_part(part); });
    norms_.resize(block.strips());
    for (Index s = 0; s < block.strips(); ++s) {
      for (Index part = 1; part < parts_; ++part)
        squares_[s].add(squares_[part * block.strips() + s]);
      norms_[s].set(squares_[s], block.strip(s).size, paired_);
    }
  }

  // One strip of that block, if its rows are packed whole, as direct ones always are.
  Panels<T> packed(Span rows) const {
    return panels(packed_.get(block_.strip_of(rows), Packer{*this}));
  }

  // Below this, products underflow.
  static constexpr T kTiny = 1 / (Frame<T>::kFar * Frame<T>::kFar);

  Frame<T> frame;

 protected:
  // Writes the tile, and returns the norms of its rows and of its columns.
  std::pair<const Norms<T>*, const Norms<T>*> multiply_rows(const Tile& tile, T* out) const {
    const Index row = block_.strip_of(tile.rows), col = block_.strip_of(tile.cols);
    std::pair<const Norms<T>*, const Norms<T>*> found;
    if (parts_) {
      add_parts(tile, out);
      found = {&norms_[row], &norms_[col]};
    } else {
      T *const rows = packed_.get(row, Packer{*this}), *const cols =
                                                           packed_.get(col, Packer{*this});
      product(tile, panels(rows), panels(cols), frame.d(), false, out, prefetch(tile));
      found = {norms(rows), norms(cols)};
    }
    if (tile.diagonal() && (!tile.upper || kLanes<T> < kBand)) mirror(tile, out);
    return found;
  }

 private:
  static constexpr Index kSlice = 256, kHeader = sizeof(Norms<T>) / sizeof(T);

  // A piece in the panel cache is a strip's norms, and then its panels.
  static Norms<T>* norms(T* piece) { return reinterpret_cast<Norms<T>*>(piece); }
  Panels<T> panels(T* piece) const { return {piece + kHeader, Panels<T>::stride_for(frame.d())}; }

  struct Packer {
    const InnerProducts& owner;

    void operator()(Index s, T* piece) const {
      const Span rows = owner.block_.strip(s), features{0, owner.frame.d()};
      if (owner.frame.direct()) {
        pack_strip(owner.frame, rows, features, owner.panels(piece));
        norms(piece)->largest = unreliable_below(owner.frame, rows, kTiny);
      } else {
        Squares squares;
        pack_strip(owner.frame, rows, features, owner.panels(piece), squares);
        norms(piece)->set(squares, rows.size, owner.paired_);
      }
    }
  };

  void product(const Tile& tile, Panels<T> rows, Panels<T> cols, Index depth, bool add, T* out,
               Prefetch next = {}) const {
    constexpr Terms kPaired = kMayPair ? Terms::paired : Terms::plain;
    const auto times = frame.direct() ? multiply<Terms::differences, Panels<T>, T>
                       : paired_      ? multiply<kPaired, Panels<T>, T>
                                      : multiply<Terms::plain, Panels<T>, T>;
    times(rows, cols, {tile.rows.size, tile.cols.size, depth, add, tile.diagonal(), next}, out);
  }

  // This tile's share of the next member's rows, if they are adjacent and will stay in the cache.
  Prefetch prefetch(const Tile& tile) const {
    const Index size = frame.n() * frame.d();
    if (!frame.next() || frame.row_stride() != frame.d() || size * sizeof(T) > (256 << 10))
      return {};
    const Span share = Span{0, size}.cut(tile.index, block_.tiles());
    return {frame.next() + share.begin, Index(share.size * sizeof(T))};
  }

  T* part_of(Index part, Index t) const {
    return &products_[(part * block_.tiles() + t) * kTileSize];
  }

  void sum_part(Index part) {
    const Buffer<T> room(Panels<T>::size_for(block_.strips() * kTile, kSlice));
    const auto strip = [&](Index s) {
      return Panels<T>{room.data(), Panels<T>::stride_for(kSlice)}.from(s * kTile);
    };
    const Span own = Span{0, frame.d()}.cut(part, parts_, kPanel);
    for (Index slice = 0, slices = divide_up(own.size, kSlice); slice < slices; ++slice) {
      stop_if_interrupted();
      const Span features = own.cut(slice, slices, kPanel);
      for (Index s = 0; s < block_.strips(); ++s)
        pack_strip(frame, block_.strip(s), features, strip(s),
                   squares_[part * block_.strips() + s]);
      for (Index t = 0; t < block_.tiles(); ++t) {
        const Tile tile = block_.tile(t);
        product(tile, strip(block_.strip_of(tile.rows)), strip(block_.strip_of(tile.cols)),
                features.size, slice > 0, part_of(part, t));
      }
    }
  }

  // Adds up the threads' parts of a tile, in every vector that the product has written.
  void add_parts(const Tile& tile, T* out) const {
    for (Index i = 0; i < round_up(tile.rows.size, kRegisterRows); ++i)
      for (Index j = tile.diagonal() ? i / kLanes<T> * kLanes<T> : 0; j < tile.cols.size;
           j += kLanes<T>) {
        Vec<T> sum{};
        for (Index part = 0; part < parts_; ++part)
          sum += load(part_of(part, tile.index) + i * kTile + j);
        store(out + i * kTile + j, sum);
      }
  }

  bool paired_;
  PanelCache<T> packed_;
  Block block_{};
  Index parts_ = 0;  // Into how many parts the features are cut. With 0, rows are packed whole.
  Buffer<T> products_;
  std::vector<Squares> squares_;
  std::vector<Norms<T>> norms_;
};

}  // namespace hsic
