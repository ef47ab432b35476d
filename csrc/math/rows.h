// From a row's sums to its loss and to the coefficients of its gradient.
//
// With logits l (v under the bounded link, else z), g_k = d(loss)/d(ln p_k) through column
// k's own term, E = d(loss)/d(sum ln p) and R = sum_k g_k + K E:
//
//   dl_k = g_k + E - R p_k        softmax:  dz_k = dl_k
//                                 bounded:  dz_k = v_k (dl_k - v_k V),  V = sum_j v_j dl_j
//
// In the rest, dz less its g is a polynomial in f. Both formulas cancel in a column that holds
// nearly all the density. Such a column *leads*: as the dz sum to zero, it gets minus the others.
#pragma once

#include "math/posterior.h"

namespace student {

// w t for a column of the rest. Term::kConfidence derives it from p_k / p_y instead.
template <class T>
STUDENT_INLINE T confidence_weight(const Problem<T>& p, const Row<T>& row, T z) {
  return at_least(p.spec.a - exp_(at_most(z - row.label_z, T(0))), T(0)) * (1 / T(p.total));
}

// What carries a column's own g into its dz.
template <class T>
STUDENT_INLINE T own_slope(bool bounded, const Row<T>& row, T f) {
  return bounded ? row.gain * f : T(1);
}

template <class T>
STUDENT_INLINE T rest_log_p(bool bounded, const Row<T>& row, T z, T f) {
  return (bounded ? row.gain * f : z - row.top) - row.log_norm;
}

// d(row's loss)/dz in a column of the rest. `own` is g * own_slope. JNPL's boost comes on top.
template <class T>
STUDENT_INLINE T rest_grad(const Row<T>& row, T f, T own) {
  T sum = row.coefficient[kMoments<T>];
  for (int j = kMoments<T> - 1; j >= 0; --j) sum = sum * f + row.coefficient[j];
  return f > row.lead_above ? row.lead_grad : sum + own;
}

// Adds JNPL's negative term for its drawn class, times the row's whole weight.
template <class T>
STUDENT_INLINE void add_drawn_negative(Slot<T>& slot, const Posterior<T>& at, T weight,
                                       Row<T>& row) {
  const BaseInput<T> drawn{slot.logit - at.log_partition, 0, 0, 0};
  const T miss = at_least(drawn.miss(), T(1e-30));
  row.loss -= weight * miss * (miss > T(0.5) ? log1p_(-drawn.p()) : log_(miss));
  slot.grad += weight * drawn.p();
}

// Adds JNPL's positive term likewise. Returns the g of the top column when that is in the rest.
template <class T>
STUDENT_INLINE T add_positive(const Problem<T>& p, int64_t i, const Posterior<T>& at, T weight,
                              Row<T>& row) {
  Slot<T>* slot = p.slot + i * p.slots;
  T second = at.lead_slot < 0 ? at.rest.second : at.rest.top;
  for (int j = 0; j < p.slots; ++j) {
    if (slot[j].label >= 0 && j != at.lead_slot) second = at_least(second, slot[j].z);
  }
  const T log_p = at.top_logit() - at.log_partition, p1 = exp_(log_p);
  const bool alone = at.logit(second) - at.log_partition < -log_(T(p.total));
  if (!(alone && T(p.uniforms[2 * i + 1]) < p1)) return 0;
  const T p2 = p1 * p1, p4 = p2 * p2;
  const T g = -weight * p.spec.a * (1 + p1) * (1 + p2) * (1 + p4) * (1 + p4 * p4);
  row.loss += g * log_p;
  if (at.lead_slot < 0) return g;
  slot[at.lead_slot].grad += g;
  return 0;
}

// Turns the g, of the slots and in `dense`, into dz: the formulas at the head of this file.
template <class T>
STUDENT_INLINE void differentiate_row(const Problem<T>& p, int64_t i, const Posterior<T>& at,
                                      const DenseSums<T>& dense, Row<T>& row) {
  Slot<T>* slot = p.slot + i * p.slots;
  const T e = dense.spread;
  T r = dense.grad + dense.lead_grad + T(p.total) * e;
  for (int j = 0; j < p.slots; ++j) r += slot[j].grad;
  for (int j = 0; j < p.slots; ++j) {
    if (slot[j].label >= 0) slot[j].grad += e - r * exp_(slot[j].logit - at.log_partition);
  }

  T others;  // the sum of dz outside the leading column
  if (at.bounded) {
    const T pull = r / at.partition;  // R p = pull * Q(v)
    T in_rest = dense.grad_v + e * at.rest.moment[0], factor = row.gain;
    STUDENT_CPU_UNROLL for (int j = 0; j < kMoments<T>; ++j) {
      in_rest -= pull * exp_coefficient<T>(j) * at.rest.moment[j];
      row.coefficient[j + 1] = -pull * exp_coefficient<T>(j) * factor;
      factor *= without_tiny(row.gain);
    }
    T v_sum = in_rest;
    if (at.rest_leads) v_sum += row.gain * (dense.lead_grad + e - pull * exp_(row.gain));
    for (int j = 0; j < p.slots; ++j) {
      if (slot[j].label >= 0) v_sum += slot[j].logit * slot[j].grad;
    }
    for (int j = 0; j < p.slots; ++j) {
      const T v = slot[j].label < 0 ? T(0) : slot[j].logit;
      slot[j].grad = v * (slot[j].grad - v * v_sum);
    }
    row.coefficient[1] += e * row.gain;
    row.coefficient[2] -= v_sum * row.gain * row.gain;
    others = in_rest - v_sum * at.rest.moment[1];
  } else {
    row.coefficient[0] = e;
    row.coefficient[1] = -r * row.gain;
    others = dense.grad + at.rest_count * e - r * at.rest.moment[0];
  }
  for (int j = 0; j < p.slots; ++j) others += j == at.lead_slot ? T(-0.0) : slot[j].grad;
  for (int j = 0; j < p.slots; ++j) slot[j].grad = j == at.lead_slot ? -others : slot[j].grad;
  if (at.rest_leads) row.lead_grad = -others;

  row.bound = magnitude(row.lead_grad) + magnitude(row.boost) + dense.largest;
  STUDENT_CPU_UNROLL for (int j = 0; j <= kMoments<T>; ++j) {
    row.bound += magnitude(row.coefficient[j]);
  }
}

// The last step of the forward pass for a counted row. `dense` is zero without a second sweep.
// cpu/close.cpp lists the fields that it reads and writes.
template <class T>
STUDENT_INLINE void close_row(const Problem<T>& p, int64_t i, const Sums<T>& rest,
                              DenseSums<T> dense, Row<T>& row) {
  Posterior<T> at = settle_row(p, i, rest, row);  // GCC would keep a const one in memory
  row.loss = dense.loss;
  row.boost_class = -1;
  if (p.spec.term == Term::kBest) row.loss = row.top + row.log_norm;
  if (p.spec.term == Term::kRank || p.spec.term == Term::kBest) return;

  Slot<T>* slot = p.slot + i * p.slots;
  for (int j = 0; j < p.slots; ++j) {
    if (slot[j].label < 0) continue;
    const T weight = p.spec.term == Term::kConfidence ? T(0) : slot[j].weight;
    const T log_p = slot[j].logit - at.log_partition;
    const BaseLoss<T> base =
        base_loss<T>(p.spec.term, {log_p, row.sum_log_p, p.spec.a, p.spec.b}, p.spec.robustness);
    row.loss += weight * (base.value + p.spec.center_weight * slot[j].distance);
    slot[j].grad = weight * base.slope;
    dense.spread += weight * base.spread;
    dense.weight += weight;
  }
  if (p.draws()) add_drawn_negative(slot[row.drawn], at, dense.weight, row);
  const T top_grad = p.spec.term == Term::kJNPL ? add_positive(p, i, at, dense.weight, row) : T(0);
  if (at.rest_leads) {
    dense.lead_grad += top_grad;
  } else if (top_grad != 0) {
    row.boost_class = rest.top_class;
    row.boost = top_grad * own_slope(at.bounded, row, T(1));
    dense.grad += top_grad;
    dense.grad_v += row.boost;
  }
  differentiate_row(p, i, at, dense, row);
}

template <class T>
STUDENT_INLINE T reduction_factor(Reduction reduction, T shares) {
  if (reduction != Reduction::kMean) return 1;
  return shares == 0 ? T(0) : 1 / shares;
}

}  // namespace student
