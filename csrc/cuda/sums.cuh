// A thread's running Sums of one row, and their meeting across lanes.
#pragma once

#include "cuda/team.cuh"

namespace student::cuda {

// The hardware's exp and log, for the loops over all cells. Both keep NaN.
STUDENT_DEVICE float fast_exp(float x) { return __expf(x); }
STUDENT_DEVICE double fast_exp(double x) { return exp(x); }
STUDENT_DEVICE float fast_log(float x) { return __logf(x); }
STUDENT_DEVICE double fast_log(double x) { return log(x); }

// For u >= 0. Near 1 the hardware's log has an absolute error, which a large n would multiply.
STUDENT_DEVICE float fast_log1p(float u) {
  const float fit = -0.499999741f + u * (0.333266855f + u * (-0.247292949f + u * 0.163764525f));
  const float small = u + u * u * fit, large = fast_log(1 + u);
  return u < 0.125f ? small : large;
}
STUDENT_DEVICE double fast_log1p(double u) { return log1p(u); }

// The z of a column outside the rest: lower than any row's top.
template <class T>
constexpr T kOutside = 2 * kLowest<T>;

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

// Calls `use` with each field that this link adds up, of all the given Sums.
template <class Use, class T, class... Others>
STUDENT_DEVICE void for_each_sum(Link link, Use use, Sums<T>& sums, const Others&... others) {
  use(sums.ties, others.ties...);
  use(sums.moment[0], others.moment[0]...);
  if (link == Link::kBounded) {
#pragma unroll
    for (int j = 1; j < kMoments<T>; ++j) use(sums.moment[j], others.moment[j]...);
  } else {
    use(sums.z_sum, others.z_sum...);
  }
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
  for_each_sum(link, [](T& sum) { sum = across_warp(sum); }, sums);
  return sums;
}

}  // namespace student::cuda
