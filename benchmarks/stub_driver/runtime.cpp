// The CUDA runtime of tests/stand_in/cuda_runtime.h, with launches that are counted and never run.
#include <cuda_runtime.h>

#pragma GCC visibility push(default)
extern "C" {
long launches;
}
#pragma GCC visibility pop

Coordinate threadIdx, blockIdx, gridDim;

namespace hsic::gpu {
alignas(16) unsigned char shared_memory[16];
}

namespace stand_in {

int barrier(const char*, bool) { return 0; }
const std::uint64_t* exchange(unsigned, std::uint64_t) { return nullptr; }
void fence(char*, std::size_t, std::size_t) {}
void count_terms(bool, bool, long) {}
cudaError_t call(cudaStream_t) { return ++launches, cudaSuccess; }
cudaError_t launch(const char*, unsigned, unsigned, std::size_t, cudaStream_t stream,
                   void (*)(const void*), const void*) {
  return call(stream);
}

}  // namespace stand_in

const char* cudaGetErrorName(cudaError_t) { return "stub"; }
