// The part of a gradient that flows through the median rule:
//
//   dsigma/dx_i = sum over the pairs (i, j) that are tied with the median of (x_i - x_j),
//
// divided by sigma and by the number of those pairs. The forward pass leaves a bit for each pair.
// Most rows are in no tied pair, and cost nothing here.
#pragma once

#include "launcher.h"

namespace hsic::gpu {

// One member's bits: a line for each row of the sample, then one with a bit for each row that may
// be in a tied pair, and then the number of those pairs.
class TieBits {
 public:
  static HSIC_INLINE Index words(Index n) { return (n + 1) * divide_up(n, 32) + 1; }

  HSIC_DEVICE TieBits(const Ties& ties, Index member)
      : bits_(ties.bits + member * words(ties.sample.n)), n_(int(ties.sample.n)) {}

  HSIC_DEVICE int across() const { return (n_ + 31) / 32; }
  HSIC_DEVICE unsigned* line(int i) const { return bits_ + i * across(); }
  HSIC_DEVICE unsigned* rows() const { return line(n_); }
  HSIC_DEVICE unsigned* count() const { return line(n_ + 1); }

  HSIC_DEVICE void set(int i, int j) const { set_bit(i, j), set_bit(j, i); }
  HSIC_DEVICE void clear(int i, int j) const { clear_bit(i, j), clear_bit(j, i); }
  // Looking first spares millions of ties from queuing for the same few words.
  HSIC_DEVICE void set_row(int i) const {
    if (!(static_cast<volatile unsigned*>(rows())[i / 32] >> i % 32 & 1)) set_bit(n_, i);
  }

 private:
  HSIC_DEVICE void set_bit(int i, int j) const { atomicOr(line(i) + j / 32, 1u << j % 32); }
  HSIC_DEVICE void clear_bit(int i, int j) const { atomicAnd(line(i) + j / 32, ~(1u << j % 32)); }

  unsigned* bits_;
  int n_;
};

// The place in the sample of one of an input's n rows, or -1 if it is in no tied pair.
HSIC_DEVICE int tied_slot(const Ties& ties, Index member, Index row, Index n) {
  const int slot = ties.slots ? ties.slots[member * n + row] : int(row);
  return slot >= 0 && TieBits(ties, member).rows()[slot / 32] >> slot % 32 & 1 ? slot : -1;
}

// One number of dsigma/dx.
HSIC_DEVICE double median_slope(const Ties& ties, Index member, int slot, Index col) {
  const Input& x = ties.sample;
  const TieBits bits(ties, member);
  double sum = 0;
  with_type(x.type, x.data, [&](const auto* data) {
    const double own = widen(data[x.at(member, slot, col)]);
#pragma unroll 1
    for (int word = 0; word < bits.across(); ++word) {
      Index at = x.at(member, 32 * word, col);
#pragma unroll 1
      for (unsigned left = bits.line(slot)[word]; left; left >>= 8) {
        HSIC_COUNT_TERMS(double, true, __popc(left & 0xff));
        double others[8];  // Their loads are in flight together.
        HSIC_UNROLL
        for (int j = 0; j < 8; ++j, at += x.row_stride)
          others[j] = left >> j & 1 ? widen(data[at]) : own;
        HSIC_UNROLL
        for (int j = 0; j < 8; ++j) sum += own - others[j];
      }
    }
  });
  return sum / (at_least(*bits.count(), 1u) * ties.sigmas[member]);
}

// A thread adds dloss/dsigma times dsigma/dx to one number of a gradient, and only then rounds it.
struct AddTies {
  static constexpr int kResident = 4;
  struct Shared {};

  Target to;
  Index n;
  const double* rest;  // The gradient at a fixed sigma, or null.

  HSIC_DEVICE void operator()(Index task, Shared&) const {
    const Input& x = to.ties.sample;
    const Index at = task * kThreads + thread(), row = at / x.d, member = row / n;
    if (member >= x.count) return;
    const int slot = tied_slot(to.ties, member, row % n, n);
    const double slope = slot < 0 ? 0 : median_slope(to.ties, member, slot, at % x.d);
    to.rows.set(at, (rest ? rest[at] : 0) + to.sigmas[member] * slope);
  }
};

inline void add_ties(const Target& to, Index n, const double* rest, const Launcher& launcher) {
  const Input& x = to.ties.sample;
  launcher.launch(AddTies{to, n, rest}, divide_up(x.count * n * x.d, kThreads));
}

}  // namespace hsic::gpu
