// The tempered link, on top of the posterior P = softmax(z), where z includes ln(prior).
//
// With q = 1 / order, v = P^q, the lift prior^-q, the mass m = prior * lift and the bulk
// sum_k m_k v_k, the base loss sees ln p_k = v_k - bulk / lift_k - 1, and weighs order * lift_k.
// With g_k = w t * (the base loss's slope), the slope of the row's loss in ln P_k is
//
//   v_k (g_k lift_k - m_k sum_j g_j)
//
// and from there on it is the softmax link. In the rest, v = Row::root_gain * f^q.
#pragma once

#include "math/posterior.h"

namespace student {

template <class T>
STUDENT_INLINE T lift_from_mass(const Spec<T>& spec, T mass) {
  return exp_(log_(mass) * (spec.root / (spec.root - 1)));
}

// ln p of a column of the rest. `f_root` is f^q.
template <class T>
STUDENT_INLINE T tempered_log_p(const Row<T>& row, T f_root, T lift) {
  return at_most(row.root_gain * f_root - 1, T(0)) - row.bulk / lift;
}

// d(row's loss)/dz in a column of the rest that has no weight. `weighted_root` is m f^q.
template <class T>
STUDENT_INLINE T tempered_rest_grad(const Row<T>& row, T f, T weighted_root) {
  const T sum = row.coefficient[1] * f + row.root_coefficient * weighted_root;
  return f > row.lead_above ? row.lead_grad : sum;
}

// The weighted base loss of a slot, whose posterior is exp(log_posterior).
template <class T>
STUDENT_INLINE BaseLoss<T> tempered_loss(const Spec<T>& spec, const Row<T>& row, T log_posterior,
                                         T mass) {
  const T lift = lift_from_mass(spec, mass);
  const T log_p = expm1_(spec.root * log_posterior) - row.bulk / lift;
  const BaseLoss<T> base = base_loss<T>(spec.term, {log_p, -1, spec.a, spec.b});
  return {spec.order * lift * base.value, base.slope, 0};
}

// Turns the g, of the slots and in `dense`, into slopes in ln P.
template <class T>
STUDENT_INLINE void through_tempered_link(const Problem<T>& p, int64_t i, const Posterior<T>& at,
                                          DenseSums<T>& dense, Row<T>& row) {
  Slot<T>* slot = p.slot + i * p.slots;
  T all = dense.grad + dense.lead_grad;
  for (int j = 0; j < p.slots; ++j) all += slot[j].grad;
  for (int j = 0; j < p.slots; ++j) {
    if (slot[j].label < 0) continue;
    const T v = exp_(p.spec.root * (slot[j].logit - at.log_partition));
    slot[j].grad = v * (slot[j].grad * lift_from_mass(p.spec, slot[j].mass) - all * slot[j].mass);
  }
  row.root_coefficient = -all * row.root_gain;
  dense.grad = dense.grad_v + row.root_coefficient * at.rest.roots;
  const T at_top = row.root_coefficient * at.rest.top_mass;
  if (at.rest_leads) {
    dense.lead_grad *= row.root_gain * lift_from_mass(p.spec, at.rest.top_mass);
    dense.lead_grad += at_top;
  } else {
    dense.grad += at_top;
  }
}

}  // namespace student
