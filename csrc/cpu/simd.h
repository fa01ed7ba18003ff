// Vectors as wide as the instruction set that this file is compiled for. All that depends on the
// instruction set is here; the rest of the code uses GCC's vector extensions.
#pragma once

#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>

#include "../shared/numerics.h"
#include "arguments.h"

#if defined(__SSE2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#if defined(__clang__)
#define HSIC_ONE_COPY __attribute__((noinline))
#else
#define HSIC_ONE_COPY __attribute__((noinline, noclone))
#endif

namespace hsic {

// The matrix product holds kRegisterRows x kRegisterVecs vectors of sums in registers.
#if defined(__AVX512F__)
constexpr int kVectorBytes = 64, kRegisterRows = 8, kRegisterVecs = 2;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32, kRegisterRows = 4, kRegisterVecs = 3;
#elif defined(__aarch64__)
constexpr int kVectorBytes = 16, kRegisterRows = 4, kRegisterVecs = 4;
#else
constexpr int kVectorBytes = 16, kRegisterRows = 4, kRegisterVecs = 2;
#endif

// Whether two vector adders run beside the two multipliers, as they do from Zen 4 on. On Intel's
// processors they share ports, and narrower instruction sets have too few registers to use them.
#if defined(__AVX512F__)
constexpr bool kMayPair = true;
inline bool has_spare_adders() { return __builtin_cpu_is("amd"); }
#else
constexpr bool kMayPair = false;
inline bool has_spare_adders() { return false; }
#endif

template <class T>
struct Vector {
  typedef T type __attribute__((vector_size(kVectorBytes)));
};
template <class T>
using Vec = typename Vector<T>::type;
template <class T>
constexpr bool kSingle = std::is_same_v<T, float>;
template <class T>
using Int = std::conditional_t<sizeof(T) == 4, std::int32_t, std::int64_t>;
template <class T>
using Bits = Vec<std::make_unsigned_t<Int<T>>>;
template <class T>
constexpr int kLanes = kVectorBytes / sizeof(T);
template <class T>
constexpr auto kSignBit = std::make_unsigned_t<Int<T>>(1) << (8 * sizeof(T) - 1);

using Wide = Vec<double>;
constexpr int kWideLanes = kLanes<double>;

template <class T>
HSIC_INLINE Vec<T> splat(T value) {
  return value - Vec<T>{};
}

template <class T>
HSIC_INLINE Vec<T> load(const T* from) {
  Vec<T> v;
  std::memcpy(&v, from, sizeof v);
  return v;
}

template <class T>
HSIC_INLINE void store(T* to, Vec<T> v) {
  std::memcpy(to, &v, sizeof v);
}

template <class T>
HSIC_INLINE Vec<Int<T>> lane_numbers() {
  static constexpr Int<T> kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load(kNumbers);
}

template <class To, class From>
HSIC_INLINE To same_bits(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

// Reads no more than `count` elements, and fills up with zeros.
template <class T>
HSIC_INLINE Vec<T> load_some(const T* from, Index count) {
  if (count >= kLanes<T>) return load(from);
#if defined(__AVX512F__) && !defined(__SANITIZE_ADDRESS__)  // It does not check masked accesses.
  if constexpr (kSingle<T>) return _mm512_maskz_loadu_ps((1u << count) - 1, from);
  if constexpr (!kSingle<T>) return _mm512_maskz_loadu_pd((1u << count) - 1, from);
#elif defined(__AVX2__) && !defined(__SANITIZE_ADDRESS__)
  const __m256i mask = __m256i(lane_numbers<T>() < Int<T>(count));
  if constexpr (kSingle<T>) return _mm256_maskload_ps(from, mask);
  if constexpr (!kSingle<T>) return _mm256_maskload_pd(from, mask);
#else
  Vec<T> v{};
  HSIC_UNROLL
  for (int lane = 0; lane < kLanes<T>; ++lane)
    if (lane < count) v[lane] = from[lane];
  return v;
#endif
}

template <class T>
HSIC_INLINE void store_some(T* to, Vec<T> v, Index count) {
  if (count >= kLanes<T>) return store(to, v);
#if defined(__AVX512F__) && !defined(__SANITIZE_ADDRESS__)
  if constexpr (kSingle<T>) _mm512_mask_storeu_ps(to, (1u << count) - 1, v);
  if constexpr (!kSingle<T>) _mm512_mask_storeu_pd(to, (1u << count) - 1, v);
#else
  HSIC_UNROLL
  for (int lane = 0; lane < kLanes<T>; ++lane)
    if (lane < count) to[lane] = v[lane];
#endif
}

typedef float Narrow __attribute__((vector_size(kVectorBytes / 2)));

HSIC_INLINE Wide load_wide(const double* from) { return load(from); }
HSIC_INLINE Wide load_wide(const float* from) {
  Narrow v;
  std::memcpy(&v, from, sizeof v);
#if defined(__AVX512F__)  // GCC splits the generic conversion in two.
  return _mm512_maskz_cvtps_pd(0xff, v);
#elif defined(__AVX2__)
  return _mm256_cvtps_pd(v);
#else
  return __builtin_convertvector(v, Wide);
#endif
}

HSIC_INLINE void store_wide(double* to, Wide v) { store(to, v); }
HSIC_INLINE void store_wide(float* to, Wide v) {
  const Narrow narrow = __builtin_convertvector(v, Narrow);
  std::memcpy(to, &narrow, sizeof narrow);
}

// load_some and store_some, in float64.
template <class T>
HSIC_INLINE Wide load_some_wide(const T* from, Index count) {
  if (count >= kWideLanes) return load_wide(from);
  T rest[kLanes<T>];
  store(rest, load_some(from, count));
  return load_wide(rest);
}

HSIC_INLINE void store_some_wide(double* to, Wide v, Index count) { store_some(to, v, count); }
HSIC_INLINE void store_some_wide(float* to, Wide v, Index count) {
  if (count >= kWideLanes) return store_wide(to, v);
  const Narrow narrow = __builtin_convertvector(v, Narrow);
  HSIC_UNROLL
  for (int lane = 0; lane < kWideLanes; ++lane)
    if (lane < count) to[lane] = narrow[lane];
}

template <class T>
HSIC_INLINE Vec<T> magnitude(Vec<T> v) {
  return Vec<T>(Bits<T>(v) & ~kSignBit<T>);
}

// These instructions treat a NaN as the functions in shared/numerics.h do, which GCC overlooks.
#if defined(__AVX512F__)
#define HSIC_X86(name) _mm512_##name
#elif defined(__AVX2__)
#define HSIC_X86(name) _mm256_##name
#elif defined(__SSE2__)
#define HSIC_X86(name) _mm_##name
#endif
#if defined(HSIC_X86)
HSIC_INLINE Vec<float> at_most(Vec<float> v, Vec<float> limit) {
  return HSIC_X86(min_ps)(limit, v);
}
HSIC_INLINE Vec<float> at_least(Vec<float> v, Vec<float> limit) {
  return HSIC_X86(max_ps)(limit, v);
}
HSIC_INLINE Wide at_most(Wide v, Wide limit) { return HSIC_X86(min_pd)(limit, v); }
HSIC_INLINE Wide at_least(Wide v, Wide limit) { return HSIC_X86(max_pd)(limit, v); }
#endif

template <class T>
HSIC_INLINE Vec<T> root(Vec<T> v) {
#if defined(HSIC_X86)
  if constexpr (kSingle<T>) return HSIC_X86(sqrt_ps)(v);
  if constexpr (!kSingle<T>) return HSIC_X86(sqrt_pd)(v);
#elif defined(__aarch64__)
  if constexpr (kSingle<T>) return Vec<T>(vsqrtq_f32(float32x4_t(v)));
  if constexpr (!kSingle<T>) return Vec<T>(vsqrtq_f64(float64x2_t(v)));
#else
  for (int lane = 0; lane < kLanes<T>; ++lane) v[lane] = __builtin_sqrt(v[lane]);
  return v;
#endif
}

// sum + v², always rounded in the same way. Left alone, the compiler fuses some and not others.
HSIC_INLINE Wide add_square(Wide sum, Wide v) {
#if defined(__AVX512F__)
  return _mm512_fmadd_pd(v, v, sum);
#elif defined(__AVX2__)
  return _mm256_fmadd_pd(v, v, sum);
#elif defined(__aarch64__)
  return Wide(vfmaq_f64(float64x2_t(sum), float64x2_t(v), float64x2_t(v)));
#else
  return sum + v * v;
#endif
}

// Bit i is the sign bit of lane i.
template <class T>
HSIC_INLINE unsigned sign_bits(Bits<T> v) {
#if defined(__AVX512F__)
  return kSingle<T> ? _mm512_movepi32_mask(__m512i(v)) : _mm512_movepi64_mask(__m512i(v));
#elif defined(__AVX2__)
  return kSingle<T> ? _mm256_movemask_ps(__m256(v)) : _mm256_movemask_pd(__m256d(v));
#elif defined(__SSE2__)
  return kSingle<T> ? _mm_movemask_ps(__m128(v)) : _mm_movemask_pd(__m128d(v));
#else
  unsigned bits = 0;
  for (int lane = 0; lane < kLanes<T>; ++lane) bits |= unsigned(v[lane] >= kSignBit<T>) << lane;
  return bits;
#endif
}

template <class T, int... Lane>
HSIC_INLINE Vec<T> shuffle(Vec<T> a, Vec<T> b) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, Lane...);
#else
  return __builtin_shuffle(a, b, Bits<T>{Lane...});
#endif
}

