// The hardware's exp and log, for the loops over all rows and classes. All of them keep NaN.
#pragma once

#include "cuda/common/launch.cuh"

namespace student::cuda {

constexpr float kLn2 = 0.693147181f, kLog2E = 1.44269504f;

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

}  // namespace student::cuda
