// One step of a product on the tensor cores: half-precision panels in shared memory, into fp32 sums
// in registers. Hopper's wgmma and everyone's mma.sync agree on both layouts.
//
// A panel is 64 x 64, as 64 lines of 128 bytes. Its 16-byte packs are swizzled: pack p of line l
// lies at p ^ l % 8. A line is part of a row in global memory. The panel is *deep* if its lines run
// along the depth of the product.
//
// Eight warps make a band of 128 rows. Each four of them, a warpgroup, have one left panel.
#pragma once

#include "cuda/common/launch.cuh"

namespace student::cuda {

constexpr int kPanel = 64, kBand = 2 * kPanel;
constexpr int kLineBytes = 128, kPanelBytes = kPanel * kLineBytes;

STUDENT_DEVICE uint32_t place_in_panel(unsigned line, unsigned pack) {
  return line * kLineBytes + (pack ^ line % 8) * 16;
}

// After a shuffle, ptxas knows that all lanes agree, and does not work the number out again.
STUDENT_DEVICE unsigned uniform(unsigned value) { return __shfl_sync(kAllLanes, value, 0); }

// The same for a number that differs between the lanes. Reading threadIdx again would be slow.
STUDENT_DEVICE unsigned remembered(unsigned value) { return __shfl_sync(kAllLanes, value, lane()); }

// Which of a band's two panels is this thread's.
STUDENT_DEVICE unsigned warpgroup() { return uniform(threadIdx.x / 128); }

// A thread's share of 64 columns of a band. A warp holds 16 rows. A thread holds two of them, and a
// quarter of the cells of each; four neighbouring lanes share a row.
struct Slab {
  static constexpr int kRows = 2, kLanes = 4, kCells = kPanel / kLanes;
  float sums[kRows * kCells];

  STUDENT_DEVICE float& at(int r, int c) { return sums[c / 2 * 4 + r * 2 + c % 2]; }
  STUDENT_DEVICE static int row(int r) { return warp() * 16 + r * 8 + lane() / kLanes; }
  STUDENT_DEVICE static int column(int c, int at = place()) { return c / 2 * 8 + at * 2 + c % 2; }
  STUDENT_DEVICE static int place() { return threadIdx.x % kLanes; }  // among the row's lanes

  // The bit of the cell that has this column, if this thread holds it.
  STUDENT_DEVICE static unsigned bit_of(unsigned column) {
    const bool own = column < kPanel && column / 2 % kLanes == place();
    return own ? 1u << (column / 8 * 2 + column % 2) : 0;
  }
};

// A left panel in registers. For an even c, entry c + r has the cells c and c + 1 of a Slab's row
// r.
using Pairs = uint32_t[Slab::kCells];

#define STUDENT_ROWS(r) STUDENT_UNROLL for (int r = 0; r < Slab::kRows; ++r)
#define STUDENT_CELLS(c) STUDENT_UNROLL for (int c = 0; c < Slab::kCells; ++c)

// For four 8 x 8 matrices of the 16 x 16 at (side, 0), each lane gives the place of one line of one
// of them. `far` and `late` say which half of the side and of the depth that one takes.
template <bool kDeep>
STUDENT_DEVICE uint32_t line_of_lane(unsigned side, unsigned far, unsigned late) {
  if constexpr (kDeep) return place_in_panel(far * 8 + lane() % 8, late) + side * kLineBytes;
  return place_in_panel(late * 8 + lane() % 8, far) ^ side * 2;
}

// Loads those matrices, from `depth` on.
template <bool kDeep>
STUDENT_DEVICE void load_matrices(uint32_t* to, uint32_t panel, uint32_t line, int depth) {
  if constexpr (kDeep) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(panel + (line ^ depth * 2))
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(panel + line + depth * kLineBytes)
                 : "memory");
  }
}

// The lane's line for the warp's 16 rows of a left panel.
template <bool kDeep>
STUDENT_DEVICE uint32_t left_line() {
  return line_of_lane<kDeep>(warp() % 4 * 16, lane() / 8 % 2, lane() / 16);
}

template <bool kDeep>
STUDENT_DEVICE void load_pairs(Pairs& pairs, uint32_t panel, uint32_t line = left_line<kDeep>()) {
  STUDENT_UNROLL for (int depth = 0; depth < kPanel; depth += 16) {
    load_matrices<kDeep>(pairs + depth / 4, panel, line, depth);
  }
}

