// The loop of both flash kernels, which is that of attention. A block keeps 128 unit rows of its
// own, features or means, and walks along those of the other side, 64 at a time:
//
//   cos = own others'      E = from cos, in registers      pushes += E others
//
// E goes to the tensor cores in fp16. So each of the block's rows keeps its sums over 2^shift, and
// raises that shift when an E would not fit.
#pragma once

#include "cuda/fused/cells.cuh"
#include "cuda/fused/step.h"

#if __CUDA_ARCH__ < 800
#pragma nv_diag_suppress 177  // without the loop, a Side's members are never referenced
#endif

namespace student::cuda {

// A raised shift puts the row's highest E at the first power of 2, and holds up to the second.
constexpr float kRaisedLevel = 7, kMostHalfLevel = 15;

// Shared memory has the block's own panels, and two stages of the others' with this much more.
constexpr int kTermsBytes = 3 * kRingAlignment;

// The pushes take one or two squares of registers.
inline int flash_squares(int64_t dim) { return dim <= kSide ? 1 : 2; }

inline int flash_bytes(int64_t dim) {
  return kRingAlignment + 4 * flash_squares(dim) * kPanelBytes + 2 * kTermsBytes;
}

// The driver keeps 1 KiB of a processor's shared memory for each block.
inline bool can_flash(const Card& card, int64_t dim) {
  return dim <= 2 * kSide && flash_bytes(dim) + 1024 <= card.shared_bytes;
}

// A Side says what E is, through these members:
//
//   Terms  What shared memory holds about 64 of the others.
//   start  Runs while the first panels are on their way.
//   load   Each of the first 64 threads reads about one of the others, a step ahead,
//   store  and then puts that into the Terms.
//   find   Marks the cells that are slots, and says whether the warp has any.
//   cell   Gives lg2 |E| + kLevelBias and E's weight in the sum, with care if it `wants_care`.
//   sign   Gives the sign of E, which is 1 unless the Terms `have_signs`.
template <int kSquares>
struct Flash {
  Square pushes[kSquares] = {};
  float sum[2] = {0, 0}, shift[2] = {0, 0};

  // Takes rows [top, top + kSide) of `own` along rows [begin, end) of `others`.
  template <class Side>
  STUDENT_DEVICE void run(Side& side, Panels<true> own, Panels<false, true> others, int top,
                          int begin, int end) {
#if __CUDA_ARCH__ < 800
    __trap();  // Card::tensor_cores keeps launches away
#else
    using Terms = typename Side::Terms;
    static_assert(sizeof(Terms) <= kTermsBytes);
    constexpr int kOwnPanels = 2 * kSquares, kStageSize = kSquares * kPanelBytes + kTermsBytes;
    const unsigned thread = fresh_thread(), warp = uniform_warp();
    const bool loads = warp < Slab::kWidth / kWarp;
    // After a shuffle ptxas keeps a number, and does not work it out again in every step.
    const uint32_t start =
        __shfl_sync(kAllLanes, uint32_t(__cvta_generic_to_shared(ring_as<char>())), 0);
    end = __shfl_sync(kAllLanes, end, 0);

    // A stage holds the others' panels, and then their Terms.
    const uint32_t ring = start + kOwnPanels * kPanelBytes;
    const auto terms_of = [](uint32_t stage) -> Terms& {
      return *static_cast<Terms*>(__cvta_shared_to_generic(stage + kSquares * kPanelBytes));
    };
    const auto fetch = [&](int left, uint32_t to) {
      STUDENT_UNROLL for (int j = 0; j < kSquares; ++j) {
        others.fetch(thread, to + j * kPanelBytes, j * kSide, left);
      }
      asm volatile("cp.async.commit_group;" ::: "memory");
    };
    STUDENT_UNROLL for (int j = 0; j < kOwnPanels; ++j) {
      own.fetch(thread, start + j * kPanelBytes, top, j * kDepth);
    }
    fetch(begin, ring);
    side.start(begin);
    decltype(side.load(thread, begin)) ahead{};
    if (loads) side.store(terms_of(ring), thread, side.load(thread, begin));

#pragma unroll 1
    for (int left = begin, offset = 0; left < end; left += Slab::kWidth, offset ^= kStageSize) {
      const uint32_t stage = ring + offset, spare = ring + (offset ^ kStageSize);
      asm volatile("cp.async.wait_group 0;" ::: "memory");
      publish_copies();
      __syncthreads();  // `stage` has arrived, and nobody still reads `spare`
      const int next = left + Slab::kWidth;
      Slab cosines{};
      cosines.thread = thread;
      add_to_slab<kOwnPanels>(cosines, thread, warp, start, stage, [&] {
        if (next < end) fetch(next, spare);
        if (loads) ahead = side.load(thread, next);
      });
      SlabPairs pairs;
      to_pairs(side, terms_of(stage), cosines, left, pairs);
      add_from_slab(pushes, thread, pairs, stage, [&] {
        if (loads) side.store(terms_of(spare), thread, ahead);
      });
    }
    STUDENT_ROWS(r) sum[r] = across_row(sum[r]), shift[r] -= kLevelBias;
    STUDENT_UNROLL for (Square& square : pushes) square.thread = thread;
#endif
  }

