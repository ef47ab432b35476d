// Reductions in a fixed order, and the threads that share one row of a matrix.
#pragma once

#include "cuda/common/packs.cuh"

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

// A row goes to as many lanes of a warp as it has packs, or if a warp would need many turns, to a
// whole block.
struct Teams {
  int bits;  // a team has 2^bits threads

  static constexpr int kOfWarp = 5, kOfBlock = 8;
  static_assert(1 << kOfWarp == kWarp && 1 << kOfBlock == kThreads);

  template <class T>
  static Teams for_rows_of(int64_t width) {
    if (width > 4 * kWarp * kPack<T>) return {kOfBlock};
    int bits = 0;
    while (bits < kOfWarp && kPack<T> << bits < width) ++bits;
    return {bits};
  }

  STUDENT_DEVICE static Teams of_warps() { return {kOfWarp}; }

  int64_t blocks(int64_t rows) const { return ceil_div(rows, kThreads >> bits); }

  STUDENT_DEVICE int size() const { return 1 << bits; }
  STUDENT_DEVICE int rank() const { return threadIdx.x & (size() - 1); }
  STUDENT_DEVICE int64_t row(int64_t block) const { return thread_index(block) >> bits; }
  STUDENT_DEVICE unsigned lanes() const {
    return kAllLanes >> (kWarp - size()) << (lane() - rank());
  }
  STUDENT_DEVICE void sync() const { bits == kOfBlock ? __syncthreads() : __syncwarp(lanes()); }

  template <class T, class Combine = Add>
  STUDENT_DEVICE T across(T value, Combine combine = {}) const {
    if (bits == kOfBlock) return across_block(value, combine);
#pragma unroll 1
    for (int step = size() / 2; step > 0; step /= 2) {
      value = combine(value, __shfl_xor_sync(lanes(), value, step));
    }
    return value;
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
