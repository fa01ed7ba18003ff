// What call.h hands to the kernels: pointers, sizes and strides.
#pragma once

#include "../shared/ranges.h"
#include "device.h"

namespace hsic::gpu {

struct Frame;

// What measure.h leaves of an input for the passes that follow. All is null if it is not stored.
struct Store {
  // The pairs for a pass in float32, and for one in float64. They are the same if they were
  // measured in float64 at once. Without the second, that pass computes its own.
  double* pairs[2];
  Frame* frames;
  double* centres;
};

// `count` members, each of n rows of d numbers. Strides count elements.
struct Input {
  const void* data;
  Storage type;
  Index count, n, d, batch_stride, row_stride, col_stride;
  Kernel kernel;
  const double* sigmas = nullptr;
  Index sigma_stride = 0;
  double sigma = 1;  // For all members, if there are no `sigmas`.
  bool by_median = false;
  Store store = {};

  HSIC_INLINE bool radial() const { return kernel.radial(); }
  // An input with one member answers for every output.
  HSIC_INLINE Index member_for(Index output) const { return count == 1 ? 0 : output; }
  HSIC_INLINE Index at(Index member, Index row, Index col) const {
    return member * batch_stride + row * row_stride + col * col_stride;
  }
  HSIC_DEVICE double bandwidth(Index member) const {
    const double value = sigmas ? sigmas[member * sigma_stride] : sigma;
    return value > 0 && value < INFINITY ? value : NAN;
  }
};

// A contiguous array of float32 or float64 results.
struct Numbers {
  void* data;
  int is_double;

  HSIC_DEVICE double get(Index at) const {
    return is_double ? static_cast<const double*>(data)[at] : static_cast<const float*>(data)[at];
  }
  HSIC_DEVICE void set(Index at, double value) const {
    if (is_double) {
      static_cast<double*>(data)[at] = value;
    } else {
      static_cast<float*>(data)[at] = float(value);
    }
  }
};

// Contiguous (count, n, n) matrices.
inline Input matrices_at(const Numbers& numbers, Index count, Index n) {
  const Storage type = numbers.is_double ? Storage::float64 : Storage::float32;
  return {numbers.data, type, count, n, n, n * n, n, 1, {Metric::given, Function::identity}};
}

// The pairs that are tied with each member's median, which ties.h describes.
struct Ties {
  unsigned* bits;  // Null if no gradient flows through the median rule.
  const double* sigmas;
  Input sample;
  const int* slots;  // Each row's place in the sample, or -1. Null if the sample is all rows.
};

// Where a backward pass writes one input's gradients. A null pointer means that one is not needed.
struct Target {
  Numbers rows;
  double* sigmas;
  Ties ties = {};
};

// One pass over the tiles of two inputs, forward or backward.
struct Pass {
  Input inputs[2];
  bool is_double;  // Whether the results are, so that float32 is not tried.
  bool average;    // Whether the second input stands for the mean of its members' Gram matrices.
  bool cka;        // Whether the HSIC of each input with itself counts too.
  Estimator estimator;
  double* terms;    // (outputs, 3): HSIC of x with y, of x with x and of y with y.
  double* offsets;  // (outputs, 2, n): entry (i, j) is centred by taking off offsets i and j.
  float* kept[2];   // Tiles that the forward pass leaves for the backward pass, or null.
  TileRange tiles;

  Index n() const { return inputs[0].n; }
  Index outputs() const {
    return average || inputs[1].count == 1 ? inputs[0].count : inputs[1].count;
  }
  bool averaged(int side) const { return average && side == 1; }
};

// What float32 cannot vouch for. The device raises these flags, and float64 then starts afresh.
struct Float64Flags {
  float* any;        // Whether either of the other two is raised.
  float* gradients;  // Whether they need float64. It is null if no backward pass follows.
  float* values;     // Whether each output's value needs float64.

  HSIC_DEVICE bool about_gradients() const { return gradients && *gradients != 0; }
  // Whether a pass in float64 has work for an output. Without flags, float32 was not tried.
  HSIC_DEVICE bool about_value(Index output) const { return !any || values[output] != 0; }
  HSIC_DEVICE bool concern(Index output) const { return about_value(output) || about_gradients(); }
};

struct Resources {
  Index budget;   // Bytes of scratch that a pass aims at.
  Index blocks;   // How many blocks fill a GPU.
  Index columns;  // The most in one slice of a wide input: a multiple of 16, up to 1,024.
};

}  // namespace hsic::gpu