template <class T, int Distance, class F, int... Lane>
HSIC_INLINE T fold(Vec<T> v, F join, std::integer_sequence<int, Lane...> lanes) {
  if constexpr (Distance == 0) {
    return v[0];
  } else {
    return fold<T, Distance / 2>(join(v, shuffle<T, (Lane ^ Distance)...>(v, v)), join, lanes);
  }
}

template <class T>
HSIC_INLINE T sum_lanes(Vec<T> v) {
  return fold<T, kLanes<T> / 2>(
      v, [](Vec<T> a, Vec<T> b) { return a + b; }, std::make_integer_sequence<int, kLanes<T>>{});
}

template <class T>
HSIC_INLINE T largest_lane(Vec<T> v) {
  return fold<T, kLanes<T> / 2>(
      v, [](Vec<T> a, Vec<T> b) { return at_least(a, b); },
      std::make_integer_sequence<int, kLanes<T>>{});
}

// Lanes of a whose number has the bit `Side` change places with the lanes of b that lack it.
template <class T, int Side, int... Lane>
HSIC_INLINE void exchange(Vec<T>& a, Vec<T>& b, std::integer_sequence<int, Lane...>) {
  constexpr int kOther = kLanes<T>;
  const Vec<T> first = shuffle<T, (Lane & Side ? kOther + Lane - Side : Lane)...>(a, b);
  b = shuffle<T, (Lane & Side ? kOther + Lane : Lane + Side)...>(a, b);
  a = first;
}

