// What the backward pass keeps out of its half-precision operands, and puts back at the end.
//
// The upstream gradient and 1 / B stay out, unless each row has its own. An fp16 tile also has a
// scale, at which the largest |d(loss)/dz| times the order is about kTileBound. That leaves 2^10
// above for the density's slope, which with n >= 0.01 stays under 2^9, and 2^30 below.
#pragma once

#include "cuda/common/fast.cuh"

namespace student::cuda {

constexpr int kTileBound = 64;

// A bound that is safe to divide by.
template <class T>
STUDENT_DEVICE T usable(T bound) {
  return at_least(bound, T(1e-20));
}

template <class T>
struct TileScale {
  T to_tile;    // times the row's upstream gradient, if each row has one
  T from_tile;  // turns the products, and the sums for n, into gradients

  STUDENT_DEVICE TileScale(const Problem<T>& p, const Gradients<T>& g,
                           const Backward<T>& backward) {
    T peak = kTileBound;
    if (g.tile.dtype == Dtype::kF16) {
      peak = p.spec.order * (backward.peak ? *backward.peak : usable(p.totals->bound));
    }
    to_tile = peak == 0 ? T(0) : kTileBound / peak;
    from_tile = peak / kTileBound;
    if (p.spec.reduction != Reduction::kNone) from_tile *= g.of_row(p, 0);
  }

  STUDENT_DEVICE T of_row(const Problem<T>& p, const Gradients<T>& g, int64_t i) const {
    return p.spec.reduction == Reduction::kNone ? g.upstream[i] * to_tile : to_tile;
  }

  // After FusedStep's forward pass, d(loss)/dz in the rest of row i is this times exp(z - top).
  STUDENT_DEVICE T of_rest(const Problem<T>& p, const Gradients<T>& g, int64_t i) const {
    return p.row[i].counted ? of_row(p, g, i) * p.row[i].coefficient[1] : T(0);
  }

  // And d(loss)/d(cos) is this times the E that it keeps.
  STUDENT_DEVICE T of_kept(const Problem<T>& p, const Gradients<T>& g, int64_t i) const {
    return of_rest(p, g, i) * exp_(p.row[i].shift * T(kLn2) - p.row[i].top);
  }
};

}  // namespace student::cuda