// These functions have the same meaning in both halves of this file:
//
//   add_product  Slab j gets the panel at `a` times the j-th panel from `b` on, which is added to
//                its sums if `adds`. Both operands are deep, or neither.
//   add_pairs    It adds fp16 `pairs` times panels that are not deep.
//   multiply     Runs those that `issue` calls to their end, and calls `meanwhile` on the way. It
//                must be given all of their slabs and pairs.

#if STUDENT_HOPPER

// "Matrix Descriptor Format" in the PTX manual, for 16 terms from `depth` on.
template <bool kDeep>
STUDENT_DEVICE uint64_t describe(uint32_t panel, int depth) {
  constexpr uint32_t kSwizzle128 = 1u << 30, kToNextEightLines = 8 * kLineBytes / 16;
  constexpr uint32_t kToNextPanel = kDeep ? 1 : kPanelBytes / 16;  // unused if deep
  const uint32_t start = (panel & 0x3ffff) / 16 + depth * (kDeep ? 2 : kLineBytes) / 16;
  return uint64_t{kSwizzle128 | kToNextEightLines} << 32 | (start + (kToNextPanel << 16));
}

// The compiler cannot see when wgmma touches the sums. It moves nothing of theirs across this.
template <int kSlabs>
STUDENT_DEVICE void pin(Slab (&slabs)[kSlabs]) {
  STUDENT_UNROLL for (Slab& slab : slabs) {
    STUDENT_UNROLL for (float& sum : slab.sums) asm volatile("" : "+f"(sum)::"memory");
  }
}

STUDENT_DEVICE void pin(Pairs& pairs) {
  STUDENT_UNROLL for (uint32_t& pair : pairs) asm volatile("" : "+r"(pair)::"memory");
}

template <class Issue, class Meanwhile, class... Registers>
STUDENT_DEVICE void multiply(Issue issue, Meanwhile meanwhile, Registers&... registers) {
  (pin(registers), ...);
  issue();
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
  meanwhile();
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
  (pin(registers), ...);
}

// The sums of one, two and four slabs, as operands and as text.
#define STUDENT_4(s, j) "+f"(s[j]), "+f"(s[j + 1]), "+f"(s[j + 2]), "+f"(s[j + 3])
#define STUDENT_16(s, j) \
  STUDENT_4(s, j), STUDENT_4(s, j + 4), STUDENT_4(s, j + 8), STUDENT_4(s, j + 12)
#define STUDENT_SLAB(j) STUDENT_16(slabs[j].sums, 0), STUDENT_16(slabs[j].sums, 16)
#define STUDENT_SUMS_64 STUDENT_SLAB(0)
#define STUDENT_SUMS_128 STUDENT_SLAB(0), STUDENT_SLAB(1)
#define STUDENT_SUMS_256 STUDENT_SUMS_128, STUDENT_SLAB(2), STUDENT_SLAB(3)
#define STUDENT_TEN(t)                                                                             \
  "%" #t "0, %" #t "1, %" #t "2, %" #t "3, %" #t "4, %" #t "5, %" #t "6, %" #t "7, %" #t "8, %" #t \
  "9, "
#define STUDENT_THIRTY(a, b, c) STUDENT_TEN(a) STUDENT_TEN(b) STUDENT_TEN(c)
#define STUDENT_TEXT_64 STUDENT_THIRTY(, 1, 2) "%30, %31"
#define STUDENT_TEXT_128 STUDENT_THIRTY(, 1, 2) STUDENT_THIRTY(3, 4, 5) "%60, %61, %62, %63"
#define STUDENT_TEXT_256  \
  STUDENT_THIRTY(, 1, 2)  \
  STUDENT_THIRTY(3, 4, 5) \
  STUDENT_THIRTY(6, 7, 8) \
  STUDENT_THIRTY(9, 10, 11) "%120, %121, %122, %123, %124, %125, %126, %127"

// `adds` and `rest` name the operands that follow the sums.
#define STUDENT_WGMMA(n, types, adds, rest, ...)                                             \
  asm volatile("{ .reg .pred adds; setp.ne.b32 adds, " adds                                  \
               ", 0;\n"                                                                      \
               "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." types " {" STUDENT_TEXT_##n \
               "}, " rest "; }"                                                              \
               : STUDENT_SUMS_##n                                                            \
               : __VA_ARGS__)

