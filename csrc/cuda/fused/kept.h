// How the kept design lays E out in memory, in bf16.
//
// Each 64 classes have a plane of [B, 64], so that a panel is one run of memory. Within a row of a
// plane, the classes are in the order in which the threads hold them, so one store takes 8 cells.
#pragma once

#include "problem.h"

namespace student::cuda {

struct Kept {
  static constexpr int kPlane = 64;  // classes
  // The least normal number stands for an E of 0, so that every E has a logarithm.
  static constexpr float kNothing = 0x1p-126f;
  static constexpr uint16_t kNothingBits = 0x80;

  uint16_t* data;
  unsigned batch;
  int classes;

  // From a class to its column, and back. It swaps two pairs of bits.
  STUDENT_INLINE static int order(int k) { return (k & ~0x1e) | (k & 0x6) << 2 | (k & 0x18) >> 2; }

  STUDENT_INLINE uint16_t* at(int i, unsigned plane, int column) const {
    return data + (uint64_t{plane} * batch + i) * kPlane + column;
  }

  // `first` starts a plane.
  Kept part(int64_t first, int64_t width) const {
    return {at(0, unsigned(first / kPlane), 0), batch, int(width)};
  }
};

}  // namespace student::cuda
