// Small correct kernels, which test_interpreter.py runs, and then breaks.
#include <cuda_bf16.h>
#include <mma.h>
#include <stdint.h>

#define DEVICE __device__ __forceinline__
#define KERNEL extern "C" __global__ void

DEVICE uint32_t shared_address(const void* at) { return __cvta_generic_to_shared(at); }

// 16 bytes, or zeros.
DEVICE void copy(uint32_t to, const void* from, bool exists) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
               "r"(exists ? 16 : 0));
}

DEVICE void commit() { asm volatile("cp.async.commit_group;"); }

template <int kPending>
DEVICE void wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Stores a warp's 16 x 8 sums into c, of [rows, 16].
DEVICE void store(float* c, int rows, int top, int left, const float* sums) {
  for (int at = 0; at < 4; ++at) {
    const int row = top + threadIdx.x % 32 / 4 + at / 2 * 8;
    if (row < rows) c[row * 16 + left + threadIdx.x % 4 * 2 + at % 2] = sums[at];
  }
}

// c = a b', with a of [rows, depth] and b of [16, depth]. A block of 128 threads makes 64 rows.
KERNEL with_mma(const __half* a, const __half* b, float* c, int rows, int depth) {
  __shared__ uint4 stages[2][80][2];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, top = blockIdx.x * 64;
  const auto fetch = [&](int k) {
    const int row = threadIdx.x / 2, pack = threadIdx.x % 2, column = k + pack * 8;
    auto& stage = stages[k / 16 % 2];
    const bool inside = column < depth;
    copy(shared_address(&stage[row][pack]), a + (top + row) * depth + column,
         inside && top + row < rows);
    if (row < 16) copy(shared_address(&stage[64 + row][pack]), b + row * depth + column, inside);
    commit();
  };
  const auto load = [&](uint32_t (&to)[4], int k, int first) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(shared_address(&stages[k / 16 % 2][first + lane % 16][lane / 16])));
  };

  float sums[2][4] = {};
  fetch(0);
#pragma unroll 1
  for (int k = 0; k < depth; k += 16) {
    fetch(k + 16);
    wait<1>();
    __syncthreads();
    uint32_t x[4], y[4];
    load(x, k, warp * 16), load(y, k, 64);
    for (int j = 0; j < 2; ++j) {
      asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
          "{%8, %9}, {%0, %1, %2, %3};"
          : "+f"(sums[j][0]), "+f"(sums[j][1]), "+f"(sums[j][2]), "+f"(sums[j][3])
          : "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3]), "r"(y[j]), "r"(y[j + 2]));
    }
    __syncthreads();
  }
  for (int j = 0; j < 2; ++j) store(c, rows, top + warp * 16, j * 8, sums[j]);
}

// The same, through rows of 128 bytes that are swizzled.
KERNEL with_wgmma(const __half* a, const __half* b, float* c, int rows, int depth) {
  extern __shared__ __align__(1024) uint4 panel[][8];
  const int top = blockIdx.x * 64;
  const auto describe = [&](int row, int pack) {
    return 1ull << 62 | uint64_t(1024 >> 4) << 32 | shared_address(&panel[row][pack]) >> 4;
  };

  float s[8] = {};
#pragma unroll 1
  for (int k = 0; k < depth; k += 64) {
    for (int row = threadIdx.x / 8, pack = threadIdx.x % 8; row < 80; row += 16) {
      const __half* from = (row < 64 ? a + (top + row) * depth : b + (row - 64) * depth) + k;
      copy(shared_address(&panel[row][pack ^ row % 8]), from + pack * 8,
           k + pack * 8 < depth && (row >= 64 || top + row < rows));
    }
    commit(), wait<0>();
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    __syncthreads();
    asm volatile("wgmma.fence.sync.aligned;");
    for (int pack = 0; pack < 8; pack += 2) {
      asm volatile(
          "wgmma.mma_async.sync.aligned.m64n16k16.f32.f16.f16 {%0, %1, %2, %3, %4, %5, %6, %7}, "
          "%8, %9, 1, 1, 1, 0, 0;"
          : "+f"(s[0]), "+f"(s[1]), "+f"(s[2]), "+f"(s[3]), "+f"(s[4]), "+f"(s[5]), "+f"(s[6]),
            "+f"(s[7])
          : "l"(describe(0, pack)), "l"(describe(64, pack)));
    }
    asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");
    __syncthreads();
  }
  for (int j = 0; j < 2; ++j) store(c, rows, top + threadIdx.x / 32 * 16, j * 8, s + 4 * j);
}

