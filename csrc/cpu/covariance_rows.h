// Reads a layer's rows where they lie, a block at a time, as float64 vectors less their centre.
#pragma once

#include "covariance_plan.h"

namespace hsic {

// Each task has one of its own, because blocks of other types and strides go through its scratch.
class StripReader {
 public:
  static constexpr int kVectors = kTile / kWideLanes;  // In one row of a strip.

  StripReader(const CovariancePlan& plan, const CovarianceState& state, void* const* tensors)
      : plan_(plan), state_(state), tensors_(tensors) {}

  // Calls body(i, v, vector) for vector v of each row i of a strip, less the centre or less the
  // whole mean. Past the last column, a vector is zero.
  template <bool WholeMean, class F>
  HSIC_INLINE void read(Index s, Span rows, F body) {
    const CovariancePlan::Strip& strip = plan_.strips[s];
    const Layer& layer = plan_.layers[strip.layer];
    const auto from = [&](auto zero) __attribute__((always_inline)) {
      const Input block = layer.fetch<decltype(zero)>(tensors_, rows, strip.cols, copy_);
      const auto* const data = block.rows<decltype(zero)>(0);
      if (strip.cols.size == kTile) {
        each_vector<WholeMean>(strip, data, block.row_stride, rows.size, kTile, body);
      } else {
        each_vector<WholeMean>(strip, data, block.row_stride, rows.size, strip.cols.size, body);
      }
    };
    layer.type == Storage::float64 ? from(0.0) : from(0.0f);
  }

 private:
  template <bool WholeMean, class T, class F>
  HSIC_INLINE void each_vector(const CovariancePlan::Strip& strip, const T* data, Index stride,
                               Index height, Index width, F body) const {
    constexpr Index kAhead = 16;  // Rows.
    Wide centres[kVectors] = {}, rests[kVectors] = {};
    for (int v = 0; v * kWideLanes < width; ++v) {
      centres[v] = load(state_.centres + strip.column + v * kWideLanes);
      if (WholeMean) rests[v] = load(state_.rests + strip.column + v * kWideLanes);
    }
    for (Index i = 0; i < height; ++i, data += stride) {
      _Pragma("GCC unroll 8") for (int v = 0; v < kVectors; ++v) {
        const Index k = v * kWideLanes;
        if (k >= width) break;
        if (k * sizeof(T) % 64 == 0) __builtin_prefetch(data + kAhead * stride + k);
        const Wide moved = load_some_wide(data + k, width - k) - centres[v];
        body(i, v, WholeMean ? moved - rests[v] : moved);
      }
    }
  }

  const CovariancePlan& plan_;
  const CovarianceState& state_;
  void* const* tensors_;
  Buffer<char> copy_;
};

}  // namespace hsic
