// Lets Ctrl-C stop a long call.
//
// Python runs its signal handlers only on the main thread, and only while that holds the GIL. So a
// few times a second the calling thread takes the GIL back between two tasks. If a handler raises,
// every thread of the pool leaves at its next task.
#pragma once

#include <atomic>
#include <chrono>
#include <ctime>

namespace hsic {

struct Interrupted {};

class Interruption {
 public:
  // poll(context) runs the signal handlers, and returns whether one of them raised.
  Interruption(bool (*poll)(void*), void* context) : poll_(poll), context_(context) {}

  // Whether the call has run for long enough to have polled. Only the calling thread may ask.
  bool is_long() const { return polled_; }

  // Only the calling thread may poll.
  void poll() {
    if (raised_ || milliseconds() < next_) return;
    polled_ = true, raised_ = poll_(context_), next_ = milliseconds() + kInterval;
  }

  bool raised() const { return raised_.load(std::memory_order_relaxed); }

 private:
  static constexpr long long kInterval = 200;

  static long long milliseconds() {
#if defined(CLOCK_MONOTONIC_COARSE)  // It takes a fifth of the time of the fine clock.
    timespec now;
    clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
    return now.tv_sec * 1000LL + now.tv_nsec / 1000000;
#else
    return std::chrono::steady_clock::now().time_since_epoch() / std::chrono::milliseconds(1);
#endif
  }

  bool (*poll_)(void*);
  void* context_;
  long long next_ = milliseconds() + kInterval;
  bool polled_ = false;
  std::atomic<bool> raised_{false};
};

}  // namespace hsic
