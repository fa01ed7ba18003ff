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

  bool holds(Index a, Index b, Index spans) const {
    const Index row = a < b ? a : b, col = a < b ? b : a;
    if (row < 0 || col >= spans) return false;
    // Work counts half blocks, of which one on the diagonal has one. This is twice that before the
    // block's middle.
    const Index middle = 2 * row * (2 * spans - row) + (col > row ? 4 * (col - row) : 1);
    return !partial() || middle * parts / (2 * spans * spans) == part;
  }
};

// Whether a block is the first, and whether it is the last, of its range to touch a span. The sums
// of that span's rows start at the first, and are complete at the last.
struct Ends {
  bool first = true, last = true;
};

// Calls body(span of the rows, span of the columns, their Ends, their Ends).
template <class F>
void each_block_of(TileRange range, Index spans, F body) {
  const auto ends = [&](Index own, Index other) {
    return Ends{!range.holds(own, other - 1, spans), !range.holds(own, other + 1, spans)};
  };
  for (Index row = 0; row < spans; ++row)
    for (Index col = row; col < spans; ++col)
      if (range.holds(row, col, spans)) body(row, col, ends(row, col), ends(col, row));
}

}  // namespace hsic
