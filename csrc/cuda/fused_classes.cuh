// From a square of cosines to z, for the kernels that walk along the classes.
#pragma once

#include "cuda/fused_cells.cuh"

namespace student::cuda {

// z = peak - drop * lg2(1 + rate * gap)
struct alignas(16) Curve {
  float rate, drop, peak, unused;
};

// The terms of a square's classes.
struct Classes {
  Curve curve[kSide];
  alignas(4) bool series[kSide / kWarp];

  STUDENT_DEVICE void fill(const Problem<float>& p, const Chunk& chunk, int left) {
    const int c = fresh_thread();
    if (whole_warp(c >= kSide)) return;
    ClassTerms<float> terms{kOutside<float>, 0, 1, 0, 0};
    if (left + c < chunk.width) terms = p.terms(chunk.first + left + c);
    curve[c] = {p.spec.scale * terms.inv_dof, terms.power * kLn2, terms.peak, 0};
    const bool any = __any_sync(kAllLanes, needs_series(terms.inv_dof));
    if (c % kWarp == 0) series[c / kWarp] = any;
  }

  // In place.
  STUDENT_DEVICE void cosines_to_z(Square& z) const {
    constexpr int kRunOfCells = 8;
    const bool any = __any_sync(kAllLanes, series[z.thread % (kSide / kWarp)]);
    const auto convert = [&](int first, auto lg2_1p) {
      STUDENT_UNROLL for (int c = first; c < first + kRunOfCells; ++c) {
        const Curve of = curve[z.column(c)];
        STUDENT_ROWS(r) { z.at(r, c) = of.peak - of.drop * lg2_1p(of.rate, gap_of(z.at(r, c))); }
      }
    };
    STUDENT_UNROLL for (int first = 0; first < Square::kCells; first += kRunOfCells) {
      if (any) {
        convert(first, [](float rate, float gap) { return fast_log1p(rate * gap) * kLog2E; });
      } else {
        convert(first, [](float rate, float gap) { return __log2f(1 + rate * gap); });
      }
    }
  }
};

}  // namespace student::cuda
