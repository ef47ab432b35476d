// The slots' share of the gradients of the means and of n. Many rows may pull on one class, so the
// slots are put in class order by a stable merge sort, and each class adds up its own.
#pragma once

#include "cuda/packs.cuh"
#include "math/slots.h"

namespace student::cuda {

// The first tile's launch sorts runs of this many slots. A small batch needs no more than that.
constexpr int kRun = 1024;

template <class T>
STUDENT_DEVICE int64_t class_of_slot(const Problem<T>& p, int64_t at) {
  return p.holds(p.slot[at].label) ? p.slot[at].label - p.offset : p.classes;
}

// Each thread moves one slot to its place in its run, which it finds by counting. `keys`
// is shared memory for kRun of them.
template <class T>
STUDENT_DEVICE void sort_runs(const Problem<T>& p, const Gradients<T>& g, const Pulls<T>& pulls,
                              int64_t block, int64_t* keys) {
  const int64_t at = thread_index(block), first = at / kRun * kRun;
  const int count = int(at_most<int64_t>(pulls.count - first, kRun));
  for (int j = threadIdx.x; j < count; j += kThreads)
    keys[j] = class_of_slot(p, first + j) * kRun + j;
  __syncthreads();
  if (at >= pulls.count) return;

  const int64_t key = keys[at - first];
  int place = 0;
  for (int j = 0; j < count; ++j) place += keys[j] < key;
  Pull<T> pull{key / kRun, at / p.slots, 0, 0, 0};
  if (pull.k < p.classes) {
    const Slopes<T> slopes = slot_slopes(p, p.slot[at]);
    const T upstream = g.of_row(p, pull.row);
    pull.force = upstream * slopes.distance * p.spec.scale;
    pull.gap = p.slot[at].distance / p.spec.scale;
    pull.dof = upstream * slopes.dof;
  }
  pulls.sorted[first + place] = pull;
}

struct Range {
  int64_t begin, end;
};

// The first place in `range` whose class is k or higher.
template <class T>
STUDENT_DEVICE int64_t lower_bound(const Pull<T>* sorted, Range range, int64_t k) {
  while (range.begin < range.end) {
    const int64_t middle = (range.begin + range.end) >> 1;
    range = sorted[middle].k < k ? Range{middle + 1, range.end} : Range{range.begin, middle};
  }
  return range.begin;
}

template <class T>
STUDENT_DEVICE Range range_of(const Pulls<T>& pulls, int64_t k) {
  const int64_t begin = lower_bound(pulls.sorted, {0, pulls.count}, k);
  if (begin == pulls.count || pulls.sorted[begin].k != k) return {begin, begin};
  return {begin, lower_bound(pulls.sorted, {begin, pulls.count}, k + 1)};
}

// Calls whole(segment) for the segments that lie inside `range`, and one(pull) for the remainder.
template <class T, class One, class Whole>
STUDENT_DEVICE void walk(const Pulls<T>& pulls, Range range, One one, Whole whole) {
  const int64_t length = int64_t{1} << pulls.segment_bits;
#pragma unroll 1
  for (int64_t at = range.begin; at < range.end;) {
    if ((at & (length - 1)) == 0 && at + length <= range.end) {
      whole(at >> pulls.segment_bits);
      at += length;
    } else {
      one(pulls.sorted[at++]);
    }
  }
}

// One pack of the direction that class k's gradient is projected off: mu, or zero for a short mean.
template <class T>
STUDENT_DEVICE Pack<T> load_radial(const Problem<T>& p, int64_t k, int64_t column, int left) {
  return load_unit(p.means, k, column, left, p.deficit[k] == 0 ? p.inv_norm[k] : T(0));
}

// One pack of row i's unit feature, in full precision.
template <class T>
STUDENT_DEVICE Pack<T> load_feature(const Problem<T>& p, int64_t i, int64_t column, int left) {
  return load_centred(p.features, i, column, left, p.row[i].centre, p.row[i].inv_norm);
}

// Adds to one pack of d(loss)/d(mean) / inv_norm.
template <class T>
STUDENT_DEVICE void add_pull(const Problem<T>& p, const Pull<T> pull, const Pack<T>& radial,
                             int64_t column, int left, Pack<T>& sum) {
  const Pack<T> x = load_feature(p, pull.row, column, left);
  STUDENT_EACH(T, e) sum[e] += pull.force * ((radial[e] - x[e]) - pull.gap * radial[e]);
}

}  // namespace student::cuda
