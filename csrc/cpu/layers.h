// What the linear route is asked: HSIC or CKA with linear kernels, of any pairs of layers.
//
// A layer is one matrix of n rows: a member of a batch, or one tensor of `pairwise_cka`. Each pair
// of layers is computed once, however many outputs need it.
#pragma once

#include <array>
#include <map>
#include <vector>

#include "storage.h"

namespace hsic {

// Strides and offsets count elements. hsic_kernels/backends/native/linear.py fills these in.
struct Layer {
  Storage type;
  Index d, row_stride, col_stride;
  Index tensor, offset, gradient_offset;  // Which tensor of the call it lies in, and where.

  const char* address(void* const* tensors, Index row, Index col) const {
    const Index bytes = type == Storage::float64 ? 8 : type == Storage::float32 ? 4 : 2;
    const Index place = offset + row * row_stride + col * col_stride;
    return static_cast<const char*>(tensors[tensor]) + place * bytes;
  }

  // Some columns of rows.size rows, `step` apart, as adjacent numbers. They are copied to `copy`
  // only if they must be.
  template <class T>
  Input fetch(void* const* tensors, Span rows, Span cols, Buffer<char>& copy,
              Index step = 1) const {
    Operand block{};
    block.type = type, block.count = 1, block.n = rows.size, block.d = cols.size;
    block.row_stride = row_stride * step, block.col_stride = col_stride;
    return load_input<T>(block, address(tensors, rows.begin, cols.begin), 1, copy);
  }

  // Calls body with its gradient, which is contiguous and has the layer's type.
  template <class F>
  void with_gradient(void* const* gradients, F body) const {
    with_type(type, [&](auto zero) {
      body(static_cast<decltype(zero)*>(gradients[tensor]) + gradient_offset);
    });
  }

  template <class T>
  void write_gradient(void* const* gradients, Span rows, Span cols, const T* tile) const {
    with_gradient(gradients, [&](auto* first) {
      for (Index i = 0; i < rows.size; ++i) {
        auto* __restrict const to = first + (rows.begin + i) * d + cols.begin;
        for (Index k = 0; k < cols.size; ++k) narrow(tile[i * kTile + k], to[k]);
      }
    });
  }
};

struct LayerPairs {
  using Pair = std::array<Index, 2>;

  // The squares of a gradient's terms, over its own. In float32, each term is off by a few parts in
  // 1e7, so a gradient that has cancelled more than this is computed again in float64.
  static constexpr double kMostCancelled = 1e4;

  // Each output is the mean HSIC of `each` of the `asked` pairs of layers, or the CKA of one.
  LayerPairs(std::vector<Layer> all, const std::vector<Pair>& asked, Index n, Index each, bool cka,
             bool unbiased, bool is_double)
      : layers(std::move(all)),
        n(n),
        each(each),
        cka(cka),
        is_double(is_double),
        estimator(Estimator::of(n, unbiased)) {
    std::map<Pair, Index> known;
    const auto place_of = [&](Pair pair) {
      const auto [place, is_new] = known.insert({pair, pairs.size()});
      if (is_new) pairs.push_back(pair);
      return place->second;
    };
    for (Index l = 0; cka && l < count(); ++l) place_of({l, l});
    for (const auto& [a, b] : asked)
      terms.push_back({place_of({std::min(a, b), std::max(a, b)}), a, b});
  }

  Index count() const { return layers.size(); }
  Index outputs() const { return terms.size() / each; }

  // The factor of pair p's term in the gradient of either layer, given the derivative by its HSIC.
  double gradient_factor(Index p, double slope) const {
    return (pairs[p][0] == pairs[p][1] ? 4 : 2) * estimator.scale * slope;
  }

  std::vector<Layer> layers;
  Index n, each;
  bool cka, is_double;
  Estimator estimator;
  std::vector<Pair> pairs;  // For CKA, pair l is layer l with itself.
  // For each pair that was asked for: its place in `pairs`, and its two layers in the given order.
  std::vector<std::array<Index, 3>> terms;
};

// Hands out the parts of an array of float64, one after another. With no array, it only counts.
struct StateLayout {
  void* memory;
  Index size = 0;

  template <class T = double>
  T* take(Index count) {
    const Index start = std::exchange(size, size + divide_up(count * sizeof(T), 64) * 8);
    return memory ? reinterpret_cast<T*>(static_cast<double*>(memory) + start) : nullptr;
  }
};

}  // namespace hsic
