// A training step in half precision, for a loss that needs one sum a row.
//
// With f = exp(z) and the logit z, let E = f dz/d(cos). It depends on no sum, and outside the slots
// d(loss)/d(cos) is E times one number c for each row. There are two designs:
//
//   kept   forward   sweep: cos, E in bf16, row sums;  fold
//          backward  columns: the gradient of n;  dx = c (E mu);  dmu = E' (c x) and collect
//   flash  forward   flash_rows: cos, E, row sums, E mu;  fold
//          backward  flash_classes: cos, E, (c E)' x and the gradient of n;  collect
//
// The kept design has three products, and a fourth for the classes that the workspace has no room
// for. The flash design serves D <= 256, with four products and no [B, K] tensor.
//
// Half-precision operands blur the distance and the direction to a mean that is very close. So
// `fold` takes each row's nearest class out of E, and it goes on in float32, as a slot does.
#pragma once

#include "cuda/kernels.h"

namespace student::cuda {

// A class of the rest, among those held here, and its cosine.
struct Nearest {
  float cos;
  int k;  // -1 if no class is close
};

// What a block finds for one row in its part of the classes.
struct alignas(16) Part {
  float sum, shift;  // the sum of f is sum * 2^shift
  Nearest nearest;
};

struct Parts {
  int count;
  Part* rows;     // [count, B]
  Matrix pushes;  // [count * B, D]: E mu over 2^shift, in the flash design
};

// In the rest of a row, d(loss)/dz = sign * f * 2^(level - kLevelBias).
struct alignas(8) RowLevel {
  float level, sign;
};

class FusedStep : CudaKernels<float> {
 public:
  // Python's `allocate` makes the same choice, but for the card.
  static bool serves(const Problem<float>& p, int device);

  // As Pipeline. It uses Problem::kept for E, or in the flash design for the rows' E mu.
  FusedStep(const Problem<float>& p, int device, void* stream, Runtime& runtime, int64_t scratch);
  void forward(int stages);
  void backward(Gradients<float> g);

 private:
  // step.cu
  void backward_from_kept(Gradients<float> g);
  void backward_by_flash(Gradients<float> g);
  Matrix matrix(int64_t rows, int64_t columns, Dtype dtype);

  // sweep.cu
  Parts sweep_and_keep();
  void sweep_again(const Chunk& chunk, const Matrix& tile);

  // fold.cu. It closes the rows too, if asked to.
  void fold(const Parts& parts, bool closes);

  // columns.cu. It fills those of the two bf16 operands that are there.
  void sum_columns(const Gradients<float>& g, const Chunk& chunk, const Matrix& scaled,
                   const Matrix& means);

  // means.cu
  void multiply_and_collect(const Gradients<float>& g, const Chunk& chunk, const Matrix& scaled);

  // flash_rows.cu
  Parts flash_rows();

  // flash_classes.cu. Each group of `rows` rows gives an addend of the chunk's gradients.
  const RowLevel* find_levels(const Gradients<float>& g);  // and sort the slots
  void flash_classes(const Gradients<float>& g, const Chunk& chunk, const RowLevel* levels,
                     int rows);

  const Problem<float>& p_;
  int64_t scratch_bytes_;
  Matrix pushes_{};  // [B, D], which only the flash design has
  Matrix kept_{};    // [B, kept_classes_]
  int64_t kept_classes_ = 0;
  float guess_ = 0;  // the shift with which E is kept in nearly all rows
};

}  // namespace student::cuda
