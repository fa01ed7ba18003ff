// The rows of one member, seen from a typical row and in units near the bandwidth.
//
// |a|² + |b|² - 2 a·b keeps its digits only if a and b are not much longer than a - b, so a centre
// is taken off first. It is a median of nine rows, not the mean: that needs no pass over the data,
// a few wild rows cannot drag it away, and constant columns come out as exact zeros. The unit is a
// power of two, which changes no digit and keeps squares from overflowing or vanishing.
//
// Rows of a few columns are "direct": their differences cost no more than their products, so they
// are subtracted as they are, forward and backward, and need no centre.
#pragma once

#include <cmath>

#include "buffer.h"
#include "tiles.h"

namespace hsic {

constexpr Index kMostDirect = 8;  // Columns.

inline bool is_direct(const Kernel& kernel, Index d) { return kernel.radial() && d <= kMostDirect; }

template <class T>
class Frame {
 public:
  // A coordinate is cut off here, where every kernel has long since vanished, so that no sum of
  // squares overflows. Two rows that are both cut off look close, and get measured directly.
  static constexpr T kFar = T(kSingle<T> ? 0x1p48 : 0x1p480);

  Frame(const Input& input, bool centred)
      : input_(input),
        direct_(is_direct(input.kernel, input.d)),
        centred_(centred && !direct_),
        centre_(round_up(input.d, kLanes<T>)) {
    for (int i = 0; i < 9; ++i) samples_[i] = sample_row(i, input.n) * input.row_stride;
  }

  void select(Index member) {
    data_ = input_.rows<T>(member);
    next_ = member + 1 < input_.count ? input_.rows<T>(member + 1) : nullptr;
    if (const double sigma = input_.bandwidth(member); sigma != sigma_) set_bandwidth(sigma);
    for (Index k = 0; k < d(); k += kLanes<T>) {
      Vec<T> centre{};
      if (centred_) centre = ninther([&](int i) { return load_some(sample(i) + k, d() - k); });
      store(&centre_[k], centre * 0 == 0 ? centre : Vec<T>{});
    }
  }

  Index n() const { return input_.n; }
  Index d() const { return input_.d; }
  bool linear() const { return input_.kernel.linear(); }
  bool direct() const { return direct_; }
  const T* row(Index i) const { return data_ + i * input_.row_stride; }
  const T* next() const { return next_; }  // The rows of the member after this one, if any.
  Index row_stride() const { return input_.row_stride; }
  double sigma() const { return sigma_; }
  T scale() const { return scale_; }
  // Turns a squared distance in this frame into s = |a - b|² / sigma². At most 1.
  double to_s() const { return to_s_; }

  // Takes the numbers that start at column k of a row into the frame. Loops copy it, so that its
  // parts stay in registers.
  struct Map {
    Vec<T> centre, scale, limit;

    HSIC_INLINE Vec<T> operator()(Vec<T> raw) const {
      // The last term turns an infinity into NaN, which nothing later mistakes for a far row.
      return at_least(at_most((raw - centre) * scale, limit), -limit) + raw * 0;
    }
  };
  Map map(Index k) const {
    return {load(&centre_[k]), splat(scale_), splat(linear() ? T(INFINITY) : kFar)};
  }

  // The squared distance in this frame by direct differences. Zero only if the rows are equal.
  T distance(const T* a, const T* b) const {
    Vec<T> sums[2] = {};
    Bits<T> different{};
    const Index width = d();
    const auto add = [&](Vec<T>& sum, Vec<T> left, Vec<T> right) {
      const Vec<T> difference = (left - right) * scale_;
      sum += difference * difference;
      different |= Bits<T>(left != right);
    };
    Index k = 0;
    for (; k + 2 * kLanes<T> <= width; k += 2 * kLanes<T>) {
      add(sums[0], load(a + k), load(b + k));
      add(sums[1], load(a + k + kLanes<T>), load(b + k + kLanes<T>));
    }
    for (; k < width; k += kLanes<T>)
      add(sums[0], load_some(a + k, width - k), load_some(b + k, width - k));
    if (!sign_bits<T>(different)) return 0;
    const T sum = sum_lanes<T>(sums[0] + sums[1]);
    return at_least(at_most(sum, kFar * kFar), std::numeric_limits<T>::min());
  }

  T typical_distance() const {
    Vec<T> sums[9] = {};
    for (Index k = 0; k < d(); k += kLanes<T>) {
      Vec<T> rows[9];
      HSIC_UNROLL
      for (int i = 0; i < 9; ++i) rows[i] = load_some(sample(i) + k, d() - k);
      HSIC_UNROLL
      for (int i = 0; i < 9; ++i) {
        const Vec<T> difference = (rows[i] - rows[(i + 4) % 9]) * scale_;
        sums[i] += difference * difference;
      }
    }
    return at_most(ninther([&](int i) { return sum_lanes<T>(sums[i]); }), kFar * kFar);
  }

 private:
  const T* sample(int i) const { return data_ + samples_[i]; }

  void set_bandwidth(double sigma) {
    if (sigma > 0 && std::isfinite(sigma)) {
      constexpr int kRange = 1 - std::numeric_limits<T>::min_exponent;
      sigma_ = std::max(sigma, double(std::numeric_limits<T>::min()));
      scale_ = T(power_of_two(-std::min(exponent_of(sigma_), kRange)));
    } else {
      sigma_ = NAN;
      scale_ = 1;
    }
    to_s_ = 1 / (sigma_ * scale_) / (sigma_ * scale_);
  }

  Input input_;
  bool direct_, centred_;
  Buffer<T> centre_;
  Index samples_[9];  // Where nine of the rows start.
  const T *data_ = nullptr, *next_ = nullptr;
  double sigma_ = 1, to_s_ = 1;
  T scale_ = 1;
};

}  // namespace hsic
