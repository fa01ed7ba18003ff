// Shares out the blocks of a symmetric matrix between ranges of about equal work.
//
// The rows are cut into `spans`, and a block is where two spans meet, on or above the diagonal.
// Blocks are taken row by row, so each span meets the others in rising order, and a range is a run
// of consecutive blocks.
#pragma once

#include <cmath>

#include "types.h"

namespace hsic {

struct TileRange {
  Index part = 0, parts = 0;  // With no parts, it is the whole matrix.

  bool partial() const { return parts > 0; }
  // With this many spans, the ranges differ in work by an eighth or less.
  Index least_spans() const { return partial() ? Index(std::ceil(4 * std::sqrt(parts))) : 1; }

  // For `size` rows in spans of `side`, of which the last may be shorter.
  bool holds(Index a, Index b, Index size, Index side) const {
    const Index top = (a < b ? a : b) * side, left = (a < b ? b : a) * side;
    if (top < 0 || left >= size) return false;
    return !partial() || part_of(top, left, size, side) == part;
  }

  // The range that has the block with this corner.
  Index part_of(Index top, Index left, Index size, Index side) const {
    // Work counts the entries of both triangles. This is twice that before the block's middle.
    const Index width = size - left < side ? size - left : side;
    const Index in_row = left > top ? 2 * side * (2 * (left - top) - side + width) : width * width;
    return (2 * top * (2 * size - top) + in_row) * parts / (2 * size * size);
  }
};

// Whether a block is the first, and whether it is the last, of its range to touch a span. The sums
// of that span's rows start at the first, and are complete at the last.
struct Ends {
  bool first = true, last = true;
};

// Calls body(span of the rows, span of the columns, their Ends, their Ends).
template <class F>
void each_block_of(TileRange range, Index size, Index side, F body) {
  const auto ends = [&](Index own, Index other) {
    return Ends{!range.holds(own, other - 1, size, side), !range.holds(own, other + 1, size, side)};
  };
  for (Index row = 0; row * side < size; ++row)
    for (Index col = row; col * side < size; ++col)
      if (range.holds(row, col, size, side)) body(row, col, ends(row, col), ends(col, row));
}

}  // namespace hsic
