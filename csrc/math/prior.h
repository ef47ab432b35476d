// The tempered form's class prior, as in student_ext/loss/tempered.py.
#pragma once

#include "math/elementary.h"

namespace student {

// `tally` holds the count of each of the classes, and then their sum.
template <class T>
STUDENT_INLINE T prior_from_tally(const double* tally, int64_t k, int64_t classes) {
  constexpr T kEven = T(0.01);
  return (1 - kEven) * (T(tally[k]) + 1) / (T(tally[classes]) + T(classes)) + kEven / T(classes);
}

}  // namespace student
