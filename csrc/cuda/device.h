// What every kernel builds on: blocks of 128 threads, 16-byte vectors, sums over a warp and a
// block, and the types that inputs are stored in.
#pragma once

#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cmath>
#include <cstring>
#include <type_traits>

#include "../shared/functions.h"

#define HSIC_DEVICE __device__ __forceinline__

// Lets a test count the terms that a thread adds up: products of two numbers, or their differences.
#if !defined(HSIC_COUNT_TERMS)
#define HSIC_COUNT_TERMS(type, are_differences, count)
#endif

namespace hsic::gpu {

constexpr int kWarp = 32, kWarps = 4, kThreads = kWarps * kWarp;

template <class T>
constexpr bool kSingle = std::is_same_v<T, float>;
template <class T>
constexpr int kLanes = 16 / sizeof(T);

template <class T>
using Bits = std::conditional_t<kSingle<T>, unsigned, unsigned long long>;

template <class T>
struct alignas(16) Vec {
  T lanes[kLanes<T>];

  HSIC_DEVICE T& operator[](int lane) { return lanes[lane]; }
  HSIC_DEVICE T operator[](int lane) const { return lanes[lane]; }
};

HSIC_INLINE Index divide_up(Index a, Index b) { return (a + b - 1) / b; }
HSIC_INLINE Index round_up(Index a, Index b) { return divide_up(a, b) * b; }

// The compiler would work out every address that follows from this ahead of all loops, and run out
// of registers to hold them. So each call hides from it that the number is always the same.
HSIC_DEVICE int thread() {
  unsigned number = threadIdx.x;
  asm volatile("" : "+r"(number));
  return number % kThreads;
}

template <class To, class From>
HSIC_DEVICE To same_bits(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

struct SingleLane {
  template <class T>
  using Of = T;

  template <class T>
  static HSIC_INLINE T root(T v) {
    return std::sqrt(v);
  }
  template <class T>
  static HSIC_INLINE T below(T v, T limit, T a, T b) {
    return v < limit ? a : b;
  }
  template <class T>
  static HSIC_INLINE T shift(T v, int by) {
    Bits<T> bits;
    memcpy(&bits, &v, sizeof v);
    bits <<= by;
    memcpy(&v, &bits, sizeof v);
    return v;
  }
};

// Every lane gets the same bits.
HSIC_DEVICE double warp_sum(double v) {
  for (int distance = kWarp / 2; distance; distance /= 2) v += __shfl_xor_sync(~0u, v, distance);
  return v;
}

// The sum over this lane and those before it.
HSIC_DEVICE unsigned warp_prefix(unsigned v) {
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const unsigned before = __shfl_up_sync(~0u, v, distance);
    if (thread() % kWarp >= distance) v += before;
  }
  return v;
}

// Sums each of N numbers over the block, for every thread. Two calls with one BlockSums need a
// barrier between them.
template <int N>
struct BlockSums {
  double of_warps[kWarps][N];

  HSIC_DEVICE void add_up(double (&v)[N]) {
    HSIC_UNROLL
    for (int i = 0; i < N; ++i) {
      const double sum = warp_sum(v[i]);
      if (thread() % kWarp == 0) of_warps[thread() / kWarp][i] = sum;
    }
    __syncthreads();
    HSIC_UNROLL
    for (int i = 0; i < N; ++i) {
      v[i] = 0;
      for (int warp = 0; warp < kWarps; ++warp) v[i] += of_warps[warp][i];
    }
  }
};

struct Half {
  unsigned short bits;
};
struct BFloat {
  unsigned short bits;
};

HSIC_DEVICE float widen(Half x) { return __half2float(__ushort_as_half(x.bits)); }
HSIC_DEVICE float widen(BFloat x) { return same_bits<float>(std::uint32_t(x.bits) << 16); }
HSIC_DEVICE float widen(float x) { return x; }
HSIC_DEVICE double widen(double x) { return x; }

// Calls body with `data` as a pointer to its type.
template <class F>
HSIC_DEVICE void with_type(Storage type, const void* data, F body) {
  if (type == Storage::float32) {
    body(static_cast<const float*>(data));
  } else if (type == Storage::float64) {
    body(static_cast<const double*>(data));
  } else if (type == Storage::bfloat16) {
    body(static_cast<const BFloat*>(data));
  } else {
    body(static_cast<const Half*>(data));
  }
}

// A number of an input as T. One that float32 would round, such as a time stamp, becomes NaN, which
// sends the call to float64.
template <class T, class Stored>
HSIC_DEVICE T exactly(Stored x) {
  const T number = T(widen(x));
  if constexpr (sizeof(T) < sizeof(Stored)) {
    return number == x ? number : T(NAN);
  } else {
    return number;
  }
}

}  // namespace hsic::gpu
