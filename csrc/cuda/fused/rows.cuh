// What the two kernels share that hold rows of the batch and walk along the classes.
#pragma once

#include "cuda/common/pulls.cuh"
#include "cuda/fused/cells.cuh"
#include "cuda/fused/step.h"

namespace student::cuda {

// Up to this cosine, half-precision operands give a class's density and direction well enough.
constexpr float kCloseCosine = 0.7f;

// The note about a slab's classes: their curves. The exact ones have kLevelBias in them, and the
// quick ones the bias that the kernel asks for.
struct Curves {
  QuickCurve quick[kPanel];
  Curve exact[kPanel];
  Flag careful;

  struct Class {
    ClassTerms<float> terms;
    float scale, bias;
    float reach;  // how far from 0 a quick lg2(E) may lie
  };

  STUDENT_DEVICE static Class load(const Problem<float>& p, int k, int end, float bias = kLevelBias,
                                   float reach = INFINITY) {
    return {terms_before(p, k, end), p.spec.scale, bias, reach};
  }

  STUDENT_DEVICE void store(unsigned thread, Class own) {
    Curve curve = Curve::of(own.scale, own.terms), biased = curve;
    curve.peak += kLevelBias, biased.peak += own.bias;
    exact[thread] = curve, quick[thread] = QuickCurve::of(biased);
    const float lowest = biased.peak - curve.drop * __log2f(1 + 2 * curve.rate);
    const bool wide = biased.peak > own.reach || (lowest < -own.reach && lowest != -INFINITY);
    careful.store(thread, needs_care(own.terms.inv_dof) || wide);
  }

  template <bool kCareful>
  STUDENT_DEVICE Cell cell(float cos, int column) const {
    return kCareful ? exact[column].at(cos) : quick[column].at(cos);
  }
};

// For a thread's two rows, the classes that are not ordinary: the slots and the nearest one.
struct Exceptions {
  // Twice the class of the next slot, plus 1 if yet another follows it; or else INT_MAX.
  int next[2];
  Nearest nearest[2] = {{kCloseCosine, -1}, {kCloseCosine, -1}};

  // For a walk from class `first` on. `top` is the block's first row.
  STUDENT_DEVICE Exceptions(const Problem<float>& p, int top, int first) {
    STUDENT_ROWS(r) next[r] = slot_beyond(p, top, r, first - 1);
  }

  // Looks at the classes from `first` on. A single vote settles the usual case.
  STUDENT_DEVICE Marks find(const Problem<float>& p, const Curves& curves, Slab& cosines, int top,
                            int first) {
    const bool careful = curves.careful.is_set();
    const bool slot = min(next[0], next[1]) < 2 * (first + kPanel);
    bool closer = false;
    STUDENT_ROWS(r) {
      float most = 0;
      STUDENT_CELLS(c) most = larger_positive(most, cosines.at(r, c));
      closer |= most > nearest[r].cos;
    }
    if (!any_lane(careful | slot | closer)) return {};

    Marks marks{any_lane(slot), any_lane(careful)};
    STUDENT_ROWS(r) {
#pragma unroll 1
      while (next[r] < 2 * (first + kPanel)) {
        const int k = next[r] >> 1;
        marks.hidden[r] |= Slab::bit_of(k - first);
        next[r] = next[r] & 1 ? slot_beyond(p, top, r, k) : INT_MAX;
      }
    }
    // `fold` takes the nearest class out again, by the careful formula.
    if (any_lane(closer)) {
      marks.careful |= any_lane(approach(cosines, 0, first, marks.hidden[0]) |
                                approach(cosines, 1, first, marks.hidden[1]));
    }
    return marks;
  }

 private:
  // What `next` is for the thread's row r, beyond class k.
  STUDENT_DEVICE static int slot_beyond(const Problem<float>& p, int top, int r, int k) {
    const int i = min(top + Slab::row(r), int(p.batch) - 1);
    int least = INT_MAX;
#pragma unroll 1
    for (int j = 0; j <= p.slots; ++j) {
      const int own = int(class_of_slot(p, i, j));
      if (own > k && own < p.classes) least = min(least, 2 * own) | (least != INT_MAX);
    }
    return least;
  }

  // Of equal cosines the lowest class wins. The row's lanes all get the same result,
  // which says whether there is a new nearest class.
  STUDENT_DEVICE bool approach(Slab& cosines, int r, int first, unsigned hidden) {
    float most = nearest[r].cos;
    int cell = 0;
    STUDENT_CELLS(c) {
      if (cosines.at(r, c) > most && !(hidden & 1u << c)) most = cosines.at(r, c), cell = c;
    }
    const float of_row = across_row(most, Max{});
    const int column = across_row(most == of_row ? Slab::column(cell) : kPanel, Min{});
    if (of_row <= nearest[r].cos) return false;
    return nearest[r] = {of_row, first + column}, true;
  }
};

}  // namespace student::cuda
