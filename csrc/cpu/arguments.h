// What call.h hands to the passes over tiles: pointers, sizes and strides.
#pragma once

#include <algorithm>

#include "../shared/ranges.h"

namespace hsic {

// `count` members, each of n rows of d adjacent numbers. Strides count elements.
struct Input {
  const void* data;
  Index count, n, d, batch_stride, row_stride;
  Kernel kernel;
  const double* sigma;  // Null for the linear kernel, and for plain distances.
  Index sigma_stride;

  template <class T>
  const T* rows(Index member) const {
    return static_cast<const T*>(data) + member * batch_stride;
  }
  bool given() const { return kernel.given(); }
  // The columns that go into products.
  Index depth() const { return given() ? 0 : d; }
  double bandwidth(Index member) const { return sigma ? sigma[member * sigma_stride] : 1.0; }
};

struct Resources {
  int threads;
  Index block;  // Rows of the square of the Gram matrix that is worked on at once: whole tiles.
};

// Tiles that an input has in the workspace, if any: each member's pairs, or the mean of their Gram
// matrices.
struct Kept {
  void* tiles = nullptr;
  // Null unless the median rule writes them, before the forward pass. It leaves plain squared
  // distances, and for each member the factor that turns them into s.
  double* to_s = nullptr;
};

// One pass over the tiles of two inputs, forward or backward.
struct Pass {
  Input inputs[2];
  Kept kept[2];
  bool average;  // Whether the second input stands for the mean of its members' Gram matrices.
  bool cka;      // Whether the HSIC of each input with itself counts too.
  Estimator estimator;
  double* terms;    // (outputs, 3): HSIC of x with y, of x with x and of y with y.
  double* offsets;  // (outputs, 2, n): entry (i, j) is centred by taking off offsets i and j.
  Resources resources;
  TileRange tiles;

  Index n() const { return inputs[0].n; }
  Index outputs() const { return std::max(inputs[0].count, average ? 1 : inputs[1].count); }
  bool averaged(int side) const { return average && side == 1; }
  double* offsets_of(Index output, int side) const { return offsets + (2 * output + side) * n(); }
};

// Whole rows of an n x n matrix, from row `top` on.
struct Strip {
  const void* rows;
  Index top, height;
};

}  // namespace hsic
