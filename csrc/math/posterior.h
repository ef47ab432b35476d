// From the first sweep's sums, of all parts and ranks, to a row's posterior.
#pragma once

#include "problem.h"

namespace student {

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
  Sums<T> rest;    // without the leading column, ties included, in powers of v (or of p)
  T rest_count;    // how many columns that is
  T top;           // max z of the whole row
  int lead_slot;   // -1 if no slot leads
  int rest_leads;  // a bool would keep GCC from vectorising a loop over rows
  T norm, partition, log_partition;  // partition, the sum of exp(v), is for the bounded form

  STUDENT_INLINE T logit(T z) const { return bounded ? exp_(z - top) * norm : z - top; }
  STUDENT_INLINE T top_logit() const { return bounded ? norm : T(0); }
};

// Completes row i's slots and the posterior's fields of `row`, given the merged first sweep.
template <class T>
STUDENT_INLINE Posterior<T> settle_row(const Problem<T>& p, int64_t i, const Sums<T>& rest,
                                       Row<T>& row) {
  Slot<T>* slot = p.slot + i * p.slots;
  Posterior<T> at{p.bounded(), rest, T(p.total), rest.top, -1, false, 1, 1, 0};
  for (int j = 0; j < p.slots; ++j) {
    if (slot[j].label < 0) continue;
    Found<T> found{};
    for (int rank = 0; rank < p.ranks; ++rank) {
      const Found<T>& part = of_rank(p.peers.found, rank, p.peer_stride)[i * p.slots + j];
      found = {found.distance + part.distance, found.z + part.z,
               found.class_weight + part.class_weight, found.lift + part.lift};
    }
    slot[j].distance = found.distance;
    slot[j].z = found.z;
    slot[j].weight = slot[j].target == 0 ? T(0) : found.class_weight * found.lift * slot[j].target;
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
  const bool far_behind = at.bounded ? rest.moment[1] < T(1) / 16 : rest.moment[0] < T(1) / 4;
  at.rest_leads = at.lead_slot < 0 && rest.ties == 1 && far_behind;
  row.lead_above = at.rest_leads ? T(0.5) : T(3e38);
  row.top = rest.top;

  // The sum of f^2 (of f, under the other links), less the 1 that the top column brings.
  const T ratio = at.lead_slot < 0 ? T(1) : exp_(rest.top - at.top);
  const T ties = rest.ties - T(at.lead_slot < 0);
  T excess = at.bounded ? (rest.moment[1] + ties) * ratio * ratio : (rest.moment[0] + ties) * ratio;
  for (int j = 0; j < p.slots; ++j) {
    if (slot[j].label < 0 || j == at.lead_slot) continue;
    excess += exp_((at.bounded ? 2 : 1) * (slot[j].z - at.top));
  }
  at.norm = 1 / (at.bounded ? sqrt_(1 + excess) : 1 + excess);
  row.gain = ratio * at.norm;

  const T following_ties = at.rest_leads ? 0 : rest.ties;
  T factor = row.gain, grown = 0;  // grown: the sum of expm1(v), from the integral of Q
  STUDENT_CPU_UNROLL for (int j = 0; j < kMoments<T>; ++j) {
    if (j > 0 && !at.bounded) break;
    at.rest.moment[j] = (rest.moment[j] + following_ties) * factor;
    grown += exp_coefficient<T>(j) * (T(1) / (j + 1)) * (rest.moment[j] + rest.ties) * factor;
    factor *= without_tiny(row.gain);
  }
  T logits =
      at.bounded ? (rest.moment[0] + rest.ties) * row.gain : rest.z_sum - at.rest_count * at.top;
  for (int j = 0; j < p.slots; ++j) {
    if (slot[j].label < 0) continue;
    const T logit = slot[j].logit = j == at.lead_slot ? at.top_logit() : at.logit(slot[j].z);
    logits += logit;
    if (at.bounded) grown += expm1_(logit);
  }
  at.rest_count -= T(at.rest_leads);
  at.partition = T(p.total) + grown;
  at.log_partition = at.bounded ? log_(at.partition) : log1p_(excess);
  row.log_norm = at.bounded ? at.log_partition : at.log_partition + (at.top - rest.top);
  row.sum_log_p = logits - T(p.total) * at.log_partition;
  return at;
}

}  // namespace student
