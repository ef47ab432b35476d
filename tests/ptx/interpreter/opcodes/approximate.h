// The special-function unit's errors: not the hardware's own, but of the size that PTX allows.
#pragma once

#include <cmath>

#include "../numbers.h"

namespace ptx {

// In [-1, 1], and the same for the same x.
inline double noise(double x) {
  u64 hash = std::bit_cast<u64>(x) * 0x9e3779b97f4a7c15;
  hash = (hash ^ hash >> 29) * 0xbf58476d1ce4e5b9;
  return double(i64(hash)) * 0x1p-63;
}

// A result that a float holds exactly, such as 2^0, stays exact.
inline double roughly(double exact, double relative, double absolute = 0) {
  if (float(exact) == exact) return exact;
  return exact + noise(exact) * std::fmax(relative * std::fabs(exact), absolute);
}

}  // namespace ptx
