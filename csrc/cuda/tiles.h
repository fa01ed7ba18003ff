// Square tiles of a symmetric matrix, of which those on and above the diagonal are visited.
//
// A tile is 16 vectors wide: 64 numbers in float32, and 32 in float64. A strip is that many rows of
// an input. A region is the tiles whose scratch fits the budget at once.
#pragma once

#include <algorithm>

#include "arguments.h"

namespace hsic::gpu {

constexpr int kChunks = 16;
template <class T>
constexpr int kSide = kChunks * kLanes<T>;
template <class T>
constexpr int kTileVectors = kChunks * kSide<T>;

// In shared memory. Each row has its vectors in another order, so that a warp reads down a column
// without bank conflicts.
template <class T>
struct Tile {
  Vec<T> vectors[kSide<T>][kChunks];

  HSIC_DEVICE Vec<T>& vector(int i, int chunk) { return vectors[i][chunk ^ (i & 7)]; }
  HSIC_DEVICE T& entry(int i, unsigned j) { return vector(i, j / kLanes<T>)[j % kLanes<T>]; }
  HSIC_DEVICE Vec<T> transposed(int j, int chunk) {
    Vec<T> v;
    HSIC_UNROLL
    for (int lane = 0; lane < kLanes<T>; ++lane) v[lane] = entry(chunk * kLanes<T> + lane, j);
    return v;
  }
};

// Calls body(row, chunk) for this thread's vectors of a tile. They are always the same ones, so
// such passes need no barrier between them.
template <class T, int AtOnce = 2, class F>
HSIC_DEVICE void each_vector(F body) {
  const int first = thread() / kChunks, chunk = thread() % kChunks;
#pragma unroll AtOnce
  for (int i = 0; i < kSide<T>; i += kThreads / kChunks) body(first + i, chunk);
}

// The same for body(row, column, entry), which may change the entry.
template <class T, class F>
HSIC_DEVICE void each_entry(Tile<T>& tile, F body) {
  each_vector<T>([&](int i, int chunk) {
    Vec<T> v = tile.vector(i, chunk);
    HSIC_UNROLL
    for (int lane = 0; lane < kLanes<T>; ++lane) body(i, chunk * kLanes<T> + lane, v[lane]);
    tile.vector(i, chunk) = v;
  });
}

// A thread's own entries are numbered, so that one word can hold a set of them.
template <class T>
struct OwnEntry {
  static constexpr int kRowStep = kThreads / kChunks, kCount = kSide<T> * kSide<T> / kThreads;

  int i, j;

  static HSIC_DEVICE OwnEntry of(int owner, int number) {
    return {owner / kChunks + number / kLanes<T> * kRowStep,
            owner % kChunks * kLanes<T> + number % kLanes<T>};
  }
  static HSIC_DEVICE unsigned bit(unsigned i, int lane) {
    return 1u << (i / kRowStep * kLanes<T> + lane);
  }
};

// Calls body(row, column) for a set of this thread's entries.
template <class T, class F>
HSIC_DEVICE void each_of(unsigned set, F body) {
#pragma unroll 1
  for (; set; set &= set - 1) {
    const OwnEntry<T> entry = OwnEntry<T>::of(thread(), __ffs(set) - 1);
    body(entry.i, entry.j);
  }
}

HSIC_INLINE Index triangle(Index side) { return side * (side + 1) / 2; }

struct Span {
  int begin, size;

  HSIC_INLINE int end() const { return begin + size; }
};

// A tile, by the strips of its rows and its columns.
struct TileIndex {
  int row, col;

  HSIC_DEVICE bool diagonal() const { return row == col; }
  template <class T>
  HSIC_DEVICE Index top() const {
    return Index(row) * kSide<T>;
  }
  template <class T>
  HSIC_DEVICE Index left() const {
    return Index(col) * kSide<T>;
  }
};

// The spans count strips. They are equal, or the rows come wholly before the columns. The strips of
// both are numbered by slots.
struct Region {
  Span rows, cols;
  Ends row_ends = {}, col_ends = {};