  // Takes the direction of the block's own row out of the thread's row r of the pushes, if wanted.
  // All of a warp's lanes call it.
  STUDENT_DEVICE void project(int r, bool wanted) {
    float2 own[kSquares][Square::kCells / 2];
    float along = 0;
    STUDENT_UNROLL for (int j = 0; j < kSquares; ++j) {
      Square& square = pushes[j];
      STUDENT_UNROLL for (int c = 0; c < Square::kCells; c += 2) {
        const int pack = (j * kSide + c * 4) / 8, packs = kDepth / 8;
        const uint32_t at =
            pack / packs * kPanelBytes + place_in_panel(square.row(r), pack % packs);
        const float2 pair = own[j][c / 2] =
            __half22float2(reinterpret_cast<const __half2*>(ring_as<char>() + at)[square.place()]);
        along += pair.x * square.at(r, c);
        along += pair.y * square.at(r, c + 1);
      }
    }
    along = across_row(along);
    along = wanted ? along : 0;
    STUDENT_UNROLL for (int j = 0; j < kSquares; ++j) {
      STUDENT_CELLS(c) pushes[j].at(r, c) -= along * (c % 2 ? own[j][c / 2].y : own[j][c / 2].x);
    }
  }

  // Writes the thread's row r of the pushes, times `factor`, to a row with an even pitch.
  STUDENT_DEVICE void write(int r, float factor, const Matrix& out, int64_t row) {
    float* to = wide_at<float>(out, row, pushes[0].column(0));
    const int left = int(out.pitch) - pushes[0].column(0);
    STUDENT_UNROLL for (int j = 0; j < kSquares; ++j) {
      STUDENT_UNROLL for (int c = 0; c < Square::kCells; c += 2) {
        const int column = j * kSide + c * 4;
        const float2 pair{factor * pushes[j].at(r, c), factor * pushes[j].at(r, c + 1)};
        if (column < left) *reinterpret_cast<float2*>(to + column) = pair;
      }
    }
  }

 private:
  template <class Side>
  STUDENT_DEVICE void to_pairs(Side& side, const typename Side::Terms& terms, Slab& cosines,
                               int left, SlabPairs& pairs) {
    unsigned hidden[2];
    Cell cells[2][Slab::kCells];
    const auto fill = [&](auto with_care, auto with_slots) {
      STUDENT_UNROLL for (int c = 0; c < Slab::kCells; ++c) {
        STUDENT_ROWS(r) {
          const Cell cell = side.template cell<with_care.value>(terms, cosines, r, c);
          cells[r][c] = with_slots.value ? cell.unless(hidden[r], c) : cell;
        }
      }
    };
    const bool any_slot = side.find(cosines, left, hidden);
    if (side.wants_care(terms, cosines.thread)) {
      fill(std::true_type{}, std::true_type{});
    } else if (any_slot) {
      fill(std::false_type{}, std::true_type{});
    } else {
      fill(std::false_type{}, std::false_type{});
    }

    float highest[2] = {0, 0};
    STUDENT_ROWS(r) {
      STUDENT_UNROLL for (const Cell& cell : cells[r]) highest[r] =
          larger_positive(highest[r], cell.lg2);
    }
    if (any_lane(fmaxf(highest[0] - shift[0], highest[1] - shift[1]) > kMostHalfLevel)) {
      STUDENT_ROWS(r) raise(r, across_row(highest[r], Max{}) - kRaisedLevel);
    }

    float more[2] = {0, 0};  // added to the long sum one by one, small terms would be lost
    const auto finish = [&](auto with_signs) {
      STUDENT_UNROLL for (int c = 0; c < Slab::kCells; c += 2) {
        STUDENT_ROWS(r) {
          float e[2];
          STUDENT_UNROLL for (int j = 0; j < 2; ++j) {
            e[j] = exp2f(cells[r][c + j].lg2 - shift[r]);
            if (with_signs.value) e[j] *= side.sign(terms, cosines.column(c + j));
            more[r] += e[j] * cells[r][c + j].weight;
          }
          pairs[c + r] = pair_of<Dtype::kF16>(e[0], e[1]);
        }
      }
    };
    side.have_signs(terms, cosines.thread) ? finish(std::true_type{}) : finish(std::false_type{});
    STUDENT_ROWS(r) sum[r] += more[r];
  }

  STUDENT_DEVICE void raise(int r, float least) {
    const float raised = fmaxf(shift[r], least), ratio = exp2f(shift[r] - raised);
    shift[r] = raised;
    sum[r] *= ratio;
    STUDENT_UNROLL for (Square& square : pushes) { STUDENT_CELLS(c) square.at(r, c) *= ratio; }
  }
};

}  // namespace student::cuda
