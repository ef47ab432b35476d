// Asynchronous copies of panels into shared memory. On Hopper one thread starts a whole panel in
// the tensor memory accelerator (TMA). Elsewhere kHelpers threads share it, with cp.async.
#pragma once

#include "cuda/common/tensor_cores.cuh"

namespace student::cuda {

constexpr int kHelpers = 2 * kWarp;

// Half-precision matrices of one shape, which follow each other in global memory. Their rows start
// on 16 bytes, and are filled up with zeros to their pitch.
struct alignas(64) Panels {
  uint64_t map[16];  // a CUtensorMap, on Hopper
  const char* data;
  int rows, columns, planes;

  static Panels of(const Card& card, const Matrix& matrix, int64_t rows, int64_t planes = 1);
};

// What the L2 cache is told about a panel.
enum class Reuse { kLikely, kNone };

// Orders the ordinary accesses of shared memory that this thread knows of before the TMA's.
STUDENT_DEVICE void fence_for_copies() {
  if (STUDENT_HOPPER) asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// These functions have the same meaning in both halves of this file:
//
//   start_copy           Copies the panel at (row, column) of a plane, with zeros beyond its end.
//   arrive_after_copies  Arrives at the barrier once the thread's copies, of `bytes`, have landed.

#if STUDENT_HOPPER

STUDENT_DEVICE void start_copy(uint32_t to, uint32_t barrier, const Panels& from, int row,
                               int column, int plane, Reuse reuse) {
#define STUDENT_COPY(hint, policy)                                                   \
  "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes" hint \
  " [%0], [%1, {%2, %3, %4}], [%5]" policy ";"
#define STUDENT_INPUTS "r"(to), "l"(from.map), "r"(column), "r"(row), "r"(plane), "r"(barrier)
  if (reuse == Reuse::kLikely) {
    asm volatile(STUDENT_COPY("", "")::STUDENT_INPUTS : "memory");
  } else {
    uint64_t policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    asm volatile(STUDENT_COPY(".L2::cache_hint", ", %6")::STUDENT_INPUTS, "l"(policy) : "memory");
  }
#undef STUDENT_INPUTS
}

STUDENT_DEVICE void arrive_after_copies(uint32_t barrier, uint32_t bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

#else

STUDENT_DEVICE void start_copy(uint32_t to, uint32_t, const Panels& from, int row, int column,
                               int plane, Reuse) {
  const int line = threadIdx.x % kHelpers / 8, pack = threadIdx.x % 8;
  const bool any = plane < from.planes && column + 8 * pack < from.columns;
  const int rows_left = any ? from.rows - row - line : 0;
  const int64_t pitch_bytes = 2 * int64_t{from.columns};
  const char* at =
      from.data + (int64_t{plane} * from.rows + row + line) * pitch_bytes + 2 * column + 16 * pack;
  to += place_in_panel(line, pack);
  STUDENT_UNROLL for (int down = 0; down < kPanel; down += 8, at += 8 * pitch_bytes) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to + down * kLineBytes),
                 "l"(at), "r"(down < rows_left ? 16 : 0)
                 : "memory");
  }
}

STUDENT_DEVICE void arrive_after_copies(uint32_t barrier, uint32_t) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(barrier) : "memory");
}

#endif

}  // namespace student::cuda
