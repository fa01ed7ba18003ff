// From the weights W to the gradients of the rows and of the bandwidth:
//
//   dx_i = 2/sigma² sum over j of W_ij (x_j - x_i),  dsigma = sum of W∘s / sigma
//   dx_i = 2 sum over j of W_ij x_j                  for the linear kernel
//
// A block makes one tile of dX, a strip by some columns, as the product of the strip's panel with
// the centred rows, and takes off x_i times the sum of W. No other block writes that tile, so there
// are no atomics. Near pairs are left out of the product, and pull_near.h adds them.
#pragma once

#include "pull_near.h"
#include "ties.h"

namespace hsic::gpu {

// A panel's lines, with zeros for near pairs if `has_marks`.
template <class T>
struct UnmarkedLines {
  PackedLines<T> lines;
  bool has_marks;

  HSIC_DEVICE void load(Share<T>& share) const { lines.load(share); }
  HSIC_DEVICE void finish(Share<T>& share) {
    lines.finish(share);
    if (!has_marks) return;
    HSIC_UNROLL
    for (Vec<T>& v : share.vectors) {
      HSIC_UNROLL
      for (int lane = 0; lane < kLanes<T>; ++lane) v[lane] = is_marked(v[lane]) ? 0 : v[lane];
    }
  }
};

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
  Target to;        // It has ties only if the region is the whole matrix.
  double* running;  // The gradient so far, if there are several regions.

  // For each member. The last is for the bandwidth, if that is asked for.
  HSIC_INLINE Index tasks() const {
    return (to.rows.data ? region.slots() * across() : 0) + !!to.sigmas;
  }

  HSIC_DEVICE void operator()(Index task, Shared& space) const {
    const Index member = members.first + task / tasks(), part = task % tasks();
    if (to.sigmas && part == tasks() - 1) return add_to_sigma(member);
    // Blocks that run together share their columns or their panel, whichever the cache would lose.
    const bool is_wide = across() > region.slots();
    const int strip = region.strip(int(is_wide ? part % region.slots() : part / across()));
    const Index left = (is_wide ? part / region.slots() : part % across()) * kSide<T>;
    const PullNear<T> place{x.input, member, strip, left, x.frames[member].unit<T>().scale};
    const Span others = region.others(strip);
    const Index panel = Panels<T>::place(region, member - members.first, strip, others.begin);
    bool has_few = false;
    for (int begin = 0, end = 0; begin < others.size; begin = end) {
      const int many = panels.near[panel + begin].are_many;
      for (; end < others.size && panels.near[panel + end].are_many == many; ++end)
        has_few |= panels.near[panel + end].few() != 0;
      const PackedLines<T> w{panels.tiles + (panel + begin) * kTileVectors<T>, kChunks};
      const Index first = Index(others.begin + begin) * kSide<T>;
      const Index depth = at_most(Index(end - begin) * kSide<T>, x.input.n - first);
      if (many) {
        place.add_all(w, first, depth, begin == 0, space);
      } else {
        multiply(UnmarkedLines<T>{w, has_few}, centred_rows(place, others.begin + begin, depth),
                 depth, Times{}, begin == 0, space, space.tiles[0]);
      }
    }
    if (has_few) place.add_few(panels, panel, others, space);
    write(place, panel, space);
  }

 private:
  HSIC_INLINE Index across() const { return divide_up(x.input.d, kSide<T>); }

  HSIC_DEVICE const float* packed_row(const PullNear<T>& place, int strip, int i) const {
    const Index row = packed.place(region, place.member, strip) * kSide<float> + i;
    return packed.rows + row * Packed::width(x.input) + place.left;
  }
  HSIC_DEVICE double centre(const PullNear<T>& place, int j) const {
    return j < place.cols() ? x.centres[place.member * x.input.d + place.left + j] : 0;
  }

  // `depth` rows from a strip on. Float64 centres them as it reads them.
  HSIC_DEVICE auto centred_rows(const PullNear<T>& place, int strip, Index depth) const {
    if constexpr (kSingle<T>) {
      return PackedLines<T>{reinterpret_cast<const Vec<T>*>(packed_row(place, strip, 0)),
                            Packed::width(x.input) / kLanes<T>};
    } else {
      Share<T> centres;
      HSIC_UNROLL
      for (int at = 0; at < 4; ++at)
        centres.vectors[at / 2][at % 2] =
            centre(place, 2 * Share<T>::chunk() + at / 2 * 16 + at % 2);
      const auto map = [centres, scale = place.scale, radial = x.input.radial()](
                           T v, Index, int vector, int lane) {
        return centre_and_scale(v, centres.vectors[vector][lane], scale, radial);
      };
      const Index start = x.input.at(place.member, Index(strip) * kSide<T>, place.left);
      return InputLines<T, false, decltype(map)>(x.input, start, depth, place.cols(), map);
    }
  }

