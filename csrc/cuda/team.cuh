// Reductions in a fixed order, and the threads that share one row of a matrix.
#pragma once

#include "cuda/packs.cuh"

namespace student::cuda {

struct Add {
  template <class T>
  STUDENT_DEVICE T operator()(T a, T b) const {
    return a + b;
  }
};

// Drops NaN, so that all lanes agree.
struct Max {
  STUDENT_DEVICE float operator()(float a, float b) const { return fmaxf(a, b); }
  STUDENT_DEVICE double operator()(double a, double b) const { return fmax(a, b); }
};

struct Min {
  template <class T>
  STUDENT_DEVICE T operator()(T a, T b) const {
    return at_most(a, b);
  }
};

// Every thread takes part, and gets the result of its kLanes neighbouring lanes.
template <int kLanes = kWarp, class T, class Combine = Add>
STUDENT_DEVICE T across_warp(T value, Combine combine = {}) {
#pragma unroll
  for (int step = kLanes / 2; step > 0; step /= 2) {
    value = combine(value, __shfl_xor_sync(kAllLanes, value, step));
  }
  return value;
}

template <class T, class Combine = Add>
STUDENT_DEVICE T across_block(T value, Combine combine = {}) {
  __shared__ T of_warp[kWarps];
  value = across_warp(value, combine);
  if (lane() == 0) of_warp[warp()] = value;
  __syncthreads();
  value = of_warp[0];
#pragma unroll
  for (int w = 1; w < kWarps; ++w) value = combine(value, of_warp[w]);
  __syncthreads();
  return value;
}

// A row goes to one warp, or if that would take many turns, to a whole block.
struct Teams {
  bool wide;

  template <class T>
  static Teams for_rows_of(int64_t width) {
    return Teams{width > 4 * kWarp * kPack<T>};
  }

  int64_t blocks(int64_t rows) const { return wide ? rows : ceil_div(rows, kWarps); }

  STUDENT_DEVICE int size() const { return wide ? kThreads : kWarp; }
  STUDENT_DEVICE int rank() const { return wide ? threadIdx.x : lane(); }
  STUDENT_DEVICE int64_t row(int64_t block) const { return wide ? block : block * kWarps + warp(); }
  STUDENT_DEVICE void sync() const { wide ? __syncthreads() : __syncwarp(); }

  template <class T, class Combine = Add>
  STUDENT_DEVICE T across(T value, Combine combine = {}) const {
    return wide ? across_block(value, combine) : across_warp(value, combine);
  }

  // Calls use(column, elements left) for this thread's packs of a row. They are always the same.
  template <class T, class Use>
  STUDENT_DEVICE void for_packs(int64_t width, Use use) const {
#pragma unroll 1
    for (int64_t column = rank() * kPack<T>; column < width; column += size() * kPack<T>) {
      use(column, int(at_most<int64_t>(width - column, kPack<T>)));
    }
  }

  template <class T, class Of>
  STUDENT_DEVICE T sum(int64_t width, Of term) const {
    T sum = 0;
    for_packs<T>(width, [&](int64_t column, int left) { sum += term(column, left); });
    return across(sum);
  }
};

}  // namespace student::cuda
