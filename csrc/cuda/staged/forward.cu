// From the cosines to the loss: stage by stage, or for a small head in one launch.
#include "cuda/common/close.cuh"
#include "cuda/staged/sweeps.cuh"

namespace student::cuda {
namespace {

// A block's warps take the same part of neighbouring rows, so the class terms stay in its cache.
template <class T, class Record, class Of>
STUDENT_DEVICE void add_to_part(const Problem<T>& p, Record* records, Of sums_of) {
  const int part = blockIdx.x % p.parts;
  const int64_t i = int64_t{blockIdx.x / p.parts} * kWarps + warp();
  if (i >= p.batch || !p.row[i].counted) return;
  const Record sums = sums_of(i, part);
  Record& record = records[part * p.batch + i];
  if (lane() == 0) record = merge(record, sums);
}

template <class T, bool kGeneral>
STUDENT_KERNEL(resident<T>(kGeneral ? 2 : 4))
sweep_kernel(Problem<T> p, Chunk chunk) {
  add_to_part(p, p.own.sums,
              [&](int64_t i, int part) { return sweep_row<T, kGeneral>(p, chunk, i, part); });
}

template <class T>
STUDENT_KERNEL(1)
settle_kernel(Problem<T> p) {
  const int64_t i = thread_index(blockIdx.x);
  if (i < p.batch && p.row[i].counted) settle_row(p, i, merged(p, p.peers.sums, i), p.row[i]);
}

template <class T>
STUDENT_KERNEL(resident<T>(2))
weigh_kernel(Problem<T> p, Chunk chunk) {
  add_to_part(p, p.own.dense, [&](int64_t i, int part) { return weigh_row(p, chunk, i, part); });
}

// All of the above and the closing, where one warp sees the whole of a row.
template <class T>
STUDENT_KERNEL(1)
whole_rows_kernel(Problem<T> p, Chunk chunk, Tally<T>* of_block) {
  const int64_t i = int64_t{blockIdx.x} * kWarps + warp();
  Sums<T> sums = empty_sums<T>();
  DenseSums<T> dense{};
  if (i < p.batch && p.row[i].counted) {
    if (p.spec.term != Term::kRank) sums = sweep_row<T, true>(p, chunk, i, 0);
    if (p.weighs()) {
      if (lane() == 0) settle_row(p, i, sums, p.row[i]);
      __syncwarp();
      dense = weigh_row(p, chunk, i, 0);
    }
  }
  __syncwarp();
  Tally<T> tally{};
  if (i < p.batch && lane() == 0) tally = close_and_tally(p, i, sums, dense);
  reduce_rows(p, tally, of_block);
}

}  // namespace

template <class T>
void CudaKernels<T>::sweep(const Problem<T>& p, const Chunk& chunk) {
  keep_best(p, chunk);
  const bool general = p.weighs() || p.spec.term == Term::kJNPL;
  const auto kernel = general ? sweep_kernel<T, true> : sweep_kernel<T, kAlwaysGeneral<T>>;
  stream_.launch(kernel, ceil_div(p.batch, kWarps) * p.parts, p, chunk);
}

template <class T>
void CudaKernels<T>::settle(const Problem<T>& p) {
  stream_.launch(settle_kernel<T>, ceil_div(p.batch, kThreads), p);
}

template <class T>
void CudaKernels<T>::weigh(const Problem<T>& p, const Chunk& chunk) {
  stream_.launch(weigh_kernel<T>, ceil_div(p.batch, kWarps) * p.parts, p, chunk);
}

template <class T>
void CudaKernels<T>::sweep_to_close(const Problem<T>& p, const Chunk& chunk) {
  if constexpr (sizeof(T) == 4) {
    if (p.parts == 1 && 0 < p.batch && p.batch <= kMostRowsClosedByWarps) {
      keep_best(p, chunk);
      const int64_t blocks = ceil_div(p.batch, kWarps);
      return stream_.launch(whole_rows_kernel<T>, blocks, p, chunk, scratch<Tally<T>>(blocks));
    }
  }
  Kernels<T>::sweep_to_close(p, chunk);
}

template class CudaKernels<float>;
template class CudaKernels<double>;

}  // namespace student::cuda