// Lane i of the result is the sum of the lanes of v[i]. It overwrites the kLanes vectors.
template <class T, int Side = kLanes<T> / 2>
HSIC_INLINE Vec<T> sum_each(Vec<T>* v) {
  HSIC_UNROLL
  for (int i = 0; i < Side; ++i) {
    exchange<T, Side>(v[i], v[i + Side], std::make_integer_sequence<int, kLanes<T>>{});
    v[i] += v[i + Side];
  }
  if constexpr (Side > 1) return sum_each<T, Side / 2>(v);
  return v[0];
}

// Transposes a square of kLanes vectors in registers: it exchanges the off-diagonal quarters of
// every square of side 2 Side, then of the smaller ones.
template <class T, int Side = kLanes<T> / 2>
HSIC_INLINE void transpose(Vec<T>* v) {
  HSIC_UNROLL
  for (int i = 0; i < kLanes<T>; ++i)
    if (!(i & Side))
      exchange<T, Side>(v[i], v[i + Side], std::make_integer_sequence<int, kLanes<T>>{});
  if constexpr (Side > 1) transpose<T, Side / 2>(v);
}

template <class T>
HSIC_INLINE void copy_transposed(const T* from, Index from_stride, T* to, Index to_stride) {
  Vec<T> v[kLanes<T>];
  HSIC_UNROLL
  for (int i = 0; i < kLanes<T>; ++i) v[i] = load(from + i * from_stride);
  transpose<T>(v);
  HSIC_UNROLL
  for (int i = 0; i < kLanes<T>; ++i) store(to + i * to_stride, v[i]);
}

// Narrow kernels produce denormals, which many x86 processors handle a hundred times slower. This
// sets whether a thread flushes them to zero, for as long as it lives.
class FlushDenormals {
 public:
#if defined(__SSE2__)
  explicit FlushDenormals(bool on) { set(on); }
  ~FlushDenormals() { set(previous_); }
  static bool is_on() { return _MM_GET_FLUSH_ZERO_MODE() == _MM_FLUSH_ZERO_ON; }

 private:
  static void set(bool on) { _MM_SET_FLUSH_ZERO_MODE(on ? _MM_FLUSH_ZERO_ON : _MM_FLUSH_ZERO_OFF); }
  bool previous_ = is_on();
#else
  explicit FlushDenormals(bool) {}
  static bool is_on() { return false; }
#endif
};

// What the program had chosen before it called the kernels.
static thread_local bool caller_flushes = false;

}  // namespace hsic
