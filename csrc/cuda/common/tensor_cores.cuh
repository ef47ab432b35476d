// One step of a product on the tensor cores: two half-precision panels in shared memory, into a
// square of fp32 sums in registers. Hopper's wgmma and everyone's mma.sync agree on both layouts.
//
// A panel is kSide x kDepth, as 128 lines of 128 bytes. Its 16-byte packs are swizzled: pack p of
// line l lies at p ^ l % 8. It keeps the orientation that it has in global memory:
//
//   deep      line = side,                    pack = depth / 8
//   not deep  line = side / 64 * 64 + depth,  pack = side % 64 / 8
//
// So each half of a panel that is not deep is also the first half of a deep panel of its transpose.
#pragma once

#include "cuda/common/launch.cuh"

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

// A thread's share of kSide rows of a product. A warp holds 16 of them. A thread holds two, and a
// quarter of the cells of each; four neighbouring lanes share a row.
template <int kColumns>
struct Fragment {
  static constexpr int kWidth = kColumns, kRows = 2, kLanes = 4, kCells = kWidth / kLanes;
  float sums[kRows * kCells];
  unsigned thread;

  STUDENT_DEVICE float& at(int r, int c) { return sums[c / 2 * 4 + r * 2 + c % 2]; }
  STUDENT_DEVICE static int row_of(unsigned thread, int r) {
    return thread / kWarp * 16 + r * 8 + thread / kLanes % 8;
  }
  STUDENT_DEVICE int row(int r) const { return row_of(thread, r); }
  STUDENT_DEVICE int column(int c) const { return c / 2 * 8 + place() * 2 + c % 2; }
  STUDENT_DEVICE int place() const { return thread % kLanes; }  // among the row's lanes

  // packed_order(column(c)), and the bit of the cell that has that column, if this thread holds it.
  STUDENT_DEVICE int packed(int c) const { return c / 8 * 32 + place() * 8 + c % 8; }
  STUDENT_DEVICE unsigned bit_of_packed(unsigned column) const {
    const bool own = column < kWidth && column / 8 % kLanes == place();
    return own ? 1u << (column / 32 * 8 + column % 8) : 0;
  }
};

using Square = Fragment<kSide>;

// Half a square. Rounded to fp16 in pairs, its sums are the left operand of another product.
using Slab = Fragment<kDepth>;
using SlabPairs = uint32_t[Slab::kCells];
constexpr int kSlabBytes = kPanelBytes / 2;

#define STUDENT_ROWS(r) STUDENT_UNROLL for (int r = 0; r < Square::kRows; ++r)
#define STUDENT_CELLS(c) STUDENT_UNROLL for (int c = 0; c < Square::kCells; ++c)

// Each of the three products below has the same meaning in both halves of this file:
//
//   add_product    square += the panel at `a` times the panel at `b`
//   add_to_slab    slab += kPanels deep fp16 panels from `a` on, times as many halves from `b` on
//   add_from_slab  each square += `pairs` times the next fp16 panel from `b` on, which is not deep
//
// They call `meanwhile` while the tensor cores work, or else just before.

#if defined(__CUDA_ARCH_FEAT_SM90_ALL)

// Orders this thread's finished copies before wgmma's reads.
STUDENT_DEVICE void publish_copies() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// "Matrix Descriptor Format" in the PTX manual, for 16 terms from `depth` on, of the panel that
// lies `packs` packs behind `panel`.
template <bool kDeep>
STUDENT_DEVICE uint64_t describe(uint32_t panel, int depth, int packs = 0) {
  constexpr uint32_t kSwizzle128 = 1u << 30, kToNextEightLines = 8 * kLineBytes / 16;
  constexpr uint32_t kToNextHalf = kDeep ? 1 : kPanelBytes / 2 / 16;  // unused if deep
  const uint32_t start = (panel & 0x3ffff) / 16 + packs + depth * (kDeep ? 2 : kLineBytes) / 16;
  return uint64_t{kSwizzle128 | kToNextEightLines} << 32 | (start + (kToNextHalf << 16));
}

