// Launches on one stream, and the scratch memory between them.
//
// A pass first runs once without launching anything, to add up its scratch, which Python allocates
// in one piece. Nothing here waits for the device, so a CUDA graph can capture it all.
#pragma once

#include <algorithm>

#include "arguments.h"

// Lets a memory checker see where one piece of the scratch ends and the next begins.
#if !defined(HSIC_FENCE)
#define HSIC_FENCE(piece, bytes, padded_bytes)
#endif

namespace hsic::gpu {

struct Failure {
  cudaError_t status;
};

inline void check(cudaError_t status) {
  if (status != cudaSuccess) throw Failure{status};
}

// The device decides whether float32 was good enough, so launches for both answers are queued.
// Those for the wrong one leave at once.
struct Gate {
  const float* flag = nullptr;
  bool raised = false;

  HSIC_DEVICE bool open() const { return !flag || (*flag != 0) == raised; }
};

extern __shared__ __align__(16) unsigned char shared_memory[];

// The one kernel. A job says what a block does for each task, what it needs of shared memory, and
// how many of its blocks should fit a multiprocessor.
template <class Job>
__global__ void __launch_bounds__(kThreads, Job::kResident)
    run(const __grid_constant__ Job job, const Gate gate, const Index tasks) {
  if (!gate.open()) return;
  for (Index task = blockIdx.x; task < tasks; task += gridDim.x) {
    job(task, *reinterpret_cast<typename Job::Shared*>(shared_memory));
    __syncthreads();
  }
}

// The same job for each of two inputs, in one launch. An input may have no tasks.
template <class Job>
struct Both {
  static constexpr int kResident = Job::kResident;
  using Shared = typename Job::Shared;

  Job jobs[2];
  Index tasks[2];

  HSIC_DEVICE void operator()(Index task, Shared& shared) const {
    const bool second = task >= tasks[0];
    jobs[second](second ? task - tasks[0] : task, shared);
  }
};

// What is taken from a copy of a launcher is free again for the original.
class Launcher {
 public:
  // Without `scratch` it only counts. `most` receives the bytes needed.
  Launcher(cudaStream_t stream, Resources resources, char* scratch, Index* most)
      : resources(resources), stream_(stream), scratch_(scratch), most_(most) {}

  // Without a flag, the gate is open.
  Launcher when(const float* flag, bool raised) const {
    Launcher gated = *this;
    gated.gate_ = {flag, flag && raised};
    return gated;
  }

  template <class T>
  T* take(Index count) {
    if (count == 0) return nullptr;
    const Index bytes = count * sizeof(T), padded = round_up(bytes + 1, 256), start = used_;
    used_ += padded;
    *most_ = std::max(*most_, used_);
    // Never null, because null pointers steer the passes.
    if (!scratch_) return reinterpret_cast<T*>(alignof(T));
    HSIC_FENCE(scratch_ + start, bytes, padded);
    return reinterpret_cast<T*>(scratch_ + start);
  }

  template <class T>
  void clear(T* data, Index count) const {
    if (scratch_) check(cudaMemsetAsync(data, 0, count * sizeof(T), stream_));
  }

  template <class Job>
  void launch(Job job, Index tasks) const {
    constexpr std::size_t kShared = sizeof(typename Job::Shared);
    static_assert(kShared <= 48 << 10, "More than this needs a setting on each device.");
    if (!scratch_ || tasks == 0) return;
    // A launch that will most likely leave at once should have few blocks to start.
    const Index blocks = std::min(tasks, resources.blocks * (gate_.raised ? 1 : 1024));
    Gate gate = gate_;
    void* arguments[] = {&job, &gate, &tasks};
    check(cudaLaunchKernel(run<Job>, unsigned(blocks), kThreads, arguments, kShared, stream_));
  }

  template <class Job>
  void launch(const Both<Job>& both) const {
    launch(both, both.tasks[0] + both.tasks[1]);
  }

  Resources resources;

 private:
  cudaStream_t stream_;
  char* scratch_;
  Index *most_, used_ = 0;
  Gate gate_;
};

}  // namespace hsic::gpu
