// The types that inputs and gradients are stored in, and copies between those and the type that the
// kernels compute in.
#pragma once

#include "../shared/problem.h"
#include "threads.h"

namespace hsic {

struct Half {
  std::uint16_t bits;
};
struct BFloat {
  std::uint16_t bits;
};

template <class T>
constexpr Storage kStorage = kSingle<T> ? Storage::float32 : Storage::float64;

// Calls body with a value of the type.
template <class F>
void with_type(Storage type, F body) {
  if (type == Storage::float16) body(Half{});
  if (type == Storage::bfloat16) body(BFloat{});
  if (type == Storage::float32) body(float{});
  if (type == Storage::float64) body(double{});
}

// The conversions have masks in place of branches, so that loops over them are vectorised.
HSIC_INLINE double widen(double x) { return x; }
HSIC_INLINE float widen(float x) { return x; }
HSIC_INLINE float widen(BFloat x) { return same_bits<float>(std::uint32_t(x.bits) << 16); }
HSIC_INLINE float widen(Half x) {
  const std::int32_t size = x.bits & 0x7fff;
  const std::uint32_t small = -(size < 0x400), endless = -(size >= 0x7c00);
  const std::uint32_t normal = ((size << 13) + (112 << 23)) | (endless & 0x7f800000);
  const std::uint32_t denormal = same_bits<std::uint32_t>(size * 0x1p-24f);
  return same_bits<float>((small & denormal) | (~small & normal) | (x.bits & 0x8000u) << 16);
}

// These round to the nearest number, and a tie to the even one.
HSIC_INLINE void narrow(double x, double& to) { to = x; }
HSIC_INLINE void narrow(double x, float& to) { to = float(x); }
HSIC_INLINE void narrow(float x, BFloat& to) {
  const std::uint32_t bits = same_bits<std::uint32_t>(x), invalid = -(x != x);
  to.bits = (~invalid & (bits + 0x7fff + (bits >> 16 & 1)) >> 16) | (invalid & 0x7fc0);
}
HSIC_INLINE void narrow(float x, Half& to) {
  const std::uint32_t bits = same_bits<std::uint32_t>(x), size = bits & 0x7fffffff;
  const std::uint32_t small = -(size < 113 << 23), endless = -(size >= 143 << 23);
  // Beside one half, the last bit of a float32 is worth that of a denormal float16.
  const std::uint32_t denormal = same_bits<std::uint32_t>(same_bits<float>(size) + 0.5f) & 0xffff;
  const std::uint32_t normal = (size - (112 << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  const std::uint32_t infinite = 0x7c00 | (-(size > 0x7f800000) & 0x200);
  to.bits = (small & denormal) | (endless & infinite) | (~small & ~endless & normal) |
            (bits >> 16 & 0x8000);
}

// Copying is bound by memory, so a task takes many numbers.
constexpr Index kCopyTask = 1 << 15;

// An operand's numbers as adjacent ones of type T. They are copied to `copy` only if they must be,
// and a batch of stride 0 is copied once. The bandwidth is still to be set.
template <class T>
Input load_input(const Operand& x, const void* data, int threads, Buffer<char>& copy) {
  if (x.type == kStorage<T> && (x.col_stride == 1 || x.d == 1))
    return {data, x.count, x.n, x.d, x.batch_stride, x.row_stride, x.kernel, nullptr, 0};
  const Index members = x.batch_stride ? x.count : 1, n = x.n, d = x.d, step = x.col_stride;
  copy.grow(members * n * d * sizeof(T));
  // Columns that lie apart are read a few at a time, so that their cache lines serve many rows.
  const Index width = std::min(d, step > 2 ? kTile : kCopyTask), height = kCopyTask / width;
  const Index down = divide_up(n, height), across = divide_up(d, width);
  const ThreadPool thread_pool{members * n * d < 2 * kCopyTask ? 1 : threads};
  with_type(x.type, [&](auto zero) {
    thread_pool.for_each(members * down * across, [&](Index task) {
      const Index member = task / (down * across), top = task / across % down * height;
      const Index left = task % across * width, size = std::min(width, d - left);
      for (Index i = top; i < std::min(top + height, n); ++i) {
        const auto* const from = static_cast<const decltype(zero)*>(data) +
                                 member * x.batch_stride + i * x.row_stride + left * step;
        T* const to = reinterpret_cast<T*>(copy.data()) + (member * n + i) * d + left;
        if (step == 1) {
          for (Index k = 0; k < size; ++k) to[k] = T(widen(from[k]));
        } else {
          for (Index k = 0; k < size; ++k) to[k] = T(widen(from[k * step]));
        }
      }
    });
  });
  return {copy.data(), x.count, n, d, members > 1 ? n * d : 0, d, x.kernel, nullptr, 0};
}

// A contiguous output that the kernels write in T. If it has another type, they write to scratch,
// and `finish` rounds each number once.
template <class T>
class Output {
 public:
  Output(void* data, Storage type, Index size)
      : data_(data), type_(type), size_(data && type != kStorage<T> ? size : 0), scratch_(size_) {}

  T* data() const { return size_ ? scratch_.data() : static_cast<T*>(data_); }

  void finish(int threads) const {
    with_type(type_, [&](auto zero) {
      ThreadPool{threads}.for_each(divide_up(size_, kCopyTask), [&](Index task) {
        const T* const from = scratch_.data();
        auto* const to = static_cast<decltype(zero)*>(data_);
        for (Index i = task * kCopyTask, end = std::min(i + kCopyTask, size_); i < end; ++i)
          narrow(from[i], to[i]);
      });
    });
  }

 private:
  void* data_;
  Storage type_;
  Index size_;
  Buffer<T> scratch_;
};

}  // namespace hsic
