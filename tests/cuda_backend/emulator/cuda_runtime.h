// Stands in for the CUDA language and runtime, so that a C++ compiler takes the real .cu files.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime_api.h>
#include <math.h>
#include <stdint.h>
#include <string.h>

#include "fibers.h"

#undef __shared__
#undef __forceinline__
#undef __launch_bounds__
#define __shared__ static
#define __forceinline__ inline
#define __launch_bounds__(threads, blocks)
#define threadIdx emulator::thread_index()

using emulator::blockIdx;
using emulator::gridDim;

inline void __syncthreads() { emulator::sync_block(); }
inline void __syncwarp() { emulator::sync_warp(); }
inline void __threadfence() {}

inline unsigned atomicAdd(unsigned* to, unsigned value) {
  return __atomic_fetch_add(to, value, __ATOMIC_RELAXED);
}

template <class T>
T __shfl_xor_sync(unsigned, T value, int mask) {
  emulator::shuffle_xor(&value, sizeof(T), mask);
  return value;
}

namespace emulator {

// +1 or -1, decided by the bits of x.
inline float some_sign(float x) {
  uint32_t bits;
  memcpy(&bits, &x, sizeof(bits));
  return bits * 2654435761u >> 31 ? 1 : -1;
}

// The hardware's functions, off by as much as the CUDA programming guide allows.
inline float fast_exp(float x) {
  const float ulps = 2 + fminf(fabsf(1.173f * x), 200);
  return expf(x) * (1 + some_sign(x) * ulps * 0x1p-23f);
}

inline float fast_log(float x) {
  return x <= 2 ? logf(x) + some_sign(x) * 3.59e-7f : logf(x) * (1 + some_sign(x) * 0x3p-23f);
}

struct Device {
  bool backwards;
  bool runs;  // else launches are only counted
  int64_t launches;
};
inline Device device;

constexpr intptr_t kStream = 77;  // the only one that exists

}  // namespace emulator

#define __expf emulator::fast_exp
#define __logf emulator::fast_log

inline const char* cudaGetErrorString(cudaError_t) { return "invalid launch"; }

template <class... Parameters>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               const Parameters&... arguments) {
  if (reinterpret_cast<intptr_t>(config->stream) != emulator::kStream || config->gridDim.x == 0 ||
      config->blockDim.x != emulator::kBlock) {
    return cudaErrorInvalidValue;
  }
  ++emulator::device.launches;
  auto thread = [&] { kernel(arguments...); };
  emulator::run_grid(
      emulator::device.runs ? config->gridDim.x : 0, emulator::device.backwards,
      [](void* call) { (*static_cast<decltype(thread)*>(call))(); }, &thread);
  return cudaSuccess;
}
