// How a symmetric n x n matrix is cut up. Only the part on and above the diagonal is visited.
//
// A block is what scratch memory holds at once. A tile, 64 x 64 and row-major, is what one thread
// works on in its first-level cache. A tile on the diagonal holds both of its triangles.
#pragma once

#include <limits>
#include <vector>

#include "simd.h"

namespace hsic {

constexpr Index kTile = 64, kTileSize = kTile * kTile, kBand = 16;

constexpr Index divide_up(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return divide_up(a, b) * b; }
constexpr Index triangle(Index side) { return side * (side + 1) / 2; }

template <class T>
struct alignas(64) TileBuffer {
  T data[kTileSize];
};

struct Span {
  Index begin, size;

  Index end() const { return begin + size; }
  Index tiles() const { return divide_up(size, kTile); }
  Span tile(Index t) const { return {begin + t * kTile, std::min(kTile, size - t * kTile)}; }

  // One of so many even parts, which start at multiples of `step`.
  Span cut(Index part, Index parts, Index step = 1) const {
    const Index steps = divide_up(size, step), first = steps * part / parts * step;
    return {begin + first, std::min(steps * (part + 1) / parts * step, size) - first};
  }
};

struct Tile {
  Span rows, cols;
  Index index;  // Its place among the tiles of its block.
  // Whether the squares of kBand rows below the diagonal are left out, to be mirrored later.
  bool upper = false;

  bool diagonal() const { return rows.begin == cols.begin; }
  Tile halved() const { return {rows, cols, index, diagonal()}; }
  Index first_col(Index row) const { return upper ? row / kBand * kBand : 0; }
  Index end_row(Index col) const {
    return upper ? std::min(rows.size, (col / kBand + 1) * kBand) : rows.size;
  }
  // The columns with their margin. Sums along rows take all of these.
  Index width() const { return cols.size <= 16 ? 16 : cols.size <= 32 ? 32 : kTile; }
};

struct Block {
  Span rows, cols;
  Index first_tile;  // How many tiles the blocks before it have.
  Ends row_ends = {}, col_ends = {};

  bool diagonal() const { return rows.begin == cols.begin; }
  Index tiles() const { return diagonal() ? triangle(rows.tiles()) : rows.tiles() * cols.tiles(); }

  // The rows that the block touches are one span on the diagonal, and two elsewhere. Their tiles
  // are numbered through as strips.
  Index strips() const { return rows.tiles() + (diagonal() ? 0 : cols.tiles()); }
  Span strip(Index s) const {
    return s < rows.tiles() ? rows.tile(s) : cols.tile(s - rows.tiles());
  }
  Span across(Index s) const {
    return s < rows.tiles() ? cols : rows;
  }  // The rows that strip s meets.
  Ends ends(Index s) const { return s < rows.tiles() ? row_ends : col_ends; }
  Index strip_of(Span span) const {
    return span.begin < rows.end() ? (span.begin - rows.begin) / kTile
                                   : rows.tiles() + (span.begin - cols.begin) / kTile;
  }

  Tile tile(Index row, Index col) const {
    return {rows.tile(row), cols.tile(col),
            (diagonal() ? triangle(col) : col * rows.tiles()) + row};
  }
  // Where two strips meet, in either order.
  Tile tile(Span a, Span b) const {
    return tile((std::min(a.begin, b.begin) - rows.begin) / kTile,
                (std::max(a.begin, b.begin) - cols.begin) / kTile);
  }
  Tile tile(Index index) const {
    if (!diagonal()) return tile(index % rows.tiles(), index / rows.tiles());
    Index col = 0;
    while (triangle(col + 1) <= index) ++col;
    return tile(index - triangle(col), col);
  }
};

struct Grid {
  Index n, block;
  TileRange range = {};  // The blocks that are visited.

  Index tiles() const { return triangle(divide_up(n, kTile)); }
  // The most rows, strips and tiles that any one block has.
  Index block_side() const { return std::min(round_up(n, kTile), block); }
  Index block_strips() const { return (n > block ? 2 : 1) * block_side() / kTile; }
  Index block_tiles() const { return n > block ? (block / kTile) * (block / kTile) : tiles(); }

