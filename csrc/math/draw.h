// The classes of a sampled step, as `draw` in student_ext/loss/sampling.py picks them.
//
// First the batch's distinct classes are listed in `own`. After that, each place of the result and
// each label can be worked out by itself.
#pragma once

#include "math/prior.h"

namespace student {

constexpr int64_t kIgnoredPlace = -(int64_t{1} << 31);  // sampling.IGNORED

template <class T>
struct Draw {
  int64_t count, first, held, total, ignore_index;
  int64_t size;           // how many labels there are
  const int64_t* labels;  // [size]
  const int64_t* sorted;  // [size]: the same, in rising order
  const int64_t* key;     // one number
  const double* tally;    // [total + 1]

  int64_t* own;   // [size + 1]: the distinct held labels less `first`, and at the end their number
  int64_t* rows;  // [count]
  T* prior;       // [count]
  int64_t* places;  // [size]: the labels among the drawn classes

  STUDENT_INLINE bool holds(int64_t label) const {
    return label != ignore_index && label >= first && label < first + held;
  }
  // Whether sorted[j] belongs in `own`.
  STUDENT_INLINE bool is_new(int64_t j) const {
    return holds(sorted[j]) && (j == 0 || sorted[j] != sorted[j - 1]);
  }
};

STUDENT_INLINE int64_t mixed_bits(int64_t x) {
  for (int round = 0; round < 3; ++round) {
    x &= 0xFFFFFFFF;
    x = (x ^ (x >> 16)) * 0x45D9F3B;
  }
  return (x >> 8) & 0xFFFFFFFF;
}

template <class T>
STUDENT_INLINE void fill_place(const Draw<T>& d, int64_t place) {
  const int64_t present = d.own[d.size];
  int64_t row, length = 1;
  if (place < present) {
    row = d.own[place];
  } else {
    const int64_t run = place - present, others = d.held - present, runs = d.count - present;
    const int64_t start = run * others / runs;
    length = (run + 1) * others / runs - start;
    const int64_t rank = start + mixed_bits(mixed_bits(run) + *d.key) % length;
    row = rank + leading(present, [&](int64_t j) { return d.own[j] - j <= rank; });
  }
  d.rows[place] = row;
  d.prior[place] = T(length) * prior_from_tally<T>(d.tally, d.first + row, d.total);
}

template <class T>
STUDENT_INLINE void place_label(const Draw<T>& d, int64_t j) {
  const int64_t label = d.labels[j];
  const auto is_before = [&](int64_t at) { return d.own[at] < label - d.first; };
  const int64_t elsewhere = label == d.ignore_index ? kIgnoredPlace : label;
  d.places[j] = d.holds(label) ? d.first + leading(d.own[d.size], is_before) : elsewhere;
}

}  // namespace student
