// How the tensor cores spread matrices over a warp's registers. Lane 4g + t holds, of each 8 rows
// of A and C, a piece of row g; and of B, a piece of column g.
#pragma once

#include <cstdio>

#include "../machine.h"

namespace ptx {

// One warp's C += A B.
struct Product {
  int rows = 0, columns = 0, depth = 0;
  double a[16][16], b[16][256], c[16][256];

  void read_a(const Warp& w, std::span<const int> registers, Type type);
  void read_b(const Warp& w, std::span<const int> registers, Type type);
  void read_c(const Warp& w, std::span<const int> registers, Type type);
  void add_up();
  void write_c(Warp& w, std::span<const int> registers, Type type) const;
};

struct Shape {
  int rows, columns, depth;
};

// Takes the modifiers that all these instructions share, and the one like m16n8k16.
Shape take_shape(Instruction& i);

// Scratch space, with its sizes set. A warp that is not whole faults.
Product& begin_product(const Warp& w, Shape shape);

}  // namespace ptx
