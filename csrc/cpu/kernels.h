// The kernel functions of shared/functions.h, on vectors and on bundles of them.
#pragma once

#include "../shared/functions.h"
#include "simd.h"

namespace hsic {

// A kernel function is one long chain of steps, each of which waits for the last. On a bundle, each
// step is taken for several vectors in a row, which fills those waits.
constexpr int kBundle = kVectorBytes == 64 ? 4 : 2;

template <class T>
struct Bundle {
  Vec<T> parts[kBundle];

  // The bundle whose vectors are part(0), part(1) and so on.
  template <class F>
  static HSIC_INLINE Bundle of(F part) {
    Bundle bundle;
    HSIC_UNROLL
    for (int i = 0; i < kBundle; ++i) bundle.parts[i] = part(i);
    return bundle;
  }

#define HSIC_OPERATOR(op)                                       \
  friend HSIC_INLINE Bundle operator op(Bundle a, Bundle b) {   \
    return of([&](int i) { return a.parts[i] op b.parts[i]; }); \
  }                                                             \
  friend HSIC_INLINE Bundle operator op(Bundle a, T b) {        \
    return of([&](int i) { return a.parts[i] op b; });          \
  }                                                             \
  friend HSIC_INLINE Bundle operator op(T a, Bundle b) {        \
    return of([&](int i) { return a op b.parts[i]; });          \
  }
  HSIC_OPERATOR(+)
  HSIC_OPERATOR(-)
  HSIC_OPERATOR(*)
  HSIC_OPERATOR(/)
#undef HSIC_OPERATOR

  friend HSIC_INLINE Bundle operator-(Bundle a) {
    return of([&](int i) { return -a.parts[i]; });
  }
  friend HSIC_INLINE Bundle at_most(Bundle a, Bundle limit) {
    return of([&](int i) { return hsic::at_most(a.parts[i], limit.parts[i]); });
  }
};

struct VectorLanes {
  template <class T>
  using Of = Vec<T>;

  template <class T>
  static HSIC_INLINE Vec<T> root(Vec<T> v) {
    return hsic::root<T>(v);
  }
  template <class T>
  static HSIC_INLINE Vec<T> shift(Vec<T> v, int bits) {
    return Vec<T>(Bits<T>(v) << bits);
  }

  template <class T>
  static HSIC_INLINE Vec<T> below(Vec<T> v, T limit, Vec<T> a, Vec<T> b) {
    return v < limit ? a : b;
  }

  template <class T>
  static HSIC_INLINE Bundle<T> below(Bundle<T> v, T limit, Bundle<T> a, Bundle<T> b) {
    return Bundle<T>::of([&](int i) { return below(v.parts[i], limit, a.parts[i], b.parts[i]); });
  }
  template <class T>
  static HSIC_INLINE Bundle<T> root(Bundle<T> v) {
    return Bundle<T>::of([&](int i) { return root<T>(v.parts[i]); });
  }
  template <class T>
  static HSIC_INLINE Bundle<T> shift(Bundle<T> v, int bits) {
    return Bundle<T>::of([&](int i) { return shift<T>(v.parts[i], bits); });
  }
};

template <class F>
void with_kernel_function(const Kernel& kernel, F body) {
  with_function<VectorLanes>(kernel, body);
}

}  // namespace hsic