  // Every row meets the spans of columns in rising order, which the backward pass relies on.
  template <class F>
  void each_block(F body) const {
    Index first_tile = 0;
    const auto span = [&](Index i) { return Span{i * block, std::min(block, n - i * block)}; };
    each_block_of(range, n, block, [&](Index row, Index col, Ends down, Ends across) {
      const Block next{span(row), span(col), first_tile, down, across};
      body(next);
      first_tile += next.tiles();
    });
  }
};

// The side of a block, up to `most`, that leaves the busiest of all ranges with the least to do.
inline Index evenest_block(Index n, Index most, TileRange range) {
  const Index spans = std::max(divide_up(n, most), range.least_spans());
  const Index largest = round_up(divide_up(n, spans), kTile);
  if (spans > 4 * range.least_spans()) return largest;  // So many blocks are even enough.
  Index best = largest, least = std::numeric_limits<Index>::max();
  for (Index side = largest; 2 * side > largest; side -= kTile) {
    std::vector<Index> work(range.parts);
    Grid{n, side}.each_block([&](const Block& block) {
      // Packing a strip costs about half as much as a tile.
      work[range.part_of(block.rows.begin, block.cols.begin, n, side)] +=
          2 * block.tiles() + block.strips();
    });
    const Index busiest = *std::max_element(work.begin(), work.end());
    if (busiest < least) least = busiest, best = side;
  }
  return best;
}

// Calls body(row, col, offset in the tile) for each vector that holds an entry of the tile.
template <class T, int Lanes = kLanes<T>, class F>
HSIC_INLINE void each_vector(const Tile& tile, F body) {
  const Index rows = tile.rows.size, cols = tile.cols.size;
  if (cols > kTile - Lanes && !tile.upper) {
    for (Index i = 0; i < rows; ++i) {
      _Pragma("GCC unroll 4") for (Index j = 0; j < kTile; j += Lanes) body(i, j, i * kTile + j);
    }
  } else {
    for (Index j = 0; j < cols; j += Lanes)
      for (Index i = 0, end = tile.end_row(j); i < end; ++i) body(i, j, i * kTile + j);
  }
}

// Calls body with the tile's width as a constant.
template <class F>
HSIC_INLINE void with_width(const Tile& tile, F body) {
  if (tile.width() == 16) return body(std::integral_constant<Index, 16>{});
  if (tile.width() == 32) return body(std::integral_constant<Index, 32>{});
  body(std::integral_constant<Index, kTile>{});
}

// A vector for each row of a tile, whose lanes are still to be added up.
template <class T>
struct RowParts {
  Vec<T> parts[kTile];

  // Writes whole vectors of sums.
  void write_sums(Index rows, T* sums) const {
    for (Index top = 0; top < rows; top += kLanes<T>) {
      Vec<T> v[kLanes<T>];
      HSIC_UNROLL
      for (int i = 0; i < kLanes<T>; ++i) v[i] = parts[std::min(top + i, rows - 1)];
      store(sums + top, sum_each<T>(v));
    }
  }
};

// Calls body(row, col) for each entry whose sign bit is set in test(its vector).
template <class T, class Test, class F>
HSIC_INLINE void each_entry_where(const Tile& tile, const T* entries, Test test, F body) {
  for (Index i = 0; i < tile.rows.size; ++i) {
    std::uint64_t found = 0;
    for (Index j = tile.first_col(i); j < tile.cols.size; j += kLanes<T>)
      found |= std::uint64_t(sign_bits<T>(Bits<T>(test(load(entries + i * kTile + j))))) << j;
    if (tile.cols.size < kTile) found &= (std::uint64_t(1) << tile.cols.size) - 1;
    for (; found; found &= found - 1) body(i, Index(__builtin_ctzll(found)));
  }
}

// Fills in the vectors below the diagonal of a tile on it.
template <class T>
void mirror(const Tile& tile, T* entries) {
  for (Index i = 0; i < tile.rows.size; i += kLanes<T>)
    for (Index j = 0; j < i; j += kLanes<T>)
      copy_transposed(entries + j * kTile + i, kTile, entries + i * kTile + j, kTile);
}

// Zeroes the columns from the edge of the matrix to the tile's width.
template <class T>
void clear_margin(const Tile& tile, T* entries) {
  const Index rows = tile.rows.size, cols = tile.cols.size, width = tile.width();
  if (cols == width) return;
  for (Index j = cols / kLanes<T> * kLanes<T>; j < width; j += kLanes<T>) {
    const auto kept = Bits<T>(lane_numbers<T>() < Int<T>(cols - j));
    for (T* at = entries + j; at < entries + rows * kTile; at += kTile)
      store(at, Vec<T>(Bits<T>(load(at)) & kept));
  }
}

template <class T>
void clear_diagonal(const Tile& tile, T* entries) {
  if (!tile.diagonal()) return;
  for (Index i = 0; i < tile.rows.size; ++i) entries[i * kTile + i] = 0;
}

}  // namespace hsic
