// The last launch of a chunk, where the means' product lies in memory.
#include "cuda/common/collect.cuh"

namespace student::cuda {
namespace {

template <class T>
STUDENT_KERNEL(resident<T>(3))
collect_kernel(Problem<T> p, Gradients<T> g, Chunk chunk, Backward<T> backward, CollectGrid grid) {
  if (blockIdx.x < grid.blocks()) return collect_all_but_means(p, g, chunk, backward, grid);
  const Teams team = grid.teams;
  const Pulls<T>& pulls = backward.pulls;
  const int64_t at = team.row(blockIdx.x - grid.blocks());  // in Gradients::mean_part
  int64_t c = at;
  if (backward.direct) {
    if (at >= pulls.count || (at > 0 && pulls.sorted[at - 1].k == pulls.sorted[at].k)) return;
    c = pulls.sorted[at].k - chunk.first;
  }
  if (c < 0 || c >= chunk.width) return;

  const int64_t k = chunk.first + c;
  const int groups = backward.fused ? backward.groups : 1;
  const auto part = [&](int64_t column, int left) {
    Pack<T> sum = read<T>(
        g.mean_part.data ? wide_at<T>(g.mean_part, at, column) : wide_at<T>(g.means, k, column),
        left);
#pragma unroll 4
    for (int group = 1; group < groups; ++group) {
      const Pack<T> more =
          read_aligned(wide_at<T>(g.mean_part, group * chunk.width + c, column), left);
      STUDENT_EACH(T, e) sum[e] += more[e];
    }
    return sum;
  };
  T along = 0, factor = 1;
  if (!backward.fused) {
    along = team.sum<T>(p.dim, [&](int64_t column, int left) {
      return dot(part(column, left), load_radial(p, k, column, left));
    });
    factor = TileScale<T>(p, g, backward).from_tile;
    if (p.copies_means()) factor *= p.inv_norm[k];  // else it is in the tile
  }
  const Range range = backward.direct ? range_from(pulls, unsigned(at), k) : range_of(pulls, k);
  team.for_packs<T>(p.dim, [&](int64_t column, int left) {
    write_mean(p, g, pulls, range, k, column, left, part(column, left), along, factor);
  });
}

}  // namespace

template <class T>
void CudaKernels<T>::collect(const Problem<T>& p, const Gradients<T>& g, const Chunk& chunk) {
  const CollectGrid grid = CollectGrid::of(p, g, chunk);
  const int64_t means = backward_.direct ? backward_.pulls.count : chunk.width;
  const int64_t mean_blocks = g.means.data ? grid.teams.blocks(means) : 0;
  stream_.launch(collect_kernel<T>, grid.blocks() + mean_blocks, p, g, chunk, backward_, grid);
}

template class CudaKernels<float>;
template class CudaKernels<double>;

}  // namespace student::cuda
