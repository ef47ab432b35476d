// An fp16 tile has its own scale, with the upstream gradient and 1 / B kept out of it: the largest
// |d(loss)/dz| is about kTileBound. That leaves 2^10 above for dz/dd, which with a head's least n
// stays under 2^9, and 2^30 below, which the rare ones among millions of classes need.
#pragma once

#include "cuda/launch.cuh"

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
    if (g.tile.dtype == Dtype::kF16)
      peak = backward.peak ? *backward.peak : usable(p.totals->bound);
    to_tile = peak == 0 ? T(0) : kTileBound / peak;
    from_tile = peak / kTileBound;
    if (p.spec.reduction != Reduction::kNone) from_tile *= g.of_row(p, 0);
  }

  STUDENT_DEVICE T of_row(const Problem<T>& p, const Gradients<T>& g, int64_t i) const {
    return p.spec.reduction == Reduction::kNone ? g.upstream[i] * to_tile : to_tile;
  }
};

}  // namespace student::cuda
