// The distance from a row to one mean in full precision, for the classes that matter most.
#pragma once

#include "cuda/common/team.cuh"

namespace student::cuda {

// `centre` and `inv_norm` are those of row i, and `norm` is that of mean k.
template <class T>
STUDENT_DEVICE T exact_distance(const Problem<T>& p, Teams team, int64_t i, T centre, T inv_norm,
                                int64_t k, MeanNorm<T> norm) {
  const T square = team.sum<T>(p.dim, [&](int64_t column, int left) {
    Pack<T> difference = load_centred(p.features, i, column, left, centre, inv_norm);
    const Pack<T> mean = load_unit(p.means, k, column, left, norm.inv_norm);
    STUDENT_EACH(T, e) difference[e] -= mean[e];
    return dot(difference, difference);
  });
  return distance_from_difference(square, inv_norm, norm.deficit, p.spec.scale);
}

}  // namespace student::cuda
