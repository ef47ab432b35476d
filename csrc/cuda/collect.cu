// The last launch of a chunk, where the means' product lies in memory.
#include "cuda/collect.cuh"

namespace student::cuda {
namespace {

template <class T>
STUDENT_KERNEL(resident<T>(3))
collect_kernel(Problem<T> p, Gradients<T> g, Chunk chunk, Backward<T> backward, CollectGrid grid) {
  if (blockIdx.x < grid.blocks()) return collect_all_but_means(p, g, chunk, backward, grid);
  const Teams team = grid.teams;
  const int64_t c = team.row(blockIdx.x - grid.blocks()), k = chunk.first + c;
  if (c >= chunk.width) return;
  const auto part = [&](int64_t column, int left) {
    return read<T>(wide_at<T>(g.mean_part, c, column), left);
  };
  const T along = team.sum<T>(p.dim, [&](int64_t column, int left) {
    return dot(part(column, left), load_radial(p, k, column, left));
  });
  const T from_tile = TileScale<T>(p, g, backward).from_tile;
  const Range range = range_of(backward.pulls, k);
  team.for_packs<T>(p.dim, [&](int64_t column, int left) {
    write_mean(p, g, backward.pulls, range, k, column, left, part(column, left), along, from_tile);
  });
}

}  // namespace

template <class T>
void CudaKernels<T>::collect(const Problem<T>& p, const Gradients<T>& g, const Chunk& chunk) {
  const CollectGrid grid = CollectGrid::of(p, g, chunk);
  const int64_t mean_blocks = g.means.data ? grid.teams.blocks(chunk.width) : 0;
  stream_.launch(collect_kernel<T>, grid.blocks() + mean_blocks, p, g, chunk, backward_, grid);
}

template class CudaKernels<float>;
template class CudaKernels<double>;

}  // namespace student::cuda
