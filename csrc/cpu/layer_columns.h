// Reads some of a layer's columns, less a centre that depends only on the layer and on T.
#pragma once

#include "layers.h"
#include "product.h"

namespace hsic {

template <class T>
class ColumnReader {
 public:
  static constexpr Index kWidest = 256;

  ColumnReader(const Layer& layer, Index n, void* const* tensors)
      : layer_(layer), n_(n), tensors_(tensors) {}

  // float32 takes the mean of a few rows, which keeps the entries small. float64 is for the hard
  // cases, and takes a median, which a wild row cannot drag away. Either makes a constant column
  // exactly zero.
  void select(Span cols) {
    cols_ = cols;
    const Index count = std::min(n_, kTile);
    sample_ = layer_.fetch<T>(tensors_, {0, count}, cols, sample_copy_, n_ / count);
    const T* const first = sample_.rows<T>(0);
    const Index stride = sample_.row_stride;
    each_vector([&](Index k, Index size) {
      const auto row = [&](Index i) { return load_some(first + i * stride + k, size); };
      if constexpr (kSingle<T>) {
        Vec<T> sums[2] = {};
        const Vec<T> origin = row(0);
        for (Index i = count % 2; i < count; i += 2)
          sums[0] += row(i) - origin, sums[1] += row(i + 1) - origin;
        store(centre_ + k, origin + (sums[0] + sums[1]) * (T(1) / count));
      } else {
        store(centre_ + k, ninther([&](int i) { return row(sample_row(i, count)); }));
      }
    });
  }

  // As a factor whose sum runs over the columns. Rows past the last are zero.
  void pack_rows(Span rows, Panels<T> to) {
    const Input block = fetch(rows);
    const Index stride = block.row_stride, width = cols_.size;
    for (Index top = 0; top < round_up(rows.size, kPanel); top += kLanes<T>)
      for (Index k = 0; k < width; k += kLanes<T>) {
        const T* const from = block.rows<T>(0) + top * stride + k;
        const Vec<T> centre = load(centre_ + k);
        Vec<T> v[kLanes<T>];
        if (top + kLanes<T> <= rows.size && k + kLanes<T> <= width) {
          HSIC_UNROLL
          for (int i = 0; i < kLanes<T>; ++i) {
            __builtin_prefetch(from + i * stride + width, 0, 2);
            v[i] = load(from + i * stride) - centre;
          }
        } else {
          HSIC_UNROLL
          for (int i = 0; i < kLanes<T>; ++i)
            v[i] =
                top + i < rows.size ? load_some(from + i * stride, width - k) - centre : Vec<T>{};
        }
        transpose<T>(v);
        HSIC_UNROLL
        for (int i = 0; i < kLanes<T>; ++i) store(to.at(top, k + i), v[i]);
      }
  }

  // As a factor whose sum runs over the rows.
  void pack_columns(Span rows, Panels<T> to) {
    const Input block = fetch(rows);
    for (Index i = 0; i < rows.size; ++i) {
      const T* const from = block.rows<T>(0) + i * block.row_stride;
      each_vector([&](Index k, Index count) {
        store(to.at(k, i), load_some(from + k, count) - load(centre_ + k));
      });
    }
  }

  // Row by row, each filled up with zeros to whole vectors.
  void copy_rows(T* to, Index stride) {
    const Input block = fetch({0, n_});
    for (Index i = 0; i < n_; ++i)
      each_vector([&](Index k, Index count) {
        const T* const from = block.rows<T>(0) + i * block.row_stride;
        store(to + i * stride + k, load_some(from + k, count) - load(centre_ + k));
      });
  }

  // Asks for the columns of a row that come after the selected ones. It must be inlined, or GCC
  // takes it for a function with no effect and drops the call.
  HSIC_INLINE void prefetch_next(Index row) const {
    if (layer_.col_stride != 1) return;
    const char* const first = layer_.address(tensors_, row, cols_.end());
    const char* const last = layer_.address(tensors_, row, cols_.end() + cols_.size);
    for (const char* line = first; line < last; line += 64) __builtin_prefetch(line, 0, 2);
  }

 private:
  // Calls body(k, count) for each vector of a row, which has `count` numbers or more from k on.
  template <class F>
  HSIC_INLINE void each_vector(F body) const {
    const Index width = cols_.size, whole = width / kLanes<T> * kLanes<T>;
    _Pragma("GCC unroll 4") for (Index k = 0; k < whole; k += kLanes<T>) body(k, kLanes<T>);
    if (whole < width) body(whole, width - whole);
  }

  Input fetch(Span rows) {
    return rows.size == n_ && n_ == sample_.n ? sample_
                                              : layer_.fetch<T>(tensors_, rows, cols_, copy_);
  }

  const Layer& layer_;
  Index n_;
  void* const* tensors_;
  Span cols_ = {};
  Input sample_ = {};
  Buffer<char> copy_, sample_copy_;
  alignas(64) T centre_[kWidest];
};

}  // namespace hsic