  // One of the numbers that `centred_rows` gives for the block's own strip.
  HSIC_DEVICE T centred_number(const PullNear<T>& place, int i, int j) const {
    if constexpr (kSingle<T>) {
      return packed_row(place, place.strip, i)[j];
    } else {
      const Index at = x.input.at(place.member, Index(place.strip) * kSide<T> + i, place.left + j);
      T raw = 0;
      with_type(x.input.type, x.input.data, [&](const auto* data) { raw = widen(data[at]); });
      return centre_and_scale(raw, centre(place, j), place.scale, true);
    }
  }

  HSIC_DEVICE void write(const PullNear<T>& place, Index panel, Shared& space) const {
    const Input& input = x.input;
    const Index member = place.member, top = Index(place.strip) * kSide<T>;
    auto& sums = space.template spare<double[kSide<T>]>();
    if (input.radial()) {
      if (thread() < kSide<T>) {
        double sum = 0;
#pragma unroll 8
        for (Index at = panel; at < panel + region.others(place.strip).size; ++at)
          sum += panels.sums[at * kSide<T> + thread()];
        sums[thread()] = sum;
      }
      __syncthreads();
    }
    const Unit<T> unit = x.frames[member].unit<T>();
    const Ends ends = region.ends(place.strip);
    const int j = thread() % kSide<T>;
    const int rows = j < place.cols() ? int(at_most<Index>(input.n - top, kSide<T>)) : 0;
    const auto write_entry = [&](int i, double through_sigma) {
      const Index at = (member * input.n + top + i) * input.d + place.left + j;
      double sum = space.tiles[0].entry(i, j);
      if (input.radial()) sum -= sums[i] * centred_number(place, i, j);
      if (!ends.first) sum += running[at];
      if (ends.last) {
        to.rows.set(at, sum * (2 * factor * unit.to_s) * unit.scale + through_sigma);
      } else {
        running[at] = sum;
      }
    };
    const std::uint64_t tied = tied_rows(member, top);
#pragma unroll 4
    for (int i = thread() / kSide<T>; i < rows; i += kThreads / kSide<T>)
      if (!(tied >> i & 1)) write_entry(i, 0);
    if (!tied) return;
    const double to_sigma = sigma_gradient(member);
#pragma unroll 1
    for (int i = thread() / kSide<T>; i < rows; i += kThreads / kSide<T>) {
      if (!(tied >> i & 1)) continue;
      const int slot = tied_slot(to.ties, member, top + i, input.n);
      write_entry(i, to_sigma * median_slope(to.ties, member, slot, place.left + j));
    }
  }

  // A bit for each row of a strip that may be in a tied pair. Each warp works it out for itself.
  HSIC_DEVICE std::uint64_t tied_rows(Index member, Index top) const {
    std::uint64_t bits = 0;
    for (int first = 0; to.ties.bits && first < kSide<T>; first += kWarp) {
      const Index row = top + first + thread() % kWarp, n = x.input.n;
      const bool tied = row < n && tied_slot(to.ties, member, row, n) >= 0;
      bits |= std::uint64_t(__ballot_sync(~0u, tied)) << first;
    }
    return bits;
  }

  // The region's share of it, by one warp.
  HSIC_DEVICE double sigma_gradient(Index member) const {
    const int count = region.tiles() * kWarps;
    const double* const parts = panels.sigmas + (member - members.first) * count;
    double sum = 0;
#pragma unroll 8
    for (int part = thread() % kWarp; part < count; part += kWarp) sum += parts[part];
    return warp_sum(sum) * factor / x.input.bandwidth(member);
  }

  HSIC_DEVICE void add_to_sigma(Index member) const {
    if (thread() >= kWarp) return;
    const double sum = sigma_gradient(member);
    if (thread() == 0) to.sigmas[member] = region.cols.begin ? to.sigmas[member] + sum : sum;
  }
};

}  // namespace hsic::gpu
