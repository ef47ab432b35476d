// From a row's sums to its loss and to the coefficients of its gradient.
//
// With logits l (v in the bounded form, z in the paper's), g_k = d(loss)/d(ln p_k) through column
// k's own term, E = d(loss)/d(sum ln p) and R = sum_k g_k + K E:
//
//   dl_k = g_k + E - R p_k        paper:    dz_k = dl_k
//                                 bounded:  dz_k = v_k (dl_k - v_k V),  V = sum_j v_j dl_j
//
// In the rest, dz less its g is a polynomial in f. Both formulas cancel in a column that holds
// nearly all the density. Such a column *leads*: as the dz sum to zero, it gets minus the others.
#pragma once

#include "problem.h"

namespace student {

// w t for a column of the rest. Term::kConfidence derives it from p_k / p_y instead.
template <class T>
STUDENT_INLINE T confidence_weight(const Problem<T>& p, const Row<T>& row, T z) {
  return at_least(p.spec.a - exp_(at_most(z - row.label_z, T(0))), T(0)) * (1 / T(p.total));
}

// d(ln p_k)/d(z_k) with the normalisers held still: what carries a column's own g into its dz.
template <class T>
STUDENT_INLINE T own_slope(bool bounded, const Row<T>& row, T f) {
  return bounded ? row.gain * f : T(1);
}

template <class T>
STUDENT_INLINE T rest_log_p(bool bounded, const Row<T>& row, T z, T f) {
  return (bounded ? row.gain * f : z - row.top) - row.log_norm;
}

// d(row's loss)/dz in a column of the rest. `own` is g * own_slope; JNPL's boost comes on top.
template <class T>
STUDENT_INLINE T rest_grad(const Row<T>& row, T f, T own) {
  T sum = row.coefficient[kPowers<T>];
  for (int j = kPowers<T> - 1; j >= 0; --j) sum = sum * f + row.coefficient[j];
  return f > row.lead_above ? row.lead_grad : sum + own;
}

template <class Record>
STUDENT_INLINE const Record* of_rank(const Record* first, int rank, int64_t stride) {
  return reinterpret_cast<const Record*>(reinterpret_cast<const char*>(first) + rank * stride);
}

// Row i's record, merged over all parts of all ranks in a fixed order.
template <class T, class Record>
STUDENT_INLINE Record merged(const Problem<T>& p, const Record* first, int64_t i) {
  Record sum = first[i];
  for (int rank = 0; rank < p.ranks; ++rank) {
    const Record* records = of_rank(first, rank, p.peer_stride);
    for (int part = rank == 0; part < p.parts; ++part) {
      sum = merge(sum, records[part * p.batch + i]);
    }
  }
  return sum;
}

template <class T>
struct Posterior {
  bool bounded;
  Sums<T> rest;   // without the leading column, ties included, in powers of v (or of p)
  T rest_count;   // how many columns that is
  T top;          // max z of the whole row
  int lead_slot;  // -1 if no slot leads
  bool rest_leads;
  T norm, total, log_total;  // total, the sum of exp(v), is for the bounded form

