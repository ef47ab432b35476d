// A thread's running Sums of one row, and their meeting across lanes.
#pragma once

#include "cuda/common/fast.cuh"
#include "cuda/common/team.cuh"

namespace student::cuda {

// Takes the sums to a top that is at least theirs.
template <class T>
STUDENT_DEVICE void raise_top(Sums<T>& sums, T top, Link link) {
  if (!(top > sums.top)) return;
  const T ratio = fast_exp(sums.top - top);
  T factor = ratio;
#pragma unroll
  for (int j = 0; j < kMoments<T>; ++j, factor *= ratio) {
    if (j == 0 || link == Link::kBounded) sums.moment[j] = (sums.moment[j] + sums.ties) * factor;
  }
  sums.top = top;
  sums.ties = 0;
}

// Adds f^2 and up. The upper half are products of the lower half: one fused operation each.
template <class T>
STUDENT_DEVICE void add_higher_moments(Sums<T>& sums, T f) {
  constexpr int kHalf = kMoments<T> / 2;
  T raised[kHalf] = {f};
#pragma unroll
  for (int j = 1; j < kHalf; ++j) sums.moment[j] += raised[j] = raised[j - 1] * f;
#pragma unroll
  for (int j = 0; j < kHalf; ++j) sums.moment[kHalf + j] += raised[kHalf - 1] * raised[j];
}

// `top_two` is for JNPL.
template <class T>
STUDENT_DEVICE Sums<T> sums_across_warp(Sums<T> sums, Link link, bool top_two) {
  const T top = across_warp(sums.top, Max{});
  if (top_two) {
    const int64_t candidate = sums.top == top ? sums.top_class : INT64_MAX;
    sums.top_class = across_warp(candidate, Min{});
    sums.second = across_warp(candidate == sums.top_class ? sums.second : sums.top, Max{});
  }
  raise_top(sums, top, link);
  sums.ties = across_warp(sums.ties);
  sums.z_sum = across_warp(sums.z_sum);
#pragma unroll
  for (int j = 0; j < kMoments<T>; ++j) {
    if (j == 0 || link == Link::kBounded) sums.moment[j] = across_warp(sums.moment[j]);
  }
  return sums;
}

}  // namespace student::cuda
