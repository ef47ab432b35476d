// One step of a product on the tensor cores: two fp16 panels in shared memory, into a square of
// fp32 sums in registers. Hopper's wgmma and everyone's mma.sync agree on both layouts.
//
// A panel is kSide x kDepth, as 128 lines of 128 bytes. Its 16-byte packs are swizzled: pack p of
// line l lies at p ^ l % 8. It keeps the orientation that it has in global memory:
//
//   deep      line = side,                    pack = depth / 8
//   not deep  line = side / 64 * 64 + depth,  pack = side % 64 / 8
#pragma once

#include "cuda/launch.cuh"

#define STUDENT_UNROLL _Pragma("unroll")

namespace student::cuda {

constexpr int kSide = 128, kDepth = 64;
constexpr int kLineBytes = 128, kPanelBytes = kSide * kLineBytes;

STUDENT_DEVICE uint32_t place_in_panel(unsigned line, unsigned pack) {
  return line * kLineBytes + (pack ^ line % 8) * 16;
}

// warp(), in a form from which ptxas can tell that all lanes agree.
STUDENT_DEVICE int uniform_warp() { return __shfl_sync(kAllLanes, warp(), 0); }

// The same value, as if it were new. What follows from it then stays where it is used, and is not
// held in registers through the whole kernel.
STUDENT_DEVICE int fresh(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

STUDENT_DEVICE unsigned fresh_thread() {
  unsigned thread;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  __builtin_assume(thread < kThreads);
  return thread;
}

// A warp holds 16 rows of the square. A thread holds two of them, and 32 cells of each; four
// neighbouring lanes share a row.
struct Square {
  static constexpr int kRows = 2, kCells = 32, kLanes = 4;
  float sums[kRows * kCells];
  unsigned thread;

  STUDENT_DEVICE float& at(int r, int c) { return sums[c / 2 * 4 + r * 2 + c % 2]; }
  STUDENT_DEVICE int row(int r) const { return thread / kWarp * 16 + r * 8 + thread / kLanes % 8; }
  STUDENT_DEVICE int column(int c) const { return c / 2 * 8 + place() * 2 + c % 2; }
  STUDENT_DEVICE int place() const { return thread % kLanes; }  // among the row's lanes
};

#define STUDENT_ROWS(r) STUDENT_UNROLL for (int r = 0; r < Square::kRows; ++r)
#define STUDENT_CELLS(c) STUDENT_UNROLL for (int c = 0; c < Square::kCells; ++c)

#if defined(__CUDA_ARCH_FEAT_SM90_ALL)

// Orders this thread's finished copies before wgmma's reads.
STUDENT_DEVICE void publish_copies() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// "Matrix Descriptor Format" in the PTX manual, for 16 terms from `depth` on.
template <bool kDeep>
STUDENT_DEVICE uint64_t describe(uint32_t panel, int depth) {
  constexpr uint32_t kSwizzle128 = 1u << 30, kToNextEightLines = 8 * kLineBytes / 16;
  constexpr uint32_t kToNextHalf = kDeep ? 1 : kPanelBytes / 2 / 16;  // unused if deep
  const uint32_t start = (panel & 0x3ffff) / 16 + depth * (kDeep ? 2 : kLineBytes) / 16;
  return uint64_t{kSwizzle128 | kToNextEightLines} << 32 | (start + (kToNextHalf << 16));
}

// The compiler cannot see when wgmma touches the sums. It moves nothing of theirs across this.
STUDENT_DEVICE void pin(Square& square) {
  STUDENT_UNROLL for (float& sum : square.sums) asm volatile("" : "+f"(sum)::"memory");
}

#define STUDENT_4(j) "+f"(s[j]), "+f"(s[j + 1]), "+f"(s[j + 2]), "+f"(s[j + 3])
#define STUDENT_16(j) STUDENT_4(j), STUDENT_4(j + 4), STUDENT_4(j + 8), STUDENT_4(j + 12)

// Adds the product of the panels at `a` and `b`, and calls `meanwhile`. Four warps make 64 rows.
template <bool kDeepA, bool kDeepB, class Meanwhile>
STUDENT_DEVICE void add_product(Square& square, unsigned thread, unsigned warp, uint32_t a,
                                uint32_t b, Meanwhile meanwhile) {
  float* s = square.sums;
  a += warp / 4 * (kPanelBytes / 2);
  pin(square);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  STUDENT_UNROLL for (int depth = 0; depth < kDepth; depth += 16) {
    asm volatile(
        "wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16 {"
        "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "
        "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, "
        "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, "
        "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
        "}, %64, %65, 1, 1, 1, %66, %67;"
        : STUDENT_16(0), STUDENT_16(16), STUDENT_16(32), STUDENT_16(48)
        : "l"(describe<kDeepA>(a, depth)), "l"(describe<kDeepB>(b, depth)), "n"(int(!kDeepA)),
          "n"(int(!kDeepB)));
  }
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
  meanwhile();
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
  pin(square);
}

#else

STUDENT_DEVICE void publish_copies() {}

// Four 8 x 8 matrices of the 16 x 16 at (side, depth). This lane gives the address of one `line`
// of one of them; `far` and `late` say which half of the side and of the depth that one takes.
template <bool kDeep>
STUDENT_DEVICE void load_matrices(uint32_t (&to)[4], uint32_t panel, int side, int depth,
                                  unsigned line, unsigned far, unsigned late) {
  if constexpr (kDeep) {
    const uint32_t own = place_in_panel(far * 8 + line, late) ^ depth * 2;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(panel + own + side * kLineBytes)
                 : "memory");
  } else {
    const uint32_t own = place_in_panel(late * 8 + line, far) ^ side % 64 * 2;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(panel + own + (side / 64 * 64 + depth) * kLineBytes)
                 : "memory");
  }
}

// Adds the product of the panels at `a` and `b`, and calls `meanwhile`.
template <bool kDeepA, bool kDeepB, class Meanwhile>
STUDENT_DEVICE void add_product(Square& square, unsigned thread, unsigned warp, uint32_t a,
                                uint32_t b, Meanwhile meanwhile) {
  meanwhile();
  const unsigned line = thread % 8, odd = thread / 8 % 2, upper = thread / 16 % 2;
  STUDENT_UNROLL for (int depth = 0; depth < kDepth; depth += 16) {
    uint32_t x[4], y[4];
    load_matrices<kDeepA>(x, a, warp * 16, depth, line, odd, upper);
    STUDENT_UNROLL for (int j = 0; j < kSide / 8; ++j) {
      if (j % 2 == 0) load_matrices<kDeepB>(y, b, j * 8, depth, line, upper, odd);
      float* s = square.sums + 4 * j;
      asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
          "{%8, %9}, {%0, %1, %2, %3};"
          : "+f"(s[0]), "+f"(s[1]), "+f"(s[2]), "+f"(s[3])
          : "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3]), "r"(y[j % 2 * 2]), "r"(y[j % 2 * 2 + 1]));
    }
  }
}

#endif

}  // namespace student::cuda