  STUDENT_INLINE T logit(T z) const { return bounded ? exp_(z - top) * norm : z - top; }
  STUDENT_INLINE T top_logit() const { return bounded ? norm : T(0); }
};

// Completes row i's slots and the posterior's fields of `row`, given the merged first sweep.
template <class T>
STUDENT_INLINE Posterior<T> settle_row(const Problem<T>& p, int64_t i, const Sums<T>& rest,
                                       Row<T>& row) {
  Slot<T>* slot = p.slot + i * p.slots;
  Posterior<T> at{p.spec.bounded, rest, T(p.total), rest.top, -1, false, 1, 1, 0};
  for (int j = 0; j < p.slots; ++j) {
    if (slot[j].label < 0) continue;
    Found<T> found{0, 0, 0};
    for (int rank = 0; rank < p.ranks; ++rank) {
      const Found<T> part = of_rank(p.peers.found, rank, p.peer_stride)[i * p.slots + j];
      found = {found.distance + part.distance, found.z + part.z,
               found.class_weight + part.class_weight};
    }
    slot[j].distance = found.distance;
    slot[j].z = found.z;
    slot[j].weight = found.class_weight * slot[j].target;
    if (j == 0) row.label_z = found.z;
    if (j == 0) row.share = found.class_weight;
    at.rest_count -= 1;
    if (found.z >= at.top) {
      at.top = found.z;
      at.lead_slot = j;
    }
  }
  if (!p.labels || p.weights) row.share = 1;

  // The backward pass knows a leader of the rest by its f, so the runner-up must be far behind.
  at.rest_leads = at.lead_slot < 0 && rest.ties == 1 && rest.power[1] < T(1) / 16;
  row.lead_above = at.rest_leads ? T(0.5) : T(3e38);
  row.top = rest.top;

  // The sum of f^2 (of f, in the paper form), less the 1 that the top column brings.
  const T ratio = at.lead_slot < 0 ? T(1) : exp_(rest.top - at.top);
  const T ties = rest.ties - T(at.lead_slot < 0);
  T excess = at.bounded ? (rest.power[1] + ties) * ratio * ratio : (rest.power[0] + ties) * ratio;
  for (int j = 0; j < p.slots; ++j) {
    if (slot[j].label < 0 || j == at.lead_slot) continue;
    excess += exp_((at.bounded ? 2 : 1) * (slot[j].z - at.top));
  }
  at.norm = 1 / (at.bounded ? sqrt_(1 + excess) : 1 + excess);
  row.gain = ratio * at.norm;

  const T kept_ties = at.rest_leads ? 0 : rest.ties;
  T factor = row.gain, grown = 0;  // grown: the sum of expm1(v), from the integral of Q
  for (int j = 0; j < kPowers<T>; ++j) {
    at.rest.power[j] = (rest.power[j] + kept_ties) * factor;
    grown += exp_coefficient<T>(j) * (T(1) / (j + 1)) * (rest.power[j] + rest.ties) * factor;
    factor *= without_tiny(row.gain);
  }
  T logits =
      at.bounded ? (rest.power[0] + rest.ties) * row.gain : rest.z_sum - at.rest_count * at.top;
  for (int j = 0; j < p.slots; ++j) {
    if (slot[j].label < 0) continue;
    const T logit = slot[j].logit = j == at.lead_slot ? at.top_logit() : at.logit(slot[j].z);
    logits += logit;
    if (at.bounded) grown += expm1_(logit);
  }
  at.rest_count -= T(at.rest_leads);
  at.total = T(p.total) + grown;
  at.log_total = at.bounded ? log_(at.total) : log1p_(excess);
  row.log_norm = at.bounded ? at.log_total : at.log_total + (at.top - rest.top);
  row.sum_log_p = logits - T(p.total) * at.log_total;
  return at;
}

// Adds JNPL's two terms, times the row's whole weight, to the loss and to the slots' g. Returns
// the g of the top column when that is in the rest.
template <class T>
STUDENT_INLINE T add_jnpl(const Problem<T>& p, int64_t i, const Posterior<T>& at, T mass,
                          Row<T>& row) {
  Slot<T>* slot = p.slot + i * p.slots;
  const BaseInput<T> drawn{slot[row.drawn].logit - at.log_total, 0, 0, 0};
  const T rest = at_least(drawn.rest(), T(1e-30));
  row.loss -= mass * rest * (rest > T(0.5) ? log1p_(-drawn.p()) : log_(rest));
  slot[row.drawn].grad += mass * drawn.p();

  T second = at.lead_slot < 0 ? at.rest.second : at.rest.top;
  for (int j = 0; j < p.slots; ++j) {
    if (slot[j].label >= 0 && j != at.lead_slot) second = at_least(second, slot[j].z);
  }
  const T log_p = at.top_logit() - at.log_total, p1 = exp_(log_p);
  const bool alone = at.logit(second) - at.log_total < -log_(T(p.total));
  if (!(alone && T(p.uniforms[2 * i + 1]) < p1)) return 0;
  const T p2 = p1 * p1, p4 = p2 * p2;
  const T g = -mass * p.spec.a * (1 + p1) * (1 + p2) * (1 + p4) * (1 + p4 * p4);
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
    if (slot[j].label >= 0) slot[j].grad += e - r * exp_(slot[j].logit - at.log_total);
  }

  T others;  // the sum of dz outside the leading column
  if (at.bounded) {
    const T pull = r / at.total;  // R p = pull * Q(v)
    T in_rest = dense.grad_v + e * at.rest.power[0], factor = row.gain;
    for (int j = 0; j < kPowers<T>; ++j) {
      in_rest -= pull * exp_coefficient<T>(j) * at.rest.power[j];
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
    others = in_rest - v_sum * at.rest.power[1];
  } else {
    row.coefficient[0] = e;
    row.coefficient[1] = -r * row.gain;
    others = dense.grad + at.rest_count * e - r * at.rest.power[0];
  }
  for (int j = 0; j < p.slots; ++j) {
    if (j != at.lead_slot) others += slot[j].grad;
  }
  if (at.lead_slot >= 0) slot[at.lead_slot].grad = -others;
  if (at.rest_leads) row.lead_grad = -others;

  row.bound = magnitude(row.lead_grad) + magnitude(row.boost) + dense.peak;
  for (int j = 0; j <= kPowers<T>; ++j) row.bound += magnitude(row.coefficient[j]);
}

// The last step of the forward pass for a counted row. `dense` is zero without a second sweep.
template <class T>
STUDENT_INLINE void close_row(const Problem<T>& p, int64_t i, const Sums<T>& rest,
                              DenseSums<T> dense, Row<T>& row) {
  const Posterior<T> at = settle_row(p, i, rest, row);
  row.loss = dense.loss;
  row.boost_class = -1;
  if (p.spec.term == Term::kRank) return;

  Slot<T>* slot = p.slot + i * p.slots;
  for (int j = 0; j < p.slots; ++j) {
    if (slot[j].label < 0) continue;
    const T weight = p.spec.term == Term::kConfidence ? T(0) : slot[j].weight;
    const T log_p = slot[j].logit - at.log_total;
    const BaseLoss<T> base = base_loss<T>(p.spec.term, {log_p, row.sum_log_p, p.spec.a, p.spec.b});
    row.loss += weight * (base.value + p.spec.center_weight * slot[j].distance);
    slot[j].grad = weight * base.slope;
    dense.spread += weight * base.spread;
    dense.mass += weight;
  }
  const T top_grad = p.spec.term == Term::kJNPL ? add_jnpl(p, i, at, dense.mass, row) : T(0);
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
