// From a row's target to its slots, and the slots' part of the backward pass.
#pragma once

#include "problem.h"

namespace student {

// Fills the labels and weights of row i's slots, merging equal labels. Returns the position of a
// label that is out of range, which then counts as ignored, or -1.
template <class T>
STUDENT_INLINE int read_labels(const Problem<T>& p, int64_t i) {
  Slot<T>* slot = p.slot + i * p.slots;
  int bad = -1;
  for (int j = 0; j < p.given; ++j) {
    const int64_t label = p.labels[i * p.given + j];
    slot[j] = {-1, 0, 0, 0, 0, 0};
    if (label == p.spec.ignore_index) continue;
    if (label < 0 || label >= p.total) {
      bad = j;
      continue;
    }
    int first = 0;
    while (first < j && slot[first].label != label) ++first;
    slot[first].label = label;
    slot[first].target += p.weights ? p.weights[i * p.given + j] : T(1);
  }
  return bad;
}

// Smooths the slots that are there and adds JNPL's. `unlabelled(k)` is t_k before smoothing, for
// a class without a slot. Returns the row with `counted` and `drawn` set.
template <class T, class Unlabelled>
STUDENT_INLINE Row<T> complete_slots(const Problem<T>& p, int64_t i, Unlabelled unlabelled) {
  Slot<T>* slot = p.slot + i * p.slots;
  Row<T> row{};
  row.counted = p.spec.term == Term::kBest;  // which has no labels
  int64_t y = 0;
  T strongest = 0;
  for (int j = 0; j < p.given; ++j) {
    if (slot[j].label < 0) continue;
    row.counted = 1;
    if (slot[j].target > strongest || (slot[j].target == strongest && slot[j].label < y)) {
      strongest = slot[j].target;
      y = slot[j].label;
    }
    slot[j].target = p.smoothed(slot[j].target);
  }
  if (!p.draws()) return row;

  slot[p.given] = {-1, 0, 0, 0, 0, 0};
  if (!row.counted) return row;
  if (p.spec.smoothing == 1) y = 0;  // t is flat
  int64_t c = at_most(int64_t(p.uniforms[2 * i] * float(p.total - 1)), p.total - 2);
  c += c >= y;
  while (row.drawn < p.given && slot[row.drawn].label != c) ++row.drawn;
  if (row.drawn == p.given) slot[p.given] = {c, p.smoothed(unlabelled(c)), 0, 0, 0, 0};
  return row;
}

template <class T>
STUDENT_INLINE Found<T> find_slot(const Problem<T>& p, const Slot<T>& slot, ClassTerms<T> terms,
                                  T distance) {
  const T z = density(terms, distance, 1 + p.spec.margin * slot.target).z;
  return {distance, z, p.weight_of(slot.label - p.offset), terms.lift};
}

// d(row's loss)/dd and /dn of a slot whose class is held here. With c = upstream * .distance, the
// unit feature gets c s (x - mu), and the mean gets c s ((1 - d / s) mu - x) inv_norm, or without
// the term in mu if it is short.
template <class T>
STUDENT_INLINE Slopes<T> slot_slopes(const Problem<T>& p, const Slot<T>& slot,
                                     ClassTerms<T> terms) {
  const T stretch = 1 + p.spec.margin * slot.target;
  const Slopes<T> dz = slopes(terms, density(terms, slot.distance, stretch), p.delta);
  return {slot.grad * dz.distance + p.spec.center_weight * slot.weight, slot.grad * dz.dof};
}

template <class T>
STUDENT_INLINE Slopes<T> slot_slopes(const Problem<T>& p, const Slot<T>& slot) {
  return slot_slopes(p, slot, p.terms(slot.label - p.offset));
}

}  // namespace student
