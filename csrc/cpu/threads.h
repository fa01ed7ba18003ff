// Shares work between threads. No sum depends on which thread took a task, so runs repeat to the
// bit.
#pragma once

#include <atomic>
#include <exception>
#include <thread>
#include <vector>

#include "buffer.h"
#include "tiles.h"

#if defined(_OPENMP)
#include <omp.h>
#endif

namespace hsic {

// Every task starts with this, and a task that can take long repeats it.
inline void stop_if_interrupted() {
  const ThreadContext& context = this_thread;
  if (context.number == 0) context.interruption->poll();
  if (context.interruption->raised()) throw Interrupted{};
}

// So many of OpenMP's threads, which torch uses too.
struct ThreadPool {
  int threads = 1;

  // Waking threads takes microseconds, so one thread does a job that is not much longer. However
  // small a member is, it costs as much to set up as 800 entries.
  static ThreadPool for_job(int threads, Index members, Index n, Index d) {
    return {members * (double(n) * n + 800) * (d + 64) < 2e6 ? 1 : threads};
  }

  template <class F>
  void for_each(Index tasks, F body) const {
#if defined(_OPENMP)
    if (threads > 1 && tasks > 1) return share(tasks, body);
#endif
    if (tasks == 1) return void(body(0));  // The loop around it looks for Ctrl-C.
    for (Index task = 0; task < tasks; ++task) stop_if_interrupted(), body(task);
  }

 private:
#if defined(_OPENMP)
  // The tasks that are left of one thread's share. It takes them from the front, and a thread that
  // has finished its own takes them from the back.
  struct alignas(128) Share {
    std::atomic<Index> left;
    Index front;
    std::atomic<Index> back;
  };

  // Each thread has a run of tasks, and the same run in the next loop of this length. So it finds
  // in its own cache what it left there.
  template <class F>
  void share(Index tasks, F& body) const {
    std::vector<Share> shares(threads);
    for (int t = 0; t < threads; ++t) {
      const Index front = divide_up(tasks * t, threads), back = divide_up(tasks * (t + 1), threads);
      shares[t].left.store(back - front, std::memory_order_relaxed);
      shares[t].back.store(back, std::memory_order_relaxed);
      shares[t].front = front;
    }
    const ThreadContext caller = this_thread;
    std::atomic<int> working{0};
    std::exception_ptr error;
    // A thread that starts here keeps this mode for good, and torch will use it too.
    const FlushDenormals inherited(caller_flushes);
    // Always the whole pool: OpenMP ends the threads that a smaller one leaves idle.
#pragma omp parallel num_threads(threads)
    {
      const FlushDenormals flush(true);
      const int own = omp_get_thread_num();
      this_thread = {own, caller.memory, caller.interruption};
      ++working;
      try {
        while (shares[own].left-- > 0) stop_if_interrupted(), body(shares[own].front++);
        for (int step = 1; step < threads; ++step)
          for (Share& other = shares[(own + step) % threads]; other.left > 0 && other.left-- > 0;)
            stop_if_interrupted(), body(--other.back);
      } catch (...) {
#pragma omp critical(hsic_error)
        error = std::current_exception();
      }
      --working;
      // In a long call, another thread's last task may be long too, and only this one can poll.
      while (own == 0 && caller.interruption->is_long() && working > 0)
        caller.interruption->poll(), std::this_thread::yield();
    }
    if (error) std::rethrow_exception(error);
    if (caller.interruption->raised()) throw Interrupted{};
  }
#endif
};

// Shares out the members of a batch. Either there are several workers, each a thread with its own
// scratch, or one worker, which has the whole pool for the tiles of each member.
class BatchSchedule {
 public:
  BatchSchedule(ThreadPool thread_pool, Index members, Index tiles, Index worker_bytes)
      : thread_pool_(thread_pool), members_(members) {
    const Index most =
        std::min({Index(thread_pool.threads), members, kScratchBytes / worker_bytes});
    // Working apart needs no barriers and keeps each member in one cache, so it wins a near tie.
    const double together = 1.25 * members * divide_up(tiles, thread_pool.threads);
    if (most > 1 && double(divide_up(members, most)) * tiles <= together) workers_ = most;
  }

  Index workers() const { return workers_; }
  // The threads that each worker has for its own tiles.
  ThreadPool inner() const { return workers_ > 1 ? ThreadPool{} : thread_pool_; }
  Index first_member(Index worker) const { return members_ * worker / workers_; }

  template <class Worker, class... Arguments>
  std::vector<Worker> make_workers(const Arguments&... arguments) const {
    std::vector<Worker> workers;
    workers.reserve(workers_);
    for (Index worker = 0; worker < workers_; ++worker) workers.emplace_back(arguments...);
    return workers;
  }

  // Calls body(worker, member) for every member.
  template <class F>
  void for_each(F body) const {
    thread_pool_.for_each(workers_, [&](Index worker) {
      for (Index member = first_member(worker); member < first_member(worker + 1); ++member)
        stop_if_interrupted(), body(worker, member);
    });
  }

 private:
  static constexpr Index kScratchBytes = 96 << 20;

  ThreadPool thread_pool_;
  Index members_, workers_ = 1;
};

}  // namespace hsic
