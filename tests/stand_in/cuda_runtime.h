// As much of CUDA as csrc/cuda uses, so that g++ compiles that very source for the CPU.
// runtime.cpp runs the threads.
#pragma once

#include <math.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <tuple>
#include <utility>

#define __host__
#define __device__
#define __global__
#define __shared__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define CUDART_VERSION 0

struct Coordinate {
  unsigned x;
};
extern Coordinate threadIdx, blockIdx, gridDim;

using cudaStream_t = struct Stream*;
enum cudaError_t { cudaSuccess, cudaErrorInjected, cudaErrorDivergence, cudaErrorConfiguration };
struct cudaFuncAttributes {};

namespace stand_in {

// Both wait for all threads that take part. `site` tells the calls in the source apart.
int barrier(const char* site, bool vote);                          // Returns the number of votes.
const std::uint64_t* exchange(unsigned mask, std::uint64_t bits);  // Returns each lane's bits.

// `name` holds that of the kernel's first argument.
cudaError_t launch(const char* name, unsigned blocks, unsigned threads, std::size_t shared_bytes,
                   cudaStream_t stream, void (*body)(const void*), const void* closure);
cudaError_t call(cudaStream_t stream);
void fence(char* piece, std::size_t bytes, std::size_t padded_bytes);
void count_terms(bool in_float64, bool are_differences, long count);

template <class... Arguments, std::size_t... I>
void unpack(void (*kernel)(Arguments...), void** arguments, std::index_sequence<I...>) {
  kernel(*static_cast<Arguments*>(arguments[I])...);
}

}  // namespace stand_in

#define STAND_IN_QUOTE(line) #line
#define STAND_IN_SITE(line) __FILE__ ":" STAND_IN_QUOTE(line)
#define __syncthreads() void(stand_in::barrier(STAND_IN_SITE(__LINE__), false))
#define __syncthreads_count(vote) stand_in::barrier(STAND_IN_SITE(__LINE__), vote)
#define __syncthreads_or(vote) (__syncthreads_count(vote) != 0)
#define HSIC_FENCE stand_in::fence
#define HSIC_COUNT_TERMS(type, ...) stand_in::count_terms(sizeof(type) == 8, __VA_ARGS__)

template <class T>
T __shfl_sync(unsigned mask, T value, int lane) {
  static_assert(sizeof(T) == 4 || sizeof(T) == 8);
  std::uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof value);
  std::memcpy(&value, stand_in::exchange(mask, bits) + lane, sizeof value);
  return value;
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int distance) {
  return __shfl_sync(mask, value, threadIdx.x % 32 ^ distance);
}

template <class T>
T __shfl_up_sync(unsigned mask, T value, int distance) {
  const int lane = threadIdx.x % 32;
  return __shfl_sync(mask, value, lane < distance ? lane : lane - distance);
}

inline unsigned __ballot_sync(unsigned mask, bool vote) {
  const std::uint64_t* const votes = stand_in::exchange(mask, vote);
  unsigned bits = 0;
  for (int lane = 0; lane < 32; ++lane) bits |= unsigned(votes[lane]) << lane;
  return bits;
}

inline int __ffs(int bits) { return __builtin_ffs(bits); }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __clzll(long long bits) { return bits ? __builtin_clzll(bits) : 64; }

// One thread runs at a time.
template <class T>
T atomicAdd(T* to, T value) {
  return std::exchange(*to, *to + value);
}
template <class T>
T atomicMax(T* to, T value) {
  return std::exchange(*to, std::max(*to, value));
}
inline unsigned atomicOr(unsigned* to, unsigned bits) { return std::exchange(*to, *to | bits); }
inline unsigned atomicAnd(unsigned* to, unsigned bits) { return std::exchange(*to, *to & bits); }

template <class... Arguments>
cudaError_t cudaLaunchKernel(void (*kernel)(Arguments...), unsigned blocks, unsigned threads,
                             void** arguments, std::size_t shared_bytes, cudaStream_t stream) {
  const auto body = [=] {
    stand_in::unpack(kernel, arguments, std::index_sequence_for<Arguments...>{});
  };
  return stand_in::launch(
      __PRETTY_FUNCTION__, blocks, threads, shared_bytes, stream,
      [](const void* closure) { (*static_cast<decltype(body)*>(closure))(); }, &body);
}

inline cudaError_t cudaMemsetAsync(void* to, int byte, std::size_t bytes, cudaStream_t stream) {
  std::memset(to, byte, bytes);
  return stand_in::call(stream);
}

template <class Kernel>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, Kernel*) {
  return stand_in::call(nullptr);
}

const char* cudaGetErrorName(cudaError_t status);
inline const char* cudaGetErrorString(cudaError_t) { return "the stand-in refused"; }