template <Dtype kOperand, bool kDeep, int kSlabs>
STUDENT_DEVICE void add_product(Slab (&slabs)[kSlabs], uint32_t a, uint32_t b, bool adds) {
  static_assert(kSlabs == 1 || kSlabs == 4);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#define STUDENT_INPUTS "r"(int(adds || depth > 0)), "l"(x), "l"(y), "n"(int(!kDeep))
  STUDENT_UNROLL for (int depth = 0; depth < kPanel; depth += 16) {
    const uint64_t x = describe<kDeep>(a, depth), y = describe<kDeep>(b, depth);
    if constexpr (kSlabs == 1 && kOperand == Dtype::kF16) {
      STUDENT_WGMMA(64, "f16.f16", "%32", "%33, %34, adds, 1, 1, %35, %35", STUDENT_INPUTS);
    } else if constexpr (kSlabs == 1) {
      STUDENT_WGMMA(64, "bf16.bf16", "%32", "%33, %34, adds, 1, 1, %35, %35", STUDENT_INPUTS);
    } else if constexpr (kOperand == Dtype::kF16) {
      STUDENT_WGMMA(256, "f16.f16", "%128", "%129, %130, adds, 1, 1, %131, %131", STUDENT_INPUTS);
    } else {
      STUDENT_WGMMA(256, "bf16.bf16", "%128", "%129, %130, adds, 1, 1, %131, %131", STUDENT_INPUTS);
    }
  }
#undef STUDENT_INPUTS
}

template <int kSlabs>
STUDENT_DEVICE void add_pairs(Slab (&slabs)[kSlabs], Pairs& pairs, uint32_t b) {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#define STUDENT_INPUTS "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3]), "l"(describe<false>(b, depth))
  STUDENT_UNROLL for (int depth = 0; depth < kPanel; depth += 16) {
    const uint32_t* x = pairs + depth / 4;
    if constexpr (kSlabs == 1) {
      STUDENT_WGMMA(64, "f16.f16", "1", "{%32, %33, %34, %35}, %36, adds, 1, 1, 1", STUDENT_INPUTS);
    } else if constexpr (kSlabs == 2) {
      STUDENT_WGMMA(128, "f16.f16", "1", "{%64, %65, %66, %67}, %68, adds, 1, 1, 1",
                    STUDENT_INPUTS);
    } else {
      STUDENT_WGMMA(256, "f16.f16", "1", "{%128, %129, %130, %131}, %132, adds, 1, 1, 1",
                    STUDENT_INPUTS);
    }
  }
#undef STUDENT_INPUTS
}

#else

template <class Issue, class Meanwhile, class... Registers>
STUDENT_DEVICE void multiply(Issue issue, Meanwhile meanwhile, Registers&...) {
  issue();
  meanwhile();
}

#define STUDENT_MMA(types)                                                   \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." types                         \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(s[0]), "+f"(s[1]), "+f"(s[2]), "+f"(s[3])                       \
      : "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3]), "r"(y[j % 2 * 2]), "r"(y[j % 2 * 2 + 1]))

template <Dtype kOperand, bool kDeep, int kSlabs>
STUDENT_DEVICE void add_terms(Slab (&slabs)[kSlabs], const Pairs& pairs, uint32_t b) {
  STUDENT_UNROLL for (int depth = 0; depth < kPanel; depth += 16) {
    const uint32_t* x = pairs + depth / 4;
    uint32_t y[4];
    STUDENT_UNROLL for (int j = 0; j < 8 * kSlabs; ++j) {
      if (j % 2 == 0) {
        const uint32_t line = line_of_lane<kDeep>(j % 8 * 8, lane() / 16, lane() / 8 % 2);
        load_matrices<kDeep>(y, b + j / 8 * kPanelBytes, line, depth);
      }
      float* s = slabs[j / 8].sums + j % 8 * 4;
      if constexpr (kOperand == Dtype::kF16) {
        STUDENT_MMA("f16.f16");
      } else {
        STUDENT_MMA("bf16.bf16");
      }
    }
  }
}

template <Dtype kOperand, bool kDeep, int kSlabs>
STUDENT_DEVICE void add_product(Slab (&slabs)[kSlabs], uint32_t a, uint32_t b, bool adds) {
  if (!adds) STUDENT_UNROLL for (Slab& slab : slabs) slab = {};
  Pairs pairs;
  load_pairs<kDeep>(pairs, a);
  add_terms<kOperand, kDeep>(slabs, pairs, b);
}

template <int kSlabs>
STUDENT_DEVICE void add_pairs(Slab (&slabs)[kSlabs], Pairs& pairs, uint32_t b) {
  add_terms<Dtype::kF16, false>(slabs, pairs, b);
}

#endif

}  // namespace student::cuda
