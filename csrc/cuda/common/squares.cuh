// The main loop of a large product on the tensor cores. A block walks along a band of a product,
// square by square, while cp.async keeps a ring of panels filled ahead of it.
//
// Two blocks fit a multiprocessor of an A100 or H100, so that one's epilogue, which needs the
// ordinary units, runs beside the other's product.
#pragma once

#include "cuda/common/packs.cuh"
#include "cuda/common/tensor_cores.cuh"

#define STUDENT_SQUARES_KERNEL STUDENT_KERNEL(2)

namespace student::cuda {

constexpr int kStageBytes = 2 * kPanelBytes, kRingAlignment = 1024;  // the swizzle's period
constexpr int kLeastStages = 2, kHopperStages = 3;

#if defined(__CUDA_ARCH_FEAT_SM90_ALL)
constexpr int kStages = kHopperStages;
#else
constexpr int kStages = kLeastStages;
#endif

// A launch with room for the ring and an Extra.
template <class Extra>
Grid grid_of_squares(const Card& card, int64_t blocks, int parts = 1) {
  static_assert(sizeof(Extra) <= 16 << 10, "two blocks must fit 164 KiB, or on Hopper 228");
  const int stages = card.capability == 90 ? kHopperStages : kLeastStages;
  return {blocks, parts, int(kRingAlignment + stages * kStageBytes + sizeof(Extra))};
}

// How many of those blocks the card runs at once.
inline int64_t resident_squares(const Card& card) {
  return card.processors * (card.shared_bytes >= 164 << 10 ? 2 : 1);
}

// Outside the main loop, the first kLeastStages of the ring may hold anything.
template <class Record>
STUDENT_DEVICE Record* ring_as() {
  extern __shared__ __align__(16) char dynamic[];
  const uint32_t start = uint32_t(__cvta_generic_to_shared(dynamic));
  return reinterpret_cast<Record*>(dynamic + (0u - start) % kRingAlignment);
}

template <class Extra>
STUDENT_DEVICE Extra& beside_ring() {
  return *reinterpret_cast<Extra*>(ring_as<char>() + kStages * kStageBytes);
}

// A product whose bands are too few to fill the card is cut along them into parts.
struct Split {
  int bands, parts;
  int length;  // of a part, in columns

  // Takes the number of parts with which the last wave of `resident` blocks ends first.
  static Split of(int64_t resident, int64_t rows, int64_t columns, int64_t most_parts) {
    const int64_t bands = ceil_div(rows, kSide), squares = ceil_div(columns, kSide);
    int64_t chosen = squares, least = INT64_MAX;
    for (int64_t waves = 1; waves <= 8 && bands > 0; ++waves) {
      const int64_t parts = std::max<int64_t>(std::min(waves * resident / bands, most_parts), 1);
      const int64_t each = ceil_div(squares, parts);
      const int64_t time = ceil_div(bands * ceil_div(squares, each), resident) * (2 * each + 1);
      if (time < least) least = time, chosen = each;
    }
    return {int(bands), int(ceil_div(squares, chosen)), int(chosen * kSide)};
  }
};

// Swaps two pairs of bits. With the right operand's rows fetched in this order, a thread's cells
// 8 j to 8 j + 7 are neighbours in the product, and one store takes them: see Fragment::packed.
STUDENT_DEVICE int packed_order(int column) {
  return (column & ~0x1e) | (column & 0x6) << 2 | (column & 0x18) >> 2;
}

// A half-precision matrix in global memory. Its rows start on 16 bytes, and their last pack is
// filled up with zeros. `kDeep` if they run along the product's depth.
template <bool kIsDeep, bool kPackedOrder = false>
struct Panels {
  static constexpr bool kDeep = kIsDeep;
  const char* data;
  unsigned pitch_bytes, rows, columns;

  STUDENT_DEVICE Panels(const Matrix& matrix, int64_t rows, int64_t columns)
      : data(static_cast<const char*>(matrix.data)),
        pitch_bytes(2 * unsigned(matrix.pitch)),
        rows(unsigned(rows)),
        columns(unsigned(columns)) {}

  STUDENT_DEVICE int depth() const { return kDeep ? columns : rows; }

  // Starts the copy of one panel, with zeros where the matrix has ended.
  STUDENT_DEVICE void fetch(unsigned thread, uint32_t panel, unsigned side, unsigned depth) const {
    constexpr int kLines = kThreads / 8;
    const unsigned line = thread / 8, pack = thread % 8;
    const unsigned top = (kDeep ? side : depth) + (kPackedOrder ? packed_order(line) : line);
    const unsigned left = (kDeep ? depth : side) + pack * 8;
    const char* from = data + 2 * left + uint64_t{top} * pitch_bytes;
    const uint32_t to = panel + place_in_panel(line, pack);
    const int rows_left = rows - top, columns_left = columns - left;
    constexpr int kHalves = kDeep ? 1 : 2, kDown = kSide / kHalves;
    STUDENT_UNROLL for (int down = 0; down < kDown; down += kLines, from += kLines * pitch_bytes) {
      STUDENT_UNROLL for (int half = 0; half < kHalves; ++half) {
        const int bytes = down < rows_left && 64 * half < columns_left ? 16 : 0;
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(
                         to + (half * kDown + down) * kLineBytes),
                     "l"(from + half * kLineBytes), "r"(bytes)
                     : "memory");
      }
    }
  }
};

// For the squares of rows [top, top + kSide) and columns [begin, end), all threads call
// before(left) and then after(left, square), with a barrier between any two calls.
template <Dtype kOperand, class A, class B, class Before, class After>
STUDENT_DEVICE void for_each_square(A a, B b, int top, int begin, int end, Before before,
                                    After after) {
#if __CUDA_ARCH__ < 800
  __trap();  // Card::tensor_cores keeps launches away
#else
  const uint32_t ring = uint32_t(__cvta_generic_to_shared(ring_as<char>()));
  const auto next = [](uint32_t stage) {
    return stage == (kStages - 1) * kStageBytes ? 0 : stage + kStageBytes;
  };
  int left_ahead = begin, depth_ahead = 0;
  const auto fetch = [&](unsigned thread, uint32_t stage) {
    if (left_ahead < end) {
      a.fetch(thread, ring + stage, top, depth_ahead);
      b.fetch(thread, ring + stage + kPanelBytes, left_ahead, depth_ahead);
    }
    asm volatile("cp.async.commit_group;" ::: "memory");
    if ((depth_ahead += kDepth) >= a.depth()) depth_ahead = 0, left_ahead += kSide;
  };
  STUDENT_UNROLL for (int j = 0; j < kStages - 1; ++j) fetch(fresh_thread(), j * kStageBytes);

  uint32_t stage = 0, spent = (kStages - 1) * kStageBytes;
#pragma unroll 1
  for (int left = begin; left < end; left += kSide) {
    if (left != begin) __syncthreads();
    before(left);
    Square square{};
    const unsigned thread = fresh_thread(), warp = uniform_warp();
    int depth = 0;
#pragma unroll 1
    do {
      asm volatile("cp.async.wait_group %0;" ::"n"(kStages - 2) : "memory");
      publish_copies();
      __syncthreads();  // `stage` has arrived, and nobody still reads `spent`
      add_product<kOperand, A::kDeep, B::kDeep>(square, thread, warp, ring + stage,
                                                ring + stage + kPanelBytes,
                                                [&] { fetch(thread, spent); });
      spent = stage, stage = next(stage);
    } while ((depth += kDepth) < a.depth());
    square.thread = fresh_thread();
    after(left, square);
  }
#endif
}

}  // namespace student::cuda
