// The B x K work, from cosines to densities: one thread, one row, one pack of classes.
#pragma once

#include "cuda/staged/sums.cuh"
#include "math/rows.h"

namespace student::cuda {

template <class T>
STUDENT_DEVICE Pack<T> read_products(const Chunk& chunk, int64_t i, int column) {
  return read_aligned(wide_at<T>(chunk.cosines, i, column), int(chunk.width) - column);
}

// One pack of a chunk's classes. Past its end the terms are zero.
template <class T>
struct Columns {
  int column, left;
  int64_t first;  // among the classes held here
  Pack<T> peak, power, inv_dof;

  STUDENT_DEVICE Columns(const Problem<T>& p, const Chunk& chunk, int column)
      : column(column), left(int(chunk.width) - column), first(chunk.first + column) {
    const auto read_terms = [&](int count) {
      peak = read_aligned(p.peak + first, count);
      power = read_aligned(p.power + first, count);
      inv_dof = read_aligned(p.inv_dof + first, count);
    };
    left >= kPack<T> ? read_terms(kPack<T>) : read_terms(left);  // one branch for all three
  }

  STUDENT_DEVICE Pack<T> times_to_cosine(const Problem<T>& p, Pack<T> values) const {
    if (p.copies_means()) return values;
    const Pack<T> inv_norm = read_aligned(p.inv_norm + first, left);
    STUDENT_EACH(T, e) values[e] *= inv_norm[e];
    return values;
  }

  // The element that holds this class, or -1.
  STUDENT_DEVICE int element_of(const Problem<T>& p, int64_t label) const {
    const uint64_t e = label - (p.offset + first);
    return e < kPack<T> ? int(e) : -1;
  }
};

// The usual case, with t = 0 outside the slots, has leaner kernels: those without kGeneral.
// Doubles do without them, which shortens the build.
template <class T>
constexpr bool kAlwaysGeneral = sizeof(T) == 8;

template <class T, bool kGeneral>
struct Cells {
  unsigned rest;  // a bit for each element
  Pack<T> target, distance, rate, log1p_u;
  Pack<T> z;

  STUDENT_DEVICE Cells(const Problem<T>& p, const Columns<T>& columns, int64_t i,
                       const Pack<T>& products) {
    rest = (1u << at_most(columns.left, kPack<T>)) - 1;
#pragma unroll 1
    for (int j = 0; j < p.slots; ++j) {
      const int e = columns.element_of(p, p.slot[i * p.slots + j].label);
      if (e >= 0) rest &= ~(1u << e);
    }
    if constexpr (kGeneral) {
      target =
          p.dense.data ? load_target<T>(p.dense, i, columns.first, columns.left) : filled(T(0));
      STUDENT_EACH(T, e) target[e] = p.smoothed(target[e]);
    }
    const Pack<T> cosines = columns.times_to_cosine(p, products);
    STUDENT_EACH(T, e) {
      // Rounding can make d negative. Its size is then no worse than 0, and costs no instruction.
      distance[e] = fabs(p.spec.scale - p.spec.scale * cosines[e]);
      rate[e] = columns.inv_dof[e];
      if constexpr (kGeneral) rate[e] *= 1 + p.spec.margin * target[e];
      log1p_u[e] = fast_log1p(distance[e] * rate[e]);
      z[e] = columns.peak[e] - columns.power[e] * log1p_u[e];
    }
    z = in_rest_or(kOutside<T>, z);
  }

  STUDENT_DEVICE Pack<T> in_rest_or(T otherwise, Pack<T> values) const {
    if (rest == (1u << kPack<T>)-1) return values;
    STUDENT_EACH(T, e) values[e] = in_rest(e) ? values[e] : otherwise;
    return values;
  }

  STUDENT_DEVICE bool in_rest(int e) const { return rest & (1u << e); }

  STUDENT_DEVICE Pack<T> densities(T top) const {
    Pack<T> f;
    STUDENT_EACH(T, e) f[e] = fast_exp(z[e] - top);
    return f;
  }
};

// Calls use(e, w t, base loss, own slope) for every element. Those outside the rest get no weight.
template <class T, class Use>
STUDENT_DEVICE void for_weighted(const Problem<T>& p, const Row<T>& row, const Columns<T>& columns,
                                 const Cells<T, true>& cells, const Pack<T>& f, Use use) {
  Pack<T> weight = cells.target;
  if (p.spec.term == Term::kConfidence) {
    STUDENT_EACH(T, e) weight[e] = confidence_weight(p, row, cells.z[e]);
  } else if (p.class_weight) {
    const Pack<T> w = read<T>(p.class_weight + columns.first, columns.left);
    STUDENT_EACH(T, e) weight[e] = weight[e] == 0 ? T(0) : weight[e] * w[e];
  }
  if (p.tempered()) {
    const Pack<T> lift = read_aligned(p.lift + columns.first, columns.left);
    STUDENT_EACH(T, e) weight[e] *= lift[e];
  }
  Pack<T> log_p, own;
  STUDENT_EACH(T, e) {
    log_p[e] = rest_log_p(p.bounded(), row, cells.z[e], f[e]);
    own[e] = own_slope(p.bounded(), row, f[e]);
  }
  log_p = cells.in_rest_or(-1, log_p);
  weight = cells.in_rest_or(0, weight);

  // This is `tempered` of math/bases.h, taken apart so that each base loss is compiled only once.
  Pack<T> chain = filled(T(1));
  if (p.tempered()) {
    const T q = p.spec.robustness;
    STUDENT_EACH(T, e) {
      chain[e] = fast_exp(q * log_p[e]);
      log_p[e] = expm1_(q * log_p[e]) * (1 / q);
    }
  }
  with_base(p.spec.term, [&](auto base) {
    STUDENT_EACH(T, e) {
      const BaseLoss<T> loss = base(BaseInput<T>{log_p[e], row.sum_log_p, p.spec.a, p.spec.b});
      const T spread = p.tempered() ? T(0) : loss.spread;
      use(e, weight[e], BaseLoss<T>{loss.value, loss.slope * chain[e], spread}, own[e]);
    }
  });
}

}  // namespace student::cuda
