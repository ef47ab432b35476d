// The largest z of each row, chunk by chunk. A block takes a row, and each warp keeps a List.
#include "cuda/common/list.cuh"
#include "cuda/staged/cells.cuh"

namespace student::cuda {
namespace {

template <class T>
STUDENT_KERNEL(resident<T>(2))
best_kernel(Problem<T> p, Chunk chunk) {
  const int64_t i = blockIdx.x, at = i * p.best.count + lane();
  const bool listed = lane() < p.best.count;
  Entry<T> start{-T(INFINITY), lane()};  // which stay where every z is NaN
  if (warp() == 0 && listed && chunk.first > 0) start = {p.best.z[at], p.best.classes[at]};
  List<T> list(p.best.count, start);

#pragma unroll 1
  for (int first = warp() * kWarp * kPack<T>; first < chunk.width; first += kThreads * kPack<T>) {
    const int column = first + lane() * kPack<T>;
    Pack<T> z = filled(-T(INFINITY));
    if (column < chunk.width) {
      const Cells<T, false> cells(p, {p, chunk, column}, i, read_products<T>(chunk, i, column));
      z = cells.in_rest_or(-T(INFINITY), cells.z);
    }
    STUDENT_EACH(T, e) list.offer({z[e], chunk.first + column + e});
  }

  __shared__ Entry<T> lists[kWarps][kWarp];
  lists[warp()][lane()] = list.own;
  __syncthreads();
  if (warp() != 0) return;
#pragma unroll 1
  for (int w = 1; w < kWarps; ++w) list.offer(lists[w][lane()]);
  if (listed) p.best.z[at] = list.own.z, p.best.classes[at] = list.own.k;
}

}  // namespace

template <class T>
void CudaKernels<T>::keep_best(const Problem<T>& p, const Chunk& chunk) {
  if (p.best.count > kWarp) throw std::invalid_argument("the CUDA kernels keep 32 classes at most");
  if (p.best.count > 0) stream_.launch(best_kernel<T>, p.batch, p, chunk);
}

template class CudaKernels<float>;
template class CudaKernels<double>;

}  // namespace student::cuda
