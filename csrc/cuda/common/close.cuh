// The end of the forward pass: each row's loss, and their reduction.
#pragma once

#include "cuda/common/team.cuh"
#include "math/rows.h"

namespace student::cuda {

// Beyond this, one lane closing a row while the others wait costs more than a launch saves.
constexpr int64_t kMostRowsClosedByWarps = 2048;

template <class T>
struct Tally {
  T loss, share, bound;
};

template <class T>
STUDENT_DEVICE Tally<T> tally_across_block(const Tally<T>& own) {
  return {across_block(own.loss), across_block(own.share), across_block(own.bound, Max{})};
}

// The block that finishes last adds up all blocks' tallies, in their order and not their arrival's.
template <class T>
STUDENT_DEVICE void reduce_rows(const Problem<T>& p, Tally<T> tally, Tally<T>* of_block) {
  __shared__ bool last;
  tally = tally_across_block(tally);
  if (threadIdx.x == 0) {
    of_block[blockIdx.x] = tally;
    __threadfence();
    last = atomicAdd(&p.totals->ticket, 1u) == gridDim.x - 1;
    __threadfence();
  }
  __syncthreads();
  if (!last) return;

  tally = {};
  for (unsigned block = threadIdx.x; block < gridDim.x; block += kThreads) {
    const volatile Tally<T>& other = of_block[block];
    tally = {tally.loss + other.loss, tally.share + other.share, Max{}(tally.bound, other.bound)};
  }
  tally = tally_across_block(tally);
  if (threadIdx.x != 0) return;
  const T factor = reduction_factor(p.spec.reduction, tally.share);
  *p.totals = {factor, tally.bound, 0};
  if (p.spec.reduction != Reduction::kNone) *p.loss = tally.loss * factor;
}

template <class T>
STUDENT_DEVICE Tally<T> close_and_tally(const Problem<T>& p, int64_t i, const Sums<T>& sums,
                                        const DenseSums<T>& dense) {
  Row<T> row = p.row[i];
  if (row.counted) close_row(p, i, sums, dense, row);
  p.row[i] = row;
  if (p.spec.reduction == Reduction::kNone) p.loss[i] = row.loss;
  return {row.loss, row.share, row.bound};
}

}  // namespace student::cuda
