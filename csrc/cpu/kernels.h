// The kernel functions of shared/functions.h, on vectors and on bundles of them.
#pragma once

#include "table.h"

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

// What is taken off a function's values: 1 at the widest `ones` of its scales, and then `typical`.
template <class T>
struct Level {
  int ones = 0;
  T typical = 0;
};

// Calls body(function), if the kernel is one of distance. function(s) gives the value less the
// level and the slope, for a vector or a bundle. A table counts as one scale.
template <class T, class F>
HSIC_INLINE void with_kernel_function(const Kernel& kernel, Level<T> level, F body) {
  if (!kernel.table.octaves)
    return with_function<VectorLanes>(kernel, [&](auto function) __attribute__((always_inline)) {
      body([=](auto s) __attribute__((always_inline)) {
        auto found = function.template at<T>(s, level.ones);
        found.value = found.value - level.typical;
        return found;
      });
    });
  body([&table = kernel.table, origin = level.typical + (level.ones > 0)](auto s) {
    if constexpr (std::is_same_v<decltype(s), Bundle<T>>) {
      ValueAndSlope<Bundle<T>> found;
      for (int i = 0; i < kBundle; ++i) {
        const auto one = look_up<T>(table, s.parts[i], origin);
        found.value.parts[i] = one.value, found.slope.parts[i] = one.slope;
      }
      return found;
    } else {
      return look_up<T>(table, s, origin);
    }
  });
}

}  // namespace hsic
