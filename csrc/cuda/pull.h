// From the weights W to the gradients of the rows and of the bandwidth:
//
//   dx_i = 2/sigma² sum over j of W_ij (x_j - x_i),  dsigma = sum of W∘s / sigma
//   dx_i = 2 sum over j of W_ij x_j                  for the linear kernel
//
// A block makes one tile of dX, a strip by some columns, as the product of the strip's panel with
// the rows. No other block writes it, so there are no atomics. Direct tiles take the differences
// as they stand. For the others, x_i times the sum of W is taken off at the end.
#pragma once

#include "weights.h"

namespace hsic::gpu {

template <class T>
struct Pull {
  static constexpr int kResident = 2;
  using Shared = SharedTiles<T>;

  Framed x;
  Packed packed;
  Region region;
  Batch members;
  Panels<T> panels;
  double factor;
  Numbers rows;
  double* sigmas;
  double* running;  // The gradient so far, if there are several regions.

  // For each member. The last is for the bandwidth, if that is asked for.
  HSIC_INLINE Index tasks() const { return (rows.data ? region.slots() * across() : 0) + !!sigmas; }

  HSIC_DEVICE void operator()(Index task, Shared& space) const {
    const Index member = members.first + task / tasks(), part = task % tasks();
    if (sigmas && part == tasks() - 1) return add_to_sigma(member);
    const int strip = region.strip(int(part / across()));
    const Index left = part % across() * kSide<T>;
    const Span others = region.others(strip);
    const Index panel = Panels<T>::place(region, member - members.first, strip, others.begin);
    for (int begin = 0, end = 1; begin < others.size; begin = end++) {
      const bool direct = !kSingle<T> || panels.direct[panel + begin];
      while (end < others.size && (!kSingle<T> || panels.direct[panel + end] == direct)) ++end;
      const Lines w{panels.tiles + (panel + begin) * kTileVectors<T>, kChunks};
      const Span run{others.begin + begin, end - begin};
      if (direct) {
        add_differences(w, member, strip, run, left, begin == 0, space);
      } else if constexpr (kSingle<T>) {
        const Lines from{packed_row(member, run.begin, 0, left),
                         Packed::width(x.input) / kLanes<T>};
        multiply(w, from, depth(run), Times{}, begin == 0, space, space.tiles[0]);
      }
    }
    write(member, strip, left, panel, space);
  }

 private:
  using Lines = PackedLines<T>;
  // A coordinate is cut off here, so that no difference overflows. That far out, two that differ
  // at all have no weight.
  static constexpr T kFar = T(kSingle<T> ? 0x1p100 : 0x1p1000);

  HSIC_INLINE Index across() const { return divide_up(x.input.d, kSide<T>); }
  HSIC_DEVICE Index depth(Span run) const {
    return at_most(Index(run.size) * kSide<T>, x.input.n - Index(run.begin) * kSide<T>);
  }
  HSIC_DEVICE const Vec<float>* packed_row(Index member, int strip, int i, Index left) const {
    const Index row = packed.place(region, member, strip) * kSide<float> + i;
    return reinterpret_cast<const Vec<float>*>(packed.rows + row * Packed::width(x.input) + left);
  }

  HSIC_DEVICE void add_differences(const Lines& w, Index member, int strip, Span run, Index left,
                                   bool fresh, Shared& space) const {
    const Input& input = x.input;
    const Index top = Index(strip) * kSide<T>;
    const int cols = int(at_most<Index>(input.d - left, kSide<T>));
    const T scale = x.frames[member].unit<T>().scale, limit = input.radial() ? kFar : T(INFINITY);
    const auto map = [=](T v, Index) {
      return at_least(at_most(v * scale, limit), -limit) + v * 0;
    };
    // What is taken off x_j: x_i, or the centre for the linear kernel.
    Tile<T>& origins = space.tiles[1];
    with_type(input.type, input.data, [&](const auto* data) {
#pragma unroll 1
      for (int at = thread(); at < kSide<T> * kSide<T>; at += kThreads) {
        const int i = at / kSide<T>, j = at % kSide<T>;
        T origin = 0;
        if (top + i < input.n && j < cols)
          origin = input.radial() ? map(exactly<T>(data[input.at(member, top + i, left + j)]), 0)
                                  : T(x.centres[member * input.d + left + j]);
        origins.entry(i, j) = origin;
      }
    });
    __syncthreads();
    Square<T> own;
    HSIC_UNROLL
    for (int which = 0; which < 2; ++which)
      ThreadPosition().each_vector(origins, which, [&](int i, int j, Vec<T> v) {
        HSIC_UNROLL
        for (int lane = 0; lane < kLanes<T>; ++lane) own.entries[i][j + lane] = v[lane];
      });
    const Index start = input.at(member, Index(run.begin) * kSide<T>, left);
    multiply(
        w, InputLines<T, false, decltype(map)>(input, start, depth(run), cols, map), depth(run),
        [&](T weight, T v, int i, int j) { return weight * (v - own.entries[i][j]); }, fresh, space,
        space.tiles[0]);
  }

  HSIC_DEVICE void write(Index member, int strip, Index left, Index panel, Shared& space) const {
    const Input& input = x.input;
    const Span others = region.others(strip);
    const Index top = Index(strip) * kSide<T>;
    const bool subtracts = kSingle<T> && input.radial();
    double* const sums = reinterpret_cast<double*>(space.stages);
    if (subtracts) {
      if (thread() < kSide<T>) {
        double sum = 0;
#pragma unroll 8
        for (Index at = panel; at < panel + others.size; ++at)
          sum += panels.sums[at * kSide<T> + thread()] * T(!panels.direct[at]);
        sums[thread()] = sum;
      }
      __syncthreads();
    }
    const Unit<T> unit = x.frames[member].unit<T>();
    const auto [first, last] = region.ends(strip);
#pragma unroll 4
    for (int entry = thread(); entry < kSide<T> * kSide<T>; entry += kThreads) {
      const int i = entry / kSide<T>, j = entry % kSide<T>;
      if (top + i >= input.n || left + j >= input.d) continue;
      const Index at = (member * input.n + top + i) * input.d + left + j;
      double sum = space.tiles[0].entry(i, j);
      if (subtracts)
        sum -= sums[i] * reinterpret_cast<const float*>(packed_row(member, strip, i, left))[j];
      if (!first) sum += running[at];
      if (last) {
        rows.set(at, sum * (2 * factor * unit.to_s) * unit.scale);
      } else {
        running[at] = sum;
      }
    }
  }

  HSIC_DEVICE void add_to_sigma(Index member) const {
    if (thread() >= kWarp) return;
    const int count = region.tiles() * kWarps;
    const double* const parts = panels.sigmas + (member - members.first) * count;
    double sum = 0;
#pragma unroll 8
    for (int part = thread(); part < count; part += kWarp) sum += parts[part];
    sum = warp_sum(sum) * factor / x.input.bandwidth(member);
    if (thread() == 0) sigmas[member] = region.cols.begin ? sigmas[member] + sum : sum;
  }
};

}  // namespace hsic::gpu