// The same for whole fragments, with a warp for each 16 rows.
KERNEL with_wmma(const __half* a, const __half* b, float* c, int depth) {
  using namespace nvcuda::wmma;
  fragment<matrix_a, 16, 16, 16, __half, row_major> x;
  fragment<matrix_b, 16, 16, 16, __half, col_major> y;
  fragment<accumulator, 16, 16, 16, float> sums;
  fill_fragment(sums, 0.0f);
  for (int k = 0; k < depth; k += 16) {
    load_matrix_sync(x, a + blockIdx.x * 16 * depth + k, depth);
    load_matrix_sync(y, b + k, depth);
    mma_sync(sums, x, y, sums);
  }
  store_matrix_sync(c + blockIdx.x * 256, sums, 16, mem_row_major);
}

// Blocks of one warp add up their share, and the last to finish adds up theirs.
KERNEL total(const float* x, int count, float* parts, unsigned* ticket, float* result) {
  const int at = blockIdx.x * 32 + threadIdx.x;
  float sum = at < count ? x[at] : 0;
  for (int by = 16; by; by /= 2) sum += __shfl_down_sync(~0u, sum, by);
  if (threadIdx.x != 0) return;
  parts[blockIdx.x] = sum;
  __threadfence();
  if (atomicAdd(ticket, 1) != gridDim.x - 1) return;
  __threadfence();
  sum = 0;
  for (unsigned block = 0; block < gridDim.x; ++block) sum += parts[block];
  *result = sum;
}

// Lanes loop for different times, meet again, and pass their counts on through shared memory.
KERNEL collatz(const int64_t* starts, int* steps) {
  __shared__ int counts[32];
  int count = 0;
  for (int64_t n = starts[threadIdx.x]; n != 1; ++count) n = n % 2 ? 3 * n + 1 : n / 2;
  counts[threadIdx.x] = count;
  __syncwarp();
  steps[threadIdx.x] = counts[31 - threadIdx.x];
}

// Of two warps, the second hands x to the first. Its first `arrivals` lanes say that it is there.
KERNEL hand_over(const int* x, int* y, unsigned arrivals) {
  __shared__ int note[32];
  __shared__ uint64_t full;
  const unsigned lane = threadIdx.x % 32, barrier = shared_address(&full);
  if (threadIdx.x == 0) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
  }
  __syncthreads();
  if (threadIdx.x >= 32) {
    note[lane] = x[lane];
    if (lane < arrivals)
      asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(barrier) : "memory");
  } else {
    asm volatile(
        "{ .reg .pred ended;\nagain: mbarrier.try_wait.parity.shared.b64 ended, [%0], 0;\n"
        "@!ended bra again; }" ::"r"(barrier)
        : "memory");
    y[lane] = note[lane];
  }
}

KERNEL convert(const float* x, __half* halves, __nv_bfloat16* bfloats, float* back) {
  const int at = blockIdx.x * blockDim.x + threadIdx.x;
  halves[at] = __float2half(x[at]), bfloats[at] = __float2bfloat16(x[at]);
  back[at] = __half2float(halves[at]);
}

// libdevice's functions take most of the arithmetic opcodes.
template <class T>
__global__ void functions(const T* x, T* y) {
  const T v = x[threadIdx.x];
  const T results[] = {exp(v),  log(v),  log1p(v), rsqrt(v), erf(v),
                       tanh(v), cbrt(v), floor(v), 3 / v};
  for (int j = 0; j < 9; ++j) y[j * blockDim.x + threadIdx.x] = results[j];
}

extern "C" const char* launch_functions(const void* x, void* y, int threads, bool doubles) {
  if (doubles) {
    functions<<<1, threads>>>(static_cast<const double*>(x), static_cast<double*>(y));
  } else {
    cudaLaunchConfig_t config{dim3(1), dim3(threads)};
    cudaLaunchKernelEx(&config, functions<float>, static_cast<const float*>(x),
                       static_cast<float*>(y));
  }
  const cudaError_t error = cudaGetLastError();
  return error ? cudaGetErrorString(error) : nullptr;
}
