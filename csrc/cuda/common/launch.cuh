// Launches, and the threads of a block. Only the kernels of ring.cuh have more than kThreads.
#pragma once

#include <cuda_runtime.h>
#include <limits.h>

#include "cuda/kernels.h"

#if defined(__CUDA_ARCH_FEAT_SM90_ALL)
#define STUDENT_HOPPER 1
#else
#define STUDENT_HOPPER 0
#endif

#define STUDENT_DEVICE __device__ __forceinline__
#define STUDENT_UNROLL _Pragma("unroll")
// `blocks` of them must fit a multiprocessor together, which caps the registers.
#define STUDENT_KERNEL(blocks) __global__ void __launch_bounds__(kThreads, blocks)

namespace student::cuda {

constexpr int kWarp = 32;
constexpr int kWarps = kThreads / kWarp;
constexpr unsigned kAllLanes = ~0u;

// For STUDENT_KERNEL. Doubles take twice the registers.
template <class T>
constexpr int resident(int with_floats) {
  return sizeof(T) == 4 ? with_floats : 1;
}

inline void check(cudaError_t error) {
  if (error == cudaSuccess) return;
  throw std::runtime_error(std::string("student-ext: CUDA error: ") + cudaGetErrorString(error));
}

// Makes a device current while it lives. If that one is current already, it changes nothing.
class OnDevice {
 public:
  explicit OnDevice(int device) : device_(device), before_(device) {
    error_ = cudaGetDevice(&before_);
    if (error_ == cudaSuccess && before_ != device_) error_ = cudaSetDevice(device_);
  }
  ~OnDevice() {
    if (before_ != device_) cudaSetDevice(before_);
  }
  cudaError_t error() const { return error_; }

 private:
  int device_, before_;
  cudaError_t error_;
};

template <class... Parameters>
void Stream::launch(void (*kernel)(Parameters...), Grid grid,
                    const Parameters&... arguments) const {
  if (grid.blocks == 0) return;
  if (grid.blocks > INT_MAX) throw std::invalid_argument("too many rows or classes for one launch");
  if (grid.shared_bytes > 0) {  // beyond 48 KiB a kernel must ask, on each card
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               grid.shared_bytes));
  }
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(unsigned(grid.blocks), grid.parts);
  config.blockDim = dim3(grid.threads);
  config.dynamicSmemBytes = grid.shared_bytes;
  config.stream = static_cast<cudaStream_t>(handle_);
  check(cudaLaunchKernelEx(&config, kernel, arguments...));
}

STUDENT_DEVICE int lane() { return threadIdx.x % kWarp; }
STUDENT_DEVICE int warp() { return threadIdx.x / kWarp; }
STUDENT_DEVICE int64_t thread_index(int64_t block) { return block * kThreads + threadIdx.x; }

}  // namespace student::cuda
