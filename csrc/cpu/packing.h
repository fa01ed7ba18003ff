// Takes rows into their frame and into panels, and measures them on the way.
#pragma once

#include "frame.h"
#include "product.h"

namespace hsic {

// For each row of a strip, the sum of its squares, and that of what a paired product leaves in.
struct alignas(64) Squares {
  double plain[kTile] = {}, paired[kTile] = {};

  void add(const Squares& other) {
    for (Index i = 0; i < kTile; ++i) plain[i] += other.plain[i], paired[i] += other.paired[i];
  }
};

template <class T>
struct alignas(64) Norms {
  T own[kTile];    // Each row's product with itself, which for a paired one is not quite |a|².
  T reach[kTile];  // The larger of that and |a|². A distance's rounding is relative to these.
  T largest;       // The largest reach. Direct rows have only this, from `unreliable_below`.

  void set(const Squares& squares, Index rows, bool paired) {
    const Index end = round_up(rows, kPanel);
    for (Index i = 0; i < end; i += kWideLanes) {
      const Wide plain = load(squares.plain + i);
      const Wide product = paired ? plain - 2 * load(squares.paired + i) : plain;
      store_wide(own + i, product);
      store_wide(reach + i, at_least(product, plain));
    }
    Vec<T> most{};
    for (Index i = 0; i < end; i += kLanes<T>) most = at_least(most, load(reach + i));
    largest = largest_lane<T>(most);
  }
};

// Packs a vector's worth of rows, of which the first `count` exist and the rest are zero.
template <class T>
void pack_rows(const Frame<T>& frame, Index first, Index count, Span features, T* to) {
  const Index d = features.size, stride = frame.row_stride();
  const T* const rows = frame.row(count > 0 ? first : 0) + features.begin;
  // Reading down columns defeats the hardware's prefetcher, so the next rows are asked for: in the
  // order in which they lie if they are adjacent, and otherwise a line of each.
  const T* const ahead = rows + (first + 2 * kLanes<T> <= frame.n() ? kLanes<T> * stride : 0);
  const Index down = stride == d ? kLanes<T> : stride, across = stride == d ? kLanes<T> : 1;
  const auto square = [&](Index k, auto whole) __attribute__((always_inline)) {
    const auto map = frame.map(features.begin + k);
    Vec<T> v[kLanes<T>];
    HSIC_UNROLL
    for (int i = 0; i < kLanes<T>; ++i) {
      if (whole) {
        __builtin_prefetch(ahead + k * across + i * down);
        v[i] = map(load(rows + i * stride + k));
      } else {
        v[i] = i < count ? map(load_some(rows + i * stride + k, d - k)) : Vec<T>{};
      }
    }
    transpose<T>(v);
    HSIC_UNROLL
    for (int i = 0; i < kLanes<T>; ++i)
      if (whole || k + i < d) store(to + (k + i) * kPanel, v[i]);
  };
  Index k = 0;
  for (; count >= kLanes<T> && k + kLanes<T> <= d; k += kLanes<T>) square(k, std::true_type{});
  for (; k < d; k += kLanes<T>) square(k, std::false_type{});
}

// Adds the squares of a vector's worth of packed rows. Short sums are added up in float64.
template <class T>
void add_squares(const T* lines, Index depth, double* plain, double* paired) {
  constexpr int kParts = kLanes<T> / kWideLanes, kRun = 48;
  Wide totals[2][kParts] = {};
  const auto add = [](Wide* sums, Vec<T> v) {
    T lanes[kLanes<T>];
    store(lanes, v);
    for (int h = 0; h < kParts; ++h) sums[h] += load_wide(lanes + h * kWideLanes);
  };
  for (Index k = 0; k < depth;) {
    const Index end = std::min(k + kRun, depth);
    Vec<T> sums[3] = {}, pairs{};
    for (; k + 3 <= end; k += 3) {
      const Vec<T> v[3] = {load(lines + k * kPanel), load(lines + (k + 1) * kPanel),
                           load(lines + (k + 2) * kPanel)};
      for (int i = 0; i < 3; ++i) sums[i] += v[i] * v[i];
      if (kMayPair) pairs += v[0] * v[1];
    }
    for (; k < end; ++k) sums[2] += load(lines + k * kPanel) * load(lines + k * kPanel);
    add(totals[0], sums[0] + sums[1] + sums[2]);
    if (kMayPair) add(totals[1], pairs);
  }
  for (int h = 0; h < kParts; ++h) {
    store(plain + h * kWideLanes, load(plain + h * kWideLanes) + totals[0][h]);
    store(paired + h * kWideLanes, load(paired + h * kWideLanes) + totals[1][h]);
  }
}

// For direct rows: the squared distance below which that of a packed row may be wrong. It is
// infinite if a number was cut off, `tiny` if a difference could underflow when it is squared, and
// otherwise zero, so that equal rows need no second look.
template <class T>
T unreliable_below(const Frame<T>& frame, Span rows, T tiny) {
  constexpr T kSmall = T(kSingle<T> ? 0x1p-36 : 0x1p-360);
  Vec<T> least = splat(kSmall), most{};
  for (Index k = 0; k < frame.d(); k += kLanes<T>)
    for (Index i = rows.begin; i < rows.end(); ++i) {
      const Vec<T> raw = load_some(frame.row(i) + k, frame.d() - k);
      const Vec<T> size = magnitude<T>(raw * frame.scale());
      least = raw != 0 ? at_most(least, size) : least, most = at_least(most, size);
    }
  if (sign_bits<T>(Bits<T>(most >= Frame<T>::kFar))) return INFINITY;
  return sign_bits<T>(Bits<T>(least < kSmall)) ? tiny : 0;
}

template <class T>
void pack_strip(const Frame<T>& frame, Span rows, Span features, Panels<T> to) {
  for (Index i = 0; i < round_up(rows.size, kPanel); i += kLanes<T>)
    pack_rows(frame, rows.begin + i, rows.size - i, features, to.at(i, 0));
}

// The same, with the rows' squares. The features must start at a multiple of a vector's length.
template <class T>
__attribute__((noinline)) void pack_strip(const Frame<T>& frame, Span rows, Span features,
                                          Panels<T> to, Squares& squares) {
  for (Index i = 0; i < round_up(rows.size, kPanel); i += kLanes<T>) {
    pack_rows(frame, rows.begin + i, rows.size - i, features, to.at(i, 0));
    if (!frame.linear())
      add_squares(to.at(i, 0), features.size, squares.plain + i, squares.paired + i);
  }
}

}  // namespace hsic
