// Scratch memory. Fresh pages cost as much as a small call's arithmetic, so each calling thread
// holds on to a bounded amount between calls, for itself and for its thread pool.
#pragma once

#include <cstring>
#include <memory>
#include <mutex>
#include <new>
#include <tuple>
#include <utility>
#include <vector>

#include "arguments.h"
#include "interruption.h"

#if defined(__linux__)
#include <sys/mman.h>
#endif

namespace hsic {

// For fresh memory that is about to be written in full. Faulting it in 4 KiB at a time costs more
// than computing the tiles that go there.
inline void ask_for_huge_pages([[maybe_unused]] const void* data, [[maybe_unused]] Index bytes) {
#if defined(MADV_HUGEPAGE)
  constexpr std::uintptr_t kPage = 2 << 20;
  const auto start = reinterpret_cast<std::uintptr_t>(data);
  const std::uintptr_t begin = (start + kPage - 1) & -kPage, end = (start + bytes) & -kPage;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

class MemoryPool {
  static constexpr std::align_val_t kAlignment{64};
  struct Free {
    void operator()(void* data) const { ::operator delete(data, kAlignment); }
  };

 public:
  struct Memory {
    std::unique_ptr<void, Free> data;
    std::size_t bytes = 0;
    int thread = 0;  // The number of the thread that took it last.
  };

  static MemoryPool& of_thread() {
    static thread_local MemoryPool pool;
    return pool;
  }

  // The same calls get the same memory each time, so each finds it in the cache of its own core.
  Memory take(std::size_t bytes, int thread) {
    {
      const std::lock_guard lock(mutex_);
      const auto rank = [&](const Memory& m) {
        return std::tuple(m.bytes < bytes || m.bytes / 2 > bytes, m.thread != thread, m.bytes,
                          m.data.get());
      };
      const auto best = std::min_element(idle_.begin(), idle_.end(),
                                         [&](auto& a, auto& b) { return rank(a) < rank(b); });
      if (best != idle_.end() && !std::get<0>(rank(*best))) {
        best->thread = thread;
        return remove(best - idle_.begin());
      }
    }
    Memory memory{{::operator new(bytes, kAlignment), {}}, bytes, thread};
    if (kSanitized) std::memset(memory.data.get(), 0xff, bytes);  // NaN, to show up stale reads.
    return memory;
  }

  void give(Memory memory) noexcept {
    if (kSanitized || !memory.data || memory.bytes > kMostBytes) return;
    const std::lock_guard lock(mutex_);
    while (idle_.size() == kMostBuffers || bytes_ + memory.bytes > kMostBytes) remove(0);
    bytes_ += memory.bytes;
    idle_.push_back(std::move(memory));
  }

 private:
#if defined(__SANITIZE_ADDRESS__)
  static constexpr bool kSanitized = true;
#else
  static constexpr bool kSanitized = false;
#endif
  static constexpr std::size_t kMostBytes = 96 << 20, kMostBuffers = 256;

  MemoryPool() { idle_.reserve(kMostBuffers); }

  Memory remove(std::size_t i) {
    Memory memory = std::move(idle_[i]);
    idle_.erase(idle_.begin() + i);
    bytes_ -= memory.bytes;
    return memory;
  }

  std::mutex mutex_;
  std::vector<Memory> idle_;
  std::size_t bytes_ = 0;
};

// What a thread knows of the call that it works for at present.
struct ThreadContext {
  int number = 0;  // In the thread pool. The calling thread is 0.
  MemoryPool* memory = nullptr;
  Interruption* interruption = nullptr;
};
static thread_local ThreadContext this_thread;

// An array that is not initialised.
template <class T>
class Buffer {
 public:
  Buffer() = default;
  explicit Buffer(Index size) { grow(size); }
  Buffer(Buffer&&) = default;
  ~Buffer() {
    if (memory_.data) this_thread.memory->give(std::move(memory_));
  }

  // Makes room for at least `size` elements. What it held may be lost.
  void grow(Index size) {
    if (size * sizeof(T) <= memory_.bytes) return;
    this_thread.memory->give(std::exchange(memory_, {}));
    memory_ = this_thread.memory->take(size * sizeof(T), this_thread.number);
  }

  T* data() const { return static_cast<T*>(memory_.data.get()); }
  T& operator[](Index i) const { return data()[i]; }

 private:
  MemoryPool::Memory memory_;
};

}  // namespace hsic
