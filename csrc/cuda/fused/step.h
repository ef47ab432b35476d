// A training step in half precision, for a loss that needs one sum a row.
//
// With f = exp(z) and the logit z, let E = f dz/d(cos). It depends on no sum, and outside the slots
// d(loss)/d(cos) is E times one number c for each row. There are two designs:
//
//   kept   forward   sweep: cos, E in bf16, row sums;  fold
//          backward  factors;  products: E mu, E' (c x) and the gradient of n;  collect
//   flash  forward   flash_rows: cos, E, row sums, E mu;  fold
//          backward  levels;  flash_classes: cos, E, (c E)' x and the gradient of n;  collect
//
// The kept design has three products, and a fourth for the classes that the workspace has no room
// for. The flash design has four products and no [B, K] tensor. It serves D <= 256 on Hopper, and
// D <= 128 elsewhere.
//
// Half-precision operands blur the distance and the direction to a mean that is very close. So
// `fold` takes each row's nearest class out of E, and it goes on in float32, as a slot does.
#pragma once

#include "cuda/fused/kept.h"
#include "cuda/kernels.h"

namespace student::cuda {

// The tensor cores cut their sums off. Over this many classes that costs up to 3e-3 of a gradient.
constexpr int64_t kMostTerms = 1 << 20;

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

// In the rest of a row, d(loss)/d(cos) is c times the E that is kept.
struct alignas(8) RowFactor {
  float c;
  float shift;  // of the row, less the guess
};

// What the kept design's backward pass makes of the rows.
struct Operands {
  RowFactor* factors;
  // c x in bf16. In each 16 columns the even pairs come first, and then the odd ones.
  Matrix scaled;
};

class FusedStep : CudaKernels<float> {
 public:
  static bool suits(const Problem<float>& p,
                    const Card& card);  // by the loss, the dtype and the card
  static bool serves(const Problem<float>& p, const Card& card);  // by the sizes too

  // As Pipeline. It uses Problem::kept for E, or in the flash design for the rows' E mu.
  FusedStep(const Problem<float>& p, const Card& card, void* stream, Runtime& runtime,
            int64_t scratch);
  void forward(int stages);
  void backward(Gradients<float> g);

 private:
  // How `products` cuts its work, for all chunks alike.
  struct Tiling {
    bool wide;
    int across;  // tiles along D
    int splits;  // of the classes, for the features' gradient
    int rows;    // of a group, for the classes' gradients
  };

  // step.cu
  void backward_from_kept(Gradients<float> g);
  void backward_by_flash(Gradients<float> g);
  bool may_be_direct(const Gradients<float>& g) const;
  int64_t classes_with_room(const Gradients<float>& g, int64_t room, int64_t more_bytes) const;
  void begin_groups(Gradients<float>& g, int64_t width, int rows);
  Matrix matrix(int64_t rows, int64_t columns, Dtype dtype);

  // sweep.cu
  Parts sweep_and_keep();
  void sweep_again(const Chunk& chunk, const Kept& tile);

  // flash_rows.cu
  Parts flash_rows();

  // fold.cu. It closes the rows too, if asked to.
  void fold(const Parts& parts, bool closes);

  // factors.cu. Both sort the slots too.
  Operands find_factors(const Gradients<float>& g);
  const RowLevel* find_levels(const Gradients<float>& g);

  // products.cu
  Tiling tile_products(const Gradients<float>& g, int64_t width, int64_t most_splits,
                       int64_t most_groups) const;
  void products(const Gradients<float>& g, const Chunk& chunk, const Kept& tile,
                const Tiling& tiling, const Operands& operands);

  // flash_classes.cu. Each group of `rows` rows gives an addend of the chunk's gradients.
  void flash_classes(const Gradients<float>& g, const Chunk& chunk, const RowLevel* levels,
                     int rows);

  const Problem<float>& p_;
  int64_t scratch_bytes_;
  Matrix pushes_{};  // [B, D], which only the flash design has
  Kept kept_{};
  float guess_ = 0;  // the shift with which E is kept in nearly all rows
};

}  // namespace student::cuda
