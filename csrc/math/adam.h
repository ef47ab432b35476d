// AdamW on the rows that a sparse gradient names, as `update` in student_ext/row_adam.py.
#pragma once

#include "math/elementary.h"

namespace student {

// Rows and Adam in student_ext/backends/interface.py.
template <class T>
struct RowAdam {
  int64_t height, width;  // of the parameter
  int64_t count;          // of the gradient's rows
  T *parameter, *exp_avg, *exp_avg_sq;
  float* step;
  const T* values;
  const int32_t* rows;
  const int64_t* order;
  const T* lr;
  // 1 - beta and ln beta come from the host's doubles, since a float near 1 would lose them.
  T rate1, rate2, log_beta1, log_beta2, eps, weight_decay;

  // Whether j is the first place of its row. The row's update then sums the places that follow.
  STUDENT_INLINE bool leads(int64_t j) const { return j == 0 || rows[j] != rows[j - 1]; }
};

// What all entries of one row share in an update.
template <class T>
struct RowUpdate {
  T rate1, rate2, eps, decay, step_size, unbias;

  // `step` counts this update too.
  STUDENT_INLINE RowUpdate(const RowAdam<T>& a, T step)
      : rate1(a.rate1),
        rate2(a.rate2),
        eps(a.eps),
        decay(1 - *a.lr * a.weight_decay),
        step_size(*a.lr / -expm1_(step * a.log_beta1)),
        unbias(1 / sqrt_(-expm1_(step * a.log_beta2))) {}

  STUDENT_INLINE void operator()(T grad, T& parameter, T& exp_avg, T& exp_avg_sq) const {
    exp_avg += rate1 * (grad - exp_avg);
    exp_avg_sq += rate2 * (grad * grad - exp_avg_sq);
    parameter = parameter * decay - step_size * exp_avg / (sqrt_(exp_avg_sq) * unbias + eps);
  }
};

}  // namespace student
