// Packed pieces of an input, which all threads read.
//
// What one core writes and another reads has to cross between their caches, and between two dies
// that takes longer than packing it again. So where there is room, each thread has a copy of its
// own, and packs a piece when it first needs it. That also saves a barrier.
#pragma once

#include "threads.h"

namespace hsic {

template <class T>
class PanelCache {
 public:
  // Makes room for up to `pieces` pieces, each of `size` numbers.
  PanelCache(Index pieces, Index size) : pieces_(pieces), size_(round_up(size, 64 / sizeof(T))) {}

  // Forgets all pieces. pack(piece, where) writes one, here or in `get`.
  template <class F>
  void start(Index pieces, ThreadPool thread_pool, F pack) {
    const Index bytes = pieces_ * size_ * sizeof(T);
    const bool room = bytes <= kCopyBytes && bytes * thread_pool.threads <= kAllBytes;
    copies_ = room ? thread_pool.threads : 1;
    data_.grow(copies_ * pieces_ * size_);
    const bool shared = copies_ < thread_pool.threads;
    ready_.assign(copies_ * (pieces_ + kApart), shared);
    if (shared) thread_pool.for_each(pieces, [&](Index piece) { pack(piece, place(0, piece)); });
  }

  template <class F>
  T* get(Index piece, F pack) const {
    const Index copy = copies_ > 1 ? this_thread.number : 0;
    if (char& ready = ready_[copy * (pieces_ + kApart) + piece]; !ready) {
      pack(piece, place(copy, piece));
      ready = true;
    }
    return place(copy, piece);
  }

 private:
  static constexpr Index kCopyBytes = 3 << 20, kAllBytes = 24 << 20;
  static constexpr Index kApart = 128;  // Bytes that keep two threads' flags out of one line.

  T* place(Index copy, Index piece) const { return &data_[(copy * pieces_ + piece) * size_]; }

  Index pieces_, size_, copies_ = 1;
  Buffer<T> data_;
  mutable std::vector<char> ready_;
};

}  // namespace hsic
