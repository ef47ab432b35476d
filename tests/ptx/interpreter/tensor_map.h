// What this driver keeps in a CUtensorMap: a tensor of 2-byte elements in up to three dimensions,
// whose boxes have lines of 128 bytes that are swizzled.
#pragma once

#include "numbers.h"

namespace ptx {

struct TensorMap {
  static constexpr u32 kLineBytes = 128;

  u64 address;
  u64 sizes[3], strides[2];  // the strides are in bytes, and the first dimension has none
  u32 lines;                 // of a box
};

}  // namespace ptx
