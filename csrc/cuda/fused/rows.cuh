// What the two kernels share that hold rows of the batch and walk along the classes.
#pragma once

#include "cuda/common/pulls.cuh"
#include "cuda/fused/cells.cuh"
#include "cuda/fused/step.h"

namespace student::cuda {

// Up to this cosine, half-precision operands give a class's density and direction well enough.
constexpr float kCloseCosine = 0.7f;

// In shared memory, the curves of a fragment's classes by its columns, with kLevelBias in them. The
// first kWidth threads each load one class's terms, and then store its curves.
template <int kWidth>
struct Curves {
  QuickCurve quick[kWidth];
  Curve exact[kWidth];
  alignas(4) bool careful[4];  // for each warp that stores

  STUDENT_DEVICE static ClassTerms<float> load(const Problem<float>& p, unsigned thread, int first,
                                               int end) {
    return terms_before(p, first + packed_order(thread), end);
  }

  STUDENT_DEVICE void store(const Problem<float>& p, unsigned thread, ClassTerms<float> terms) {
    terms.peak += kLevelBias * kLn2;
    const Curve curve = exact[thread] = Curve::of(p, terms);
    quick[thread] = QuickCurve::of(curve);
    const bool any = any_lane(needs_care(terms.inv_dof));
    if (thread % kWarp == 0) careful[thread / kWarp] = any;
  }

  // The same for all lanes, which between them look at all the classes.
  STUDENT_DEVICE bool want_care(unsigned thread) const {
    return any_lane(careful[thread % (kWidth / kWarp)]);
  }

  template <bool kCareful>
  STUDENT_DEVICE Cell cell(Fragment<kWidth>& cosines, int r, int c) const {
    const int column = cosines.column(c);
    return kCareful ? exact[column].at(cosines.at(r, c)) : quick[column].at(cosines.at(r, c));
  }
};

// For a thread's two rows, the classes that are not ordinary: the slots and the nearest one.
struct Exceptions {
  int next_slot[2] = {0, 0};  // no slot that is still to come lies before this class
  Nearest nearest[2] = {{kCloseCosine, -1}, {kCloseCosine, -1}};

  // Looks at the classes from `first` on. `hidden` gets a bit for each cell that is a slot, and the
  // result is false if no lane has one. `top` is the block's first row.
  template <int kWidth>
  STUDENT_DEVICE bool find(const Problem<float>& p, Fragment<kWidth>& cosines, int top, int first,
                           unsigned (&hidden)[2]) {
    const bool any_slot = any_lane(min(next_slot[0], next_slot[1]) < first + kWidth);
    hidden[0] = hidden[1] = 0;
    if (any_slot) {
      STUDENT_ROWS(r) {
        hidden[r] = hide_slots(p, cosines, r, min(top + cosines.row(r), int(p.batch) - 1), first);
      }
    }
    bool closer = false;
    STUDENT_ROWS(r) {
      float most = 0;
      STUDENT_UNROLL for (int c = 0; c < cosines.kCells; ++c) most =
          larger_positive(most, cosines.at(r, c));
      closer |= most > nearest[r].cos;
    }
    if (any_lane(closer)) STUDENT_ROWS(r) approach(cosines, r, first, hidden[r]);
    return any_slot;
  }

 private:
  template <int kWidth>
  STUDENT_DEVICE unsigned hide_slots(const Problem<float>& p, const Fragment<kWidth>& cosines,
                                     int r, int64_t i, int first) {
    if (next_slot[r] >= first + kWidth) return 0;
    unsigned hidden = 0;
    next_slot[r] = INT_MAX;
#pragma unroll 1
    for (int j = 0; j <= p.slots; ++j) {
      const int k = int(class_of_slot(p, i, j));
      if (k == p.classes) continue;
      hidden |= cosines.bit_of_packed(k - first);
      if (k >= first + kWidth) next_slot[r] = min(next_slot[r], k);
    }
    return hidden;
  }

  // Of equal cosines the lowest class wins. The row's lanes all get the same result.
  template <int kWidth>
  STUDENT_DEVICE void approach(Fragment<kWidth>& cosines, int r, int first, unsigned hidden) {
    float most = nearest[r].cos;
    int cell = 0;
    STUDENT_UNROLL for (int c = 0; c < cosines.kCells; ++c) {
      // Above 1 the quick curve differs from the one that `fold` takes this class out with.
      cosines.at(r, c) = at_most(cosines.at(r, c), 1.0f);
      if (cosines.at(r, c) > most && !(hidden & 1u << c)) most = cosines.at(r, c), cell = c;
    }
    const float of_row = across_row(most, Max{});
    const int column = across_row(most == of_row ? cosines.packed(cell) : kWidth, Min{});
    if (of_row > nearest[r].cos) nearest[r] = {of_row, first + column};
  }
};

}  // namespace student::cuda