// The compiler cannot see when wgmma touches the sums. It moves nothing of theirs across this.
template <int kWidth>
STUDENT_DEVICE void pin(Fragment<kWidth>& fragment) {
  STUDENT_UNROLL for (float& sum : fragment.sums) asm volatile("" : "+f"(sum)::"memory");
}

// Runs the wgmmas of `issue` to their end. `pin_all` pins every register that they use.
template <class Pin, class Issue, class Meanwhile>
STUDENT_DEVICE void run_wgmmas(Pin pin_all, Issue issue, Meanwhile meanwhile) {
  pin_all();
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  STUDENT_UNROLL for (int depth = 0; depth < kDepth; depth += 16) issue(depth);
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
  meanwhile();
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
  pin_all();
}

#define STUDENT_4(j) "+f"(s[j]), "+f"(s[j + 1]), "+f"(s[j + 2]), "+f"(s[j + 3])
#define STUDENT_16(j) STUDENT_4(j), STUDENT_4(j + 4), STUDENT_4(j + 8), STUDENT_4(j + 12)
#define STUDENT_64 STUDENT_16(0), STUDENT_16(16), STUDENT_16(32), STUDENT_16(48)
#define STUDENT_SLAB_SUMS                                                  \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
  "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define STUDENT_SQUARE_WGMMA(types)                                                    \
  "wgmma.mma_async.sync.aligned.m64n128k16.f32." types " {" STUDENT_SLAB_SUMS          \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
  "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63}, "

// Four warps make 64 rows.
template <Dtype kOperand, bool kDeepA, bool kDeepB, class Meanwhile>
STUDENT_DEVICE void add_product(Square& square, unsigned thread, unsigned warp, uint32_t a,
                                uint32_t b, Meanwhile meanwhile) {
  a += warp / 4 * kSlabBytes;
  const auto issue = [&](int depth) {
    float* s = square.sums;
    const uint64_t x = describe<kDeepA>(a, depth), y = describe<kDeepB>(b, depth);
    if constexpr (kOperand == Dtype::kF16) {
      asm volatile(STUDENT_SQUARE_WGMMA("f16.f16") "%64, %65, 1, 1, 1, %66, %67;"
                   : STUDENT_64
                   : "l"(x), "l"(y), "n"(int(!kDeepA)), "n"(int(!kDeepB)));
    } else {
      asm volatile(STUDENT_SQUARE_WGMMA("bf16.bf16") "%64, %65, 1, 1, 1, %66, %67;"
                   : STUDENT_64
                   : "l"(x), "l"(y), "n"(int(!kDeepA)), "n"(int(!kDeepB)));
    }
  };
  run_wgmmas([&] { pin(square); }, issue, meanwhile);
}

template <int kPanels, class Meanwhile>
STUDENT_DEVICE void add_to_slab(Slab& slab, unsigned thread, unsigned warp, uint32_t a, uint32_t b,
                                Meanwhile meanwhile) {
  a += warp / 4 * kSlabBytes;
  const auto issue = [&](int depth) {
    float* s = slab.sums;
    STUDENT_UNROLL for (int panel = 0; panel < kPanels; ++panel) {
      const int x = panel * kPanelBytes / 16, y = panel * kSlabBytes / 16;
      asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 {" STUDENT_SLAB_SUMS
                   "}, %32, %33, 1, 1, 1, 0, 0;"
                   : STUDENT_16(0), STUDENT_16(16)
                   : "l"(describe<true>(a, depth, x)), "l"(describe<true>(b, depth, y)));
    }
  };
  run_wgmmas([&] { pin(slab); }, issue, meanwhile);
}

template <int kSquares, class Meanwhile>
STUDENT_DEVICE void add_from_slab(Square (&squares)[kSquares], unsigned thread, SlabPairs& pairs,
                                  uint32_t b, Meanwhile meanwhile) {
  const auto pin_all = [&] {
    STUDENT_UNROLL for (Square& square : squares) pin(square);
    STUDENT_UNROLL for (uint32_t& pair : pairs) asm volatile("" : "+r"(pair)::"memory");
  };
  const auto issue = [&](int depth) {
    const uint32_t* x = pairs + depth / 4;
    STUDENT_UNROLL for (int j = 0; j < kSquares; ++j) {
      float* s = squares[j].sums;
      asm volatile(STUDENT_SQUARE_WGMMA("f16.f16") "{%64, %65, %66, %67}, %68, 1, 1, 1, 1;"
                   : STUDENT_64
                   : "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3]),
                     "l"(describe<false>(b, depth, j * kPanelBytes / 16)));
    }
  };
  run_wgmmas(pin_all, issue, meanwhile);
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

template <bool kDeep>
STUDENT_DEVICE void load_left(uint32_t (&x)[4], unsigned thread, unsigned warp, uint32_t panel,
                              int depth) {
  load_matrices<kDeep>(x, panel, warp * 16, depth, thread % 8, thread / 8 % 2, thread / 16 % 2);
}

#define STUDENT_MMA(types)                                                   \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." types                         \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(s[0]), "+f"(s[1]), "+f"(s[2]), "+f"(s[3])                       \
      : "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3]), "r"(y[j % 2 * 2]), "r"(y[j % 2 * 2 + 1]))

// Adds 16 terms from `depth` on, of which `x` holds the left operand's.
template <Dtype kOperand, bool kDeepB, int kWidth>
STUDENT_DEVICE void add_terms(Fragment<kWidth>& out, unsigned thread, const uint32_t* x, uint32_t b,
                              int depth) {
  uint32_t y[4];
  STUDENT_UNROLL for (int j = 0; j < kWidth / 8; ++j) {
    if (j % 2 == 0) {
      load_matrices<kDeepB>(y, b, j * 8, depth, thread % 8, thread / 16 % 2, thread / 8 % 2);
    }
    float* s = out.sums + 4 * j;
    if constexpr (kOperand == Dtype::kF16) {
      STUDENT_MMA("f16.f16");
    } else {
      STUDENT_MMA("bf16.bf16");
    }
  }
}

template <Dtype kOperand, bool kDeepA, bool kDeepB, class Meanwhile>
STUDENT_DEVICE void add_product(Square& square, unsigned thread, unsigned warp, uint32_t a,
                                uint32_t b, Meanwhile meanwhile) {
  meanwhile();
  STUDENT_UNROLL for (int depth = 0; depth < kDepth; depth += 16) {
    uint32_t x[4];
    load_left<kDeepA>(x, thread, warp, a, depth);
    add_terms<kOperand, kDeepB>(square, thread, x, b, depth);
  }
}

template <int kPanels, class Meanwhile>
STUDENT_DEVICE void add_to_slab(Slab& slab, unsigned thread, unsigned warp, uint32_t a, uint32_t b,
                                Meanwhile meanwhile) {
  meanwhile();
  STUDENT_UNROLL for (int panel = 0; panel < kPanels; ++panel) {
    STUDENT_UNROLL for (int depth = 0; depth < kDepth; depth += 16) {
      uint32_t x[4];
      load_left<true>(x, thread, warp, a + panel * kPanelBytes, depth);
      add_terms<Dtype::kF16, true>(slab, thread, x, b + panel * kSlabBytes, depth);
    }
  }
}

template <int kSquares, class Meanwhile>
STUDENT_DEVICE void add_from_slab(Square (&squares)[kSquares], unsigned thread, SlabPairs& pairs,
                                  uint32_t b, Meanwhile meanwhile) {
  meanwhile();
  STUDENT_UNROLL for (int depth = 0; depth < kDepth; depth += 16) {
    STUDENT_UNROLL for (int j = 0; j < kSquares; ++j) {
      add_terms<Dtype::kF16, false>(squares[j], thread, pairs + depth / 4, b + j * kPanelBytes,
                                    depth);
    }
  }
}

#endif

}  // namespace student::cuda
