// The slots' share of the gradients of the means and of n. Many rows may pull on one class, so the
// slots are put in class order by a stable merge sort, and each class adds up its own.
#pragma once

#include "cuda/common/team.cuh"
#include "math/slots.h"

namespace student::cuda {

// One launch sorts runs of this many slots. A small batch needs no more than that.
constexpr int kRun = 2048;

// This many lanes find the place of one slot, and so a block places kSorted of them.
constexpr int kSortLanes = 8, kSorted = kThreads / kSortLanes;

// The class of row i's slot j among those held here, or else Problem::classes. Row::nearest counts
// as one more slot.
template <class T>
STUDENT_DEVICE int64_t class_of_slot(const Problem<T>& p, int64_t i, int j) {
  const int64_t label = (j < p.slots ? p.slot + i * p.slots + j : &p.row[i].nearest)->label;
  return p.holds(label) ? label - p.offset : p.classes;
}

template <class T>
STUDENT_DEVICE Pull<T> pull_of_slot(const Problem<T>& p, const Gradients<T>& g, int64_t i, int j) {
  const int64_t k = class_of_slot(p, i, j);
  if (k == p.classes) return {k, i, 0, 0, 0};
  const Row<T>& row = p.row[i];
  Slot<T> slot = j < p.slots ? p.slot[i * p.slots + j] : row.nearest;
  if (j == p.slots) slot.grad = row.coefficient[1] * exp_(slot.z - row.top);
  const Slopes<T> slopes = slot_slopes(p, slot);
  const T upstream = g.of_row(p, i), scale = p.spec.scale;
  return {k, i, upstream * slopes.distance * scale, slot.distance / scale, upstream * slopes.dof};
}

// A slot's place in its run is the number of slots that go before it. Counting them is much work,
// but it spreads over the whole card, and needs a single barrier.
template <class T>
STUDENT_DEVICE void sort_slots(const Problem<T>& p, const Gradients<T>& g,
                               const Backward<T>& backward, unsigned block) {
  __shared__ int64_t keys[kRun];
  const unsigned own = block * kSorted + threadIdx.x / kSortLanes, first = own / kRun * kRun;
  const unsigned of_row = backward.pulls_of_row(p), last = unsigned(backward.pulls.count) - 1;
  const int count = min(last + 1 - first, kRun);
  STUDENT_UNROLL for (int j = 0; j < kRun; j += kThreads) {
    const unsigned place = j + threadIdx.x, at = min(first + place, last);
    keys[place] = class_of_slot(p, at / of_row, at % of_row) * kRun + place;
  }
  const Pull<T> pull = pull_of_slot(p, g, min(own, last) / of_row, min(own, last) % of_row);
  __syncthreads();
  const int64_t key = keys[own - first];
  int before = 0;
#pragma unroll 8
  for (int j = threadIdx.x % kSortLanes; j < count; j += kSortLanes) before += keys[j] < key;
  before = across_warp<kSortLanes>(before);
  if (own <= last && threadIdx.x % kSortLanes == 0) backward.pulls.sorted[first + before] = pull;
}

struct Range {
  unsigned begin, end;
};

// The first place in `range` whose class is k or higher. Each round of the search waits for memory,
// so it looks at the ends of eight pieces at once.
template <class T>
STUDENT_DEVICE unsigned lower_bound(const Pull<T>* sorted, Range range, int64_t k) {
  constexpr unsigned kPieces = 8;
  auto [begin, end] = range;
#pragma unroll 1
  while (begin < end) {
    const unsigned length = (end - begin + kPieces - 1) / kPieces;
    unsigned passed = 0;
    STUDENT_UNROLL for (unsigned j = 1; j <= kPieces; ++j) {
      const unsigned last = begin + j * length - 1;
      passed += (last < end) & (sorted[min(last, end - 1)].k < k);
    }
    begin += passed * length, end = min(end, begin + length - 1);
  }
  return begin;
}

// Class k's slots, given where they begin. Most classes have one or none, and need no search.
template <class T>
STUDENT_DEVICE Range range_from(const Pulls<T>& pulls, unsigned begin, int64_t k) {
  const unsigned count = unsigned(pulls.count);
  const auto is_own = [&](unsigned at) { return at < count && pulls.sorted[at].k == k; };
  if (!is_own(begin + 1)) return {begin, begin + is_own(begin)};
  return {begin, lower_bound(pulls.sorted, {begin + 2, count}, k + 1)};
}

template <class T>
STUDENT_DEVICE Range range_of(const Pulls<T>& pulls, int64_t k) {
  return range_from(pulls, lower_bound(pulls.sorted, {0, unsigned(pulls.count)}, k), k);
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
