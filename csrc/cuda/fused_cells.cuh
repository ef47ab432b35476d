// From a cosine in a square to its density, in the hardware's base 2.
//
// The epilogues choose between their variants for a short run of cells at a time. Given a longer
// one, the compiler works so far ahead that registers spill.
#pragma once

#include "cuda/squares.cuh"
#include "cuda/sums.cuh"

namespace student::cuda {

constexpr float kLn2 = 0.693147181f, kLog2E = 1.44269504f;

// Up to this n, lg2(1 + u) keeps enough digits for half precision, in z and in its slope in n.
constexpr float kMostPlainDof = 16;

STUDENT_DEVICE bool needs_series(float inv_dof) { return inv_dof < 1 / kMostPlainDof; }

// d / s. Rounding can make it negative. Its size is then no worse than 0, and costs no instruction.
STUDENT_DEVICE float gap_of(float cos) { return fabsf(1 - cos); }

// After a vote ptxas knows that the lanes branch together, and keeps no second copy of the code.
STUDENT_DEVICE bool whole_warp(bool holds) { return __all_sync(kAllLanes, holds); }

// Over the lanes that share a row of the square.
template <class T, class Combine = Add>
STUDENT_DEVICE T across_row(T value, Combine combine = {}) {
  return across_warp<Square::kLanes>(value, combine);
}

}  // namespace student::cuda
