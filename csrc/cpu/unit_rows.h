// The unit features, with all the digits of the accumulator T.
#pragma once

#include "cpu/vectors.h"

namespace student::cpu {

template <class T>
class UnitRows {
 public:
  explicit UnitRows(const Problem<T>& p)
      : p_(p), features_(p.features, p.dim), units_(p.unit_features, p.dim) {}

  // A function of c that computes entry c of row i, keeps it and returns it.
  auto entries(int64_t i) {
    const T *x = features_.read(i), centre = p_.row[i].centre, inv_norm = p_.row[i].inv_norm;
    T* unit = units_.blank(i);
    return [=](int64_t c) { return unit[c] = (x[c] - centre) * inv_norm; };
  }

  void compute(int64_t i) {
    const auto entry = entries(i);
    STUDENT_SIMD for (int64_t c = 0; c < p_.dim; ++c) entry(c);
  }

  // Stores the computed row for the products.
  void commit(int64_t i) { units_.commit(i); }

  // A row that was rounded for the products is computed again.
  const T* read(int64_t i) {
    if (p_.unit_features.dtype != kDtype<T>) compute(i);
    return units_.blank(i);
  }

 private:
  const Problem<T>& p_;
  RowBuffer<T> features_, units_;
};

}  // namespace student::cpu
