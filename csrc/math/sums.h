// What a sweep over some of a row's columns leaves behind. Sums merge across tiles and ranks.
#pragma once

#include "math/elementary.h"

namespace student {

template <class T>
constexpr T kLowest = T(-1e30);  // finite, so that the difference of two is not NaN

// The first sweep, over the columns that are not slots, with f = exp(z - top).
template <class T>
struct Sums {
  int64_t top_class;  // the lowest class with z = top; kept for JNPL only
  T top;              // max z
  T second;           // the next z, which equals top on a tie; kept for JNPL only
  T ties;             // how many columns have z = top
  T z_sum;
  // sum of f^(j + 1) over the columns below the top. Beside a 1 they would lose their digits.
  T moment[kMoments<T>];
};

template <class T>
STUDENT_INLINE Sums<T> empty_sums() {
  return {0, kLowest<T>, kLowest<T>, 0, 0, {}};
}

// Higher powers of a tiny f add nothing, and would be denormal, which is slow on a CPU.
template <class T>
STUDENT_INLINE T without_tiny(T f) {
  return f < T(sizeof(T) == 8 ? 1e-25 : 1e-6) ? T(0) : f;
}

template <class T>
STUDENT_INLINE Sums<T> merge(const Sums<T>& a, const Sums<T>& b) {
  const bool tie = a.top == b.top, b_wins = b.top > a.top;
  Sums<T> high = b_wins ? b : a;
  const Sums<T> low = b_wins ? a : b;
  if (tie && low.top_class < high.top_class) high.top_class = low.top_class;
  high.second = at_least(high.second, low.top);
  high.z_sum += low.z_sum;
  high.ties += tie ? low.ties : 0;
  const T ratio = exp_(low.top - high.top), below = tie ? 0 : low.ties;
  T factor = ratio;
  for (int j = 0; j < kMoments<T>; ++j) {
    high.moment[j] += (low.moment[j] + below) * factor;
    factor *= without_tiny(ratio);
  }
  return high;
}

// The second sweep, for targets that put weight on columns outside the slots. With c = w t, and
// g = c * (the base loss's slope):
template <class T>
struct DenseSums {
  T loss;       // sum of c (base + center_weight d); for Term::kRank, the count
  T weight;     // sum of c
  T spread;     // sum of c * (the base loss's spread)
  T grad;       // sum of g, without the leading column
  T grad_v;     // sum of g * own_slope, likewise
  T lead_grad;  // g of the leading column
  T largest;    // max of |g * own_slope| + center_weight |c|, to scale fp16 tiles
};

template <class T>
STUDENT_INLINE DenseSums<T> merge(const DenseSums<T>& a, const DenseSums<T>& b) {
  return {a.loss + b.loss,
          a.weight + b.weight,
          a.spread + b.spread,
          a.grad + b.grad,
          a.grad_v + b.grad_v,
          a.lead_grad + b.lead_grad,
          at_least(a.largest, b.largest)};
}

}  // namespace student
