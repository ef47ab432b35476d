// The last launch of a chunk, where the means' product lies in memory.
#include "cuda/common/collect.cuh"

namespace student::cuda {
namespace {

// Whether the means' gradient lacks nothing but the slots. Then only their classes get a team.
template <class T>
STUDENT_INLINE bool lacks_only_slots(const Gradients<T>& g, const Backward<T>& backward) {
  return backward.finished && g.mean_part.data == g.means.data;
}

template <class T>
STUDENT_KERNEL(resident<T>(3))
collect_kernel(Problem<T> p, Gradients<T> g, Chunk chunk, Backward<T> backward, CollectGrid grid) {
  if (blockIdx.x < grid.blocks()) return collect_all_but_means(p, g, chunk, backward, grid);
  const Teams team = grid.teams;
  const Pulls<T>& pulls = backward.pulls;
  int64_t c = team.row(blockIdx.x - grid.blocks());
  if (lacks_only_slots(g, backward)) {  // the chunk has all classes
    if (c >= pulls.count || (c > 0 && pulls.sorted[c - 1].k == pulls.sorted[c].k)) return;
    c = pulls.sorted[c].k;
  }
  if (c >= chunk.width) return;

  const int64_t k = chunk.first + c;
  const auto part = [&](int64_t column, int left) {
    Pack<T> sum = read<T>(wide_at<T>(g.mean_part, c, column), left);
#pragma unroll 1
    for (int group = 1; backward.finished && group < backward.groups; ++group) {
      const Pack<T> more = read<T>(wide_at<T>(g.mean_part, group * chunk.width + c, column), left);
      STUDENT_EACH(T, e) sum[e] += more[e];
    }
    return sum;
  };
  T along = 0, factor = 1;
  if (!backward.finished) {
    along = team.sum<T>(p.dim, [&](int64_t column, int left) {
      return dot(part(column, left), load_radial(p, k, column, left));
    });
    factor = TileScale<T>(p, g, backward).from_tile;
    if (p.copies_means()) factor *= p.inv_norm[k];  // else it is in the tile
  }
  const Range range = range_of(pulls, k);
  team.for_packs<T>(p.dim, [&](int64_t column, int left) {
    write_mean(p, g, pulls, range, k, column, left, part(column, left), along, factor);
  });
}

}  // namespace

template <class T>
void CudaKernels<T>::collect(const Problem<T>& p, const Gradients<T>& g, const Chunk& chunk) {
  const CollectGrid grid = CollectGrid::of(p, g, chunk);
  const int64_t means = lacks_only_slots(g, backward_) ? backward_.pulls.count : chunk.width;
  const int64_t mean_blocks = g.means.data ? grid.teams.blocks(means) : 0;
  stream_.launch(collect_kernel<T>, grid.blocks() + mean_blocks, p, g, chunk, backward_, grid);
}

template class CudaKernels<float>;
template class CudaKernels<double>;

}  // namespace student::cuda
