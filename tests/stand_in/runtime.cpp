// Runs a launch on the CPU, one block at a time, with a fiber for each thread.
//
// A thread runs until it meets a barrier or a shuffle, and a warp until it meets a barrier. That
// puts threads as far apart as a GPU ever could, and their order changes at each barrier, as does
// that of the blocks at each launch. So a missing barrier gives wrong numbers. Shared memory and
// scratch start as NaN, and under AddressSanitizer each ends where it should.
#include <sanitizer/asan_interface.h>
#include <sanitizer/common_interface_defs.h>
#include <ucontext.h>

#include <algorithm>
#include <mutex>
#include <numeric>
#include <random>
#include <set>
#include <string>

#include "cuda_runtime.h"

Coordinate threadIdx, blockIdx, gridDim;

namespace hsic::gpu {
alignas(16) unsigned char shared_memory[48 << 10];
}

namespace stand_in {
namespace {

constexpr int kLanes = 32, kThreads = 128;
constexpr std::size_t kStack = (128 << 10) + 320;  // The stacks should not share cache sets.

struct Fiber {
  enum State { done, at_barrier, at_exchange };

  void* jump[5];
  const void* stack;
  std::size_t stack_bytes;
  State state;
  const char* site;
  std::uint64_t bits;
};

std::mutex one_launch;
Fiber host, fibers[kThreads];
alignas(64) char stacks[kThreads][kStack];
bool started = false;

void (*kernel)(const void*);
const void* kernel_closure;
std::uint64_t exchanged[kLanes];
int votes;

std::minstd_rand random;
std::set<const char*> sites;
std::string removed, report, log;
bool logs = false;
long terms[2][2];
long calls = 0, failing_call = -1, barriers_met = 0, idle_launches = 0;
cudaStream_t last_stream;

[[gnu::noinline, gnu::no_sanitize_address]] void jump_to(Fiber& to) {
  __builtin_longjmp(to.jump, 1);
}

// swapcontext would make a system call each time.
[[gnu::noinline, gnu::no_sanitize_address]] void change(Fiber& from, Fiber& to,
                                                        const ucontext_t* fresh = nullptr) {
#if defined(__SANITIZE_ADDRESS__)
  void* frames;
  __sanitizer_start_switch_fiber(&frames, to.stack, to.stack_bytes);
#endif
  if (!__builtin_setjmp(from.jump)) fresh ? void(setcontext(fresh)) : jump_to(to);
#if defined(__SANITIZE_ADDRESS__)
  __sanitizer_finish_switch_fiber(frames, &from == &host ? nullptr : &host.stack,
                                  &from == &host ? nullptr : &host.stack_bytes);
#endif
}

void wait(Fiber::State state, const char* site, std::uint64_t bits) {
  Fiber& self = fibers[threadIdx.x];
  self.state = state, self.site = site, self.bits = bits;
  change(self, host);
}

void live() {
#if defined(__SANITIZE_ADDRESS__)
  __sanitizer_finish_switch_fiber(nullptr, &host.stack, &host.stack_bytes);
#endif
  for (;;) {
    wait(Fiber::done, nullptr, 0);
    kernel(kernel_closure);
  }
}

void start_fibers() {
  ASAN_UNPOISON_MEMORY_REGION(stacks, sizeof stacks);
  for (threadIdx.x = 0; threadIdx.x < kThreads; ++threadIdx.x) {
    Fiber& fiber = fibers[threadIdx.x];
    ucontext_t context;
    getcontext(&context);
    fiber.stack = context.uc_stack.ss_sp = stacks[threadIdx.x];
    fiber.stack_bytes = context.uc_stack.ss_size = kStack;
    makecontext(&context, live, 0);
    change(host, fiber, &context);
  }
}

template <int N>
void draw_order(int (&order)[N]) {
  std::iota(order, order + N, 0);
  const int kind = random() % 3;
  if (kind == 1) std::reverse(order, order + N);
  if (kind == 2) std::shuffle(order, order + N, random);
}

bool are_together(const Fiber* first, int count) {
  return std::all_of(first, first + count, [&](const Fiber& fiber) {
    return fiber.state == first->state && fiber.site == first->site;
  });
}

// Both return false if threads that must meet went different ways.
bool run_warp(int warp) {
  Fiber* const lanes = fibers + warp * kLanes;
  int order[kLanes];
  draw_order(order);
  do {
    for (int lane : order) threadIdx.x = warp * kLanes + lane, change(host, lanes[lane]);
    if (!are_together(lanes, kLanes)) return false;
    for (int lane = 0; lane < kLanes; ++lane) exchanged[lane] = lanes[lane].bits;
  } while (lanes->state == Fiber::at_exchange);
  return true;
}

bool run_block() {
  do {
    int order[kThreads / kLanes];
    draw_order(order);
    if (!std::all_of(std::begin(order), std::end(order), run_warp)) return false;
    if (!are_together(fibers, kThreads)) return false;
    votes = std::count_if(fibers, fibers + kThreads, [](const Fiber& fiber) { return fiber.bits; });
    if (fibers->site) sites.insert(fibers->site), ++barriers_met;
  } while (fibers->state == Fiber::at_barrier);
  return true;
}

}  // namespace

int barrier(const char* site, bool vote) {
  if (!removed.empty() && removed == site) return vote * kThreads;
  wait(Fiber::at_barrier, site, vote);
  return votes;
}

const std::uint64_t* exchange(unsigned mask, std::uint64_t bits) {
  if (mask != ~0u) __builtin_trap();
  wait(Fiber::at_exchange, nullptr, bits);
  return exchanged;
}

cudaError_t call(cudaStream_t stream) {
  last_stream = stream;
  return calls++ == failing_call ? cudaErrorInjected : cudaSuccess;
}

cudaError_t launch(const char* name, unsigned blocks, unsigned threads, std::size_t shared_bytes,
                   cudaStream_t stream, void (*body)(const void*), const void* closure) {
  using hsic::gpu::shared_memory;
  const std::lock_guard lock(one_launch);
  if (const cudaError_t status = call(stream)) return status;
  if (!blocks || blocks >> 31 || threads != kThreads || shared_bytes > sizeof shared_memory)
    return cudaErrorConfiguration;
  if (!std::exchange(started, true)) start_fibers();
  kernel = body, kernel_closure = closure, gridDim.x = blocks;
  const bool backwards = random() % 2;
  const long before = barriers_met;
  std::memset(terms, 0, sizeof terms);
  for (unsigned block = 0; block < blocks; ++block) {
    blockIdx.x = backwards ? blocks - 1 - block : block;
    fence(reinterpret_cast<char*>(shared_memory), shared_bytes, sizeof shared_memory);
    if (!run_block()) return started = false, cudaErrorDivergence;
  }
  idle_launches += barriers_met == before;
  if (logs) {
    for (long count : {long(blocks), terms[0][0], terms[1][0], terms[0][1], terms[1][1]})
      log += std::to_string(count) + ' ';
    (log += name) += '\n';
  }
  return cudaSuccess;
}

void count_terms(bool in_float64, bool are_differences, long count) {
  terms[in_float64][are_differences] += count;
}

void fence(char* piece, std::size_t bytes, std::size_t padded_bytes) {
  ASAN_UNPOISON_MEMORY_REGION(piece, bytes);
  ASAN_POISON_MEMORY_REGION(piece + bytes, padded_bytes - bytes);
  std::memset(piece, 0xff, bytes);
}

}  // namespace stand_in

const char* cudaGetErrorName(cudaError_t status) {
  const char* const names[] = {"success", "injected", "threads diverged", "bad configuration"};
  return names[status];
}

// For tests/emulated.py.
#pragma GCC visibility push(default)
extern "C" {

void seed(unsigned value) { stand_in::random.seed(value); }
void remove_barrier(const char* site) { stand_in::removed = site; }
void fail_after(long count) { stand_in::failing_call = count < 0 ? -1 : stand_in::calls + count; }
long calls() { return stand_in::calls; }
long idle_launches() { return stand_in::idle_launches; }
long last_stream() { return reinterpret_cast<long>(stand_in::last_stream); }

// A line for each launch between the two calls: its blocks, its products in float32 and in float64,
// its differences in the same way, and its name.
void start_log() { stand_in::log.clear(), stand_in::logs = true; }
const char* end_log() { return stand_in::logs = false, stand_in::log.c_str(); }

// Those that were met since the last call, a line each.
const char* barriers() {
  stand_in::report.clear();
  for (const char* site : std::exchange(stand_in::sites, {})) (stand_in::report += site) += '\n';
  return stand_in::report.c_str();
}
}
#pragma GCC visibility pop
