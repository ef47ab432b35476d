// One CUDA block at a time on the CPU, with a fiber for each of its threads.
#pragma once

#include <stddef.h>

namespace emulator {

constexpr unsigned kBlock = 256, kWarp = 32;

struct Index {
  unsigned x;
};

// Calls thread(context) for every thread of every block; `backwards` reverses both orders.
void run_grid(unsigned blocks, bool backwards, void (*thread)(void*), void* context);

Index thread_index();
extern Index blockIdx, gridDim;

// These two order memory accesses. All threads must come, or the run ends with an error.
void sync_block();
void sync_warp();

// This one does not, as on a GPU.
void shuffle_xor(void* value, size_t bytes, unsigned mask);

// out[i, j] += sum_k a[i, k] * b[k, j], all contiguous. Here, it escapes the sanitizers' cost.
void add_product(float* out, const float* a, const float* b, size_t rows, size_t depth,
                 size_t columns);
void add_product(double* out, const double* a, const double* b, size_t rows, size_t depth,
                 size_t columns);

}  // namespace emulator