  template <class T>
  static HSIC_INLINE Region whole(Index n) {
    const Span all{0, int(divide_up(n, kSide<T>))};
    return {all, all};
  }

  HSIC_INLINE bool diagonal() const { return rows.begin == cols.begin; }
  HSIC_INLINE int tiles() const { return diagonal() ? triangle(rows.size) : rows.size * cols.size; }
  HSIC_INLINE int slots() const { return diagonal() ? rows.size : rows.size + cols.size; }
  HSIC_DEVICE int strip(int slot) const {
    return slot < rows.size ? rows.begin + slot : cols.begin + slot - rows.size;
  }
  HSIC_DEVICE int slot(int strip) const {
    return strip < rows.end() ? strip - rows.begin : strip - cols.begin + rows.size;
  }
  HSIC_DEVICE Ends ends(int strip) const { return strip < rows.end() ? row_ends : col_ends; }
  // The strips that a strip meets here.
  HSIC_DEVICE Span others(int strip) const { return strip < rows.end() ? cols : rows; }

  // Tiles are numbered down each column.
  HSIC_DEVICE int index(TileIndex where) const {
    const int i = where.row - rows.begin, j = where.col - cols.begin;
    return (diagonal() ? triangle(j) : j * rows.size) + i;
  }
  HSIC_DEVICE TileIndex tile_at(int index) const {
    if (!diagonal()) return {rows.begin + index % rows.size, cols.begin + index / rows.size};
    int j = int(sqrtf(2.0f * index));  // This is the column, or one past it.
    j -= triangle(j) > index;
    return {rows.begin + index - int(triangle(j)), cols.begin + j};
  }
};

// Some members of an input, or some outputs.
struct Batch {
  Index first, size;
};

template <class F>
void each_batch(Index count, Index size, F body) {
  for (Index first = 0; first < count; first += size)
    body(Batch{first, std::min(size, count - first)});
}

// Cuts a matrix into regions whose scratch fits the budget.
class Partition {
 public:
  Partition(Index strips, Index tile_bytes, Resources resources, TileRange range = {})
      : strips_(int(strips)), tile_bytes_(tile_bytes), budget_(resources.budget), range_(range) {
    const Index fit = std::clamp<Index>(budget_ / tile_bytes, 1, kMostTiles);
    const Index side = triangle(strips) <= fit ? strips : Index(std::sqrt(double(fit)));
    side_ = int(divide_up(strips, std::max(divide_up(strips, side), range.least_spans())));
  }

  int strips() const { return strips_; }
  bool whole() const { return side_ == strips_; }
  // The most tiles, and the most strips, that any one region has.
  Index tiles() const { return whole() ? triangle(side_) : Index(side_) * side_; }
  Index slots() const { return whole() ? side_ : 2 * side_; }

  // How many of `count` members are worked on at once.
  Index batch(Index count, Index strip_bytes) const {
    return std::clamp<Index>(budget_ / (tiles() * tile_bytes_ + slots() * strip_bytes), 1, count);
  }

  // In this order, each strip meets the others from first to last.
  template <class F>
  void each_region(F body) const {
    const auto span = [&](Index i) {
      return Span{int(i * side_), int(std::min<Index>(side_, strips_ - i * side_))};
    };
    each_block_of(range_, strips_, side_, [&](Index row, Index col, Ends down, Ends across) {
      body(Region{span(row), span(col), down, across});
    });
  }

  // The same for a rectangle on or above the diagonal, with no regard to a range.
  template <class F>
  void each_region(const Region& all, F body) const {
    const auto part = [&](Span of, int begin) {
      return Span{begin, std::min(side_, of.end() - begin)};
    };
    for (int row = all.rows.begin; row < all.rows.end(); row += side_)
      for (int col = std::max(row, all.cols.begin); col < all.cols.end(); col += side_)
        body(Region{part(all.rows, row), part(all.cols, col)});
  }

 private:
  static constexpr Index kMostTiles = 1 << 20;  // Region::tile_at counts on it.

  int strips_, side_;
  Index tile_bytes_, budget_;
  TileRange range_;
};

}  // namespace hsic::gpu
