// The last launch of the forward pass, where an earlier one has not closed the rows.
#include "cuda/common/close.cuh"

namespace student::cuda {
namespace {

template <class T>
STUDENT_KERNEL(1)
close_kernel(Problem<T> p, Tally<T>* of_block) {
  const int64_t i = thread_index(blockIdx.x);
  Tally<T> tally{};
  if (i < p.batch) {
    const DenseSums<T> dense = p.weighs() ? merged(p, p.peers.dense, i) : DenseSums<T>{};
    tally = close_and_tally(p, i, merged(p, p.peers.sums, i), dense);
  }
  reduce_rows(p, tally, of_block);
}

}  // namespace

template <class T>
void CudaKernels<T>::close(const Problem<T>& p) {
  const int64_t blocks = std::max<int64_t>(ceil_div(p.batch, kThreads), 1);
  stream_.launch(close_kernel<T>, blocks, p, scratch<Tally<T>>(blocks));
}

template class CudaKernels<float>;
template class CudaKernels<double>;

}  // namespace student::cuda
