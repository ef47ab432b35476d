// The Student log-density z = peak - power * log1p(u), u = d (1 + margin t) / n, and its slopes.
#pragma once

#include "math/elementary.h"

namespace student {

// log1p(u) - w for w = u / (1 + u). It is of the order of u^2, so a small w takes the series.
template <class T>
STUDENT_INLINE T log1p_excess(T log1p_u, T w) {
  const T series = w * w * (T(1) / 2 + w * (T(1) / 3 + w * (T(1) / 4 + w * (T(1) / 5))));
  return w < T(sizeof(T) == 8 ? 1.0 / 4096 : 1.0 / 32) ? series : log1p_u - w;
}

template <class T>
struct ValueAndSlope {
  T value, slope;
};

// The terms of Stirling's series for lgamma that fall with x; good to 1e-14 from x = 8 up.
template <class T>
STUDENT_INLINE ValueAndSlope<T> stirling_tail(T x) {
  constexpr T c[] = {T(1) / 12,    T(-1) / 360, T(1) / 1260,
                     T(-1) / 1680, T(1) / 1188, T(-691) / 360360};
  const T inverse = 1 / x, square = inverse * inverse;
  T value = 0, slope = 0;
  for (int j = 5; j >= 0; --j) {
    value = value * square + c[j];
    slope = slope * square - (2 * j + 1) * c[j];
  }
  return {value * inverse, slope * square};
}

// lgamma(x + delta) - lgamma(x) - delta ln x at x = n / 2, delta = L / 2, and its slope in n: the
// log-density at d = 0, less a constant that no loss sees. The lgammas themselves would cancel.
template <class T>
STUDENT_INLINE ValueAndSlope<T> log_peak(T n, T delta) {
  constexpr int kShift = 8;
  const T x = n / 2, shifted = x + kShift;
  const T step = delta / shifted, w = delta / (shifted + delta), log_step = log1p_(step);
  const ValueAndSlope<T> high = stirling_tail(shifted + delta), low = stirling_tail(shifted);
  T value = (shifted + delta - T(0.5)) * log_step - delta + (high.value - low.value);
  T slope = log1p_excess(log_step, w) - step * w + w / (2 * shifted) + (high.slope - low.slope);

  T growth = 0;  // prod_i (1 + delta / (x + i)) - 1
  for (int i = 0; i < kShift; ++i) {
    const T ratio = delta / (x + i);
    growth += ratio + growth * ratio;
    slope += ratio / (x + i + delta);
  }
  value += delta * log1p_(kShift / x) - log1p_(growth);
  slope -= delta * kShift / (x * shifted);
  return {value, slope / 2};
}

// The kernels' z is the logit: Spec::order times the log-density, plus ln(prior).
template <class T>
struct ClassTerms {
  T peak;   // order * log_peak + ln(prior)
  T power;  // order * (n + L) / 2
  T inv_dof;
  T peak_slope;  // of log_peak
  T lift;        // prior^-q, which multiplies the class's weight
};

template <class T>
struct Density {
  T rate;  // u / d
  T u, log1p_u, z;
};

// `stretch` is 1 + margin * t.
template <class T>
STUDENT_INLINE Density<T> density(ClassTerms<T> c, T d, T stretch) {
  const T rate = stretch * c.inv_dof, u = d * rate, log1p_u = log1p_(u);
  return {rate, u, log1p_u, c.peak - c.power * log1p_u};
}

template <class T>
struct Slopes {
  T distance, dof;  // dz/dd, and dz/dn over Spec::order
};

template <class T>
STUDENT_INLINE Slopes<T> slopes(ClassTerms<T> c, Density<T> at, T delta) {
  const T inverse = 1 / (1 + at.u), w = at.u * inverse;
  return {-c.power * at.rate * inverse,
          c.peak_slope - T(0.5) * log1p_excess(at.log1p_u, w) + delta * c.inv_dof * w};
}

template <class T>
STUDENT_INLINE T distance_from_cosine(T cos, T scale) {
  return at_least(scale - scale * cos, T(0));
}

// Whether a sum of squares has kept its digits.
template <class T>
STUDENT_INLINE bool is_safe_square(T square) {
  return square > T(sizeof(T) == 8 ? 1e-290 : 1e-30) && square < T(INFINITY);
}

// 1 / |row|, and 0 for a zero row, which then has cos = 0 and no gradient.
template <class T>
STUDENT_INLINE T inverse_norm(T square) {
  return square == 0 ? T(0) : 1 / sqrt_(square);
}

// What normalises a mean: mu = inv_norm * mean.
template <class T>
struct MeanNorm {
  T inv_norm;
  T deficit;  // 1 - |mu|^2. It is above 0 for a short or zero mean, whose gradient is not projected
};

// `inv_length` is 1 / |mean|, or 0 for a zero mean.
template <class T>
STUDENT_INLINE MeanNorm<T> mean_norm(T inv_length, T shortest) {
  if (inv_length == 0) return {shortest == 0 ? T(0) : 1 / shortest, 1};
  if (!(inv_length * shortest > 1)) return {inv_length, 0};
  const T length = 1 / (inv_length * shortest);
  return {1 / shortest, 1 - length * length};
}

// d from |x - mu|^2 of the normalised rows: exact near cos = 1, where 1 - cos is not.
template <class T>
STUDENT_INLINE T distance_from_difference(T square, T row_inv_norm, T mean_deficit, T scale) {
  return scale / 2 * (square + T(row_inv_norm == 0) + mean_deficit);
}

}  // namespace student
