// A chunk's cosines become its tile of gradients. A block takes a strip of classes and a group of
// rows; a thread keeps one pack of classes in registers, with their sums for the gradient of n.
#include "cuda/common/pulls.cuh"
#include "cuda/common/scale.cuh"
#include "cuda/common/team.cuh"
#include "cuda/staged/cells.cuh"

namespace student::cuda {
namespace {

// A few waves on a large card. Not read off the card, so that every card adds in the same order.
constexpr int64_t kTileBlocks = 1024;

template <class T>
constexpr int kStrip = kWarp * kPack<T>;

template <class T>
STUDENT_KERNEL(1)
peak_kernel(Problem<T> p, Gradients<T> g, T* out) {
  T peak = 0;
#pragma unroll 8
  for (int64_t i = threadIdx.x; i < p.batch; i += kThreads) {
    if (p.row[i].counted) peak = Max{}(peak, fabs(g.upstream[i]) * usable(p.row[i].bound));
  }
  peak = across_block(peak, Max{});
  if (threadIdx.x == 0) *out = peak;
}

template <class T>
STUDENT_DEVICE void write_tile(const Matrix& tile, int64_t i, int column, Pack<T> values) {
  if constexpr (sizeof(T) == 4) {
    if (tile.dtype == Dtype::kF16) {
      constexpr float kLargest = 65504;
      STUDENT_EACH(T, e) {
        if (fabsf(values[e]) > kLargest) values[e] = copysignf(kLargest, values[e]);
      }
      return write_whole(wide_at<__half>(tile, i, column), values);
    }
  }
  write_whole(wide_at<T>(tile, i, column), values);
}

// One pack of the tile's row i. Adds to `dof`.
template <class T, bool kGeneral>
STUDENT_DEVICE Pack<T> differentiate(const Problem<T>& p, const Columns<T>& columns,
                                     const Pack<T>& peak_slope, int64_t i, const Pack<T>& products,
                                     T factor, Pack<T>& dof) {
  const Row<T> row = p.row[i];
  const Cells<T, kGeneral> cells(p, columns, i, products);
  const Pack<T> f = cells.densities(row.top);
  Pack<T> own = filled(-T(0)), center = own, dz, out;  // the compiler drops additions of -0
  if constexpr (kGeneral) {
    if (p.weighs()) {
      for_weighted(p, row, columns, cells, f, [&](int e, T weight, BaseLoss<T> base, T slope) {
        own[e] = weight * base.slope * slope;
        center[e] = weight * (factor * p.spec.center_weight);
      });
    }
  }
  STUDENT_EACH(T, e) dz[e] = factor * rest_grad(row, f[e], own[e]);
  if (const int boosted = columns.element_of(p, row.boost_class); boosted >= 0) {
    STUDENT_EACH(T, e) dz[e] += e == boosted ? factor * p.row[i].boost : T(0);
  }
  dz = cells.in_rest_or(0, dz);
  STUDENT_EACH(T, e) {
    const ClassTerms<T> terms{0, columns.power[e], columns.inv_dof[e], peak_slope[e]};
    const Density<T> at{cells.rate[e], cells.distance[e] * cells.rate[e], cells.log1p_u[e], 0};
    const Slopes<T> slope = slopes(terms, at, p.delta);
    dof[e] += dz[e] * slope.dof;
    out[e] = (dz[e] * slope.distance + center[e]) * -p.spec.scale;
  }
  return columns.times_to_cosine(p, out);
}

// The first `sorting` blocks sort the slots instead.
template <class T, bool kGeneral>
STUDENT_KERNEL(resident<T>(kGeneral ? 1 : 2))
tile_kernel(Problem<T> p, Gradients<T> g, Chunk chunk, Backward<T> backward, unsigned sorting) {
  if (blockIdx.x < sorting) return sort_slots(p, g, backward, blockIdx.x);
  const unsigned block = blockIdx.x - sorting, strips = (gridDim.x - sorting) / backward.groups;
  const int first = block % strips * kStrip<T>, column = first + lane() * kPack<T>;
  const int64_t group = block / strips;

  Pack<T> dof = filled(T(0));
  if (column < chunk.width) {
    const TileScale<T> scale(p, g, backward);
    const Columns<T> columns(p, chunk, column);
    const Pack<T> peak_slope = read_aligned(p.peak_slope + columns.first, columns.left);
#pragma unroll 1
    for (int64_t i = group * kWarps + warp(); i < p.batch; i += backward.groups * kWarps) {
      const Pack<T> products = read_products<T>(chunk, i, column);
      const Pack<T> out = p.row[i].counted
                              ? differentiate<T, kGeneral>(p, columns, peak_slope, i, products,
                                                           scale.of_row(p, g, i), dof)
                              : filled(T(0));
      if (g.features.data || g.means.data) write_tile(g.tile, i, column, out);
    }
  }
  if (!g.dof) return;

  __shared__ Pack<T> of_warp[kWarps][kWarp];
  of_warp[warp()][lane()] = dof;
  __syncthreads();
  const int c = threadIdx.x;
  if (c >= kStrip<T> || first + c >= chunk.width) return;
  T sum = 0;
#pragma unroll
  for (int w = 0; w < kWarps; ++w) sum += of_warp[w][c / kPack<T>][c % kPack<T>];
  backward.dof_parts[group * chunk.width + first + c] = sum;
}

}  // namespace

template <class T>
void CudaKernels<T>::tile(const Problem<T>& p, const Gradients<T>& g, const Chunk& chunk) {
  const unsigned sorting = chunk.first == 0 ? begin_pulls(p, g) : 0;
  if (chunk.first == 0 && g.tile.dtype == Dtype::kF16 && p.spec.reduction == Reduction::kNone) {
    backward_.peak = scratch<T>(1);
    stream_.launch(peak_kernel<T>, 1, p, g, backward_.peak);
  }
  const int64_t strips = ceil_div(chunk.width, kStrip<T>);
  backward_.groups = int(std::clamp<int64_t>(kTileBlocks / strips, 1, ceil_div(p.batch, kWarps)));
  if (g.dof) backward_.dof_parts = room_for_parts(backward_.groups * chunk.width);
  const auto kernel = p.weighs() ? tile_kernel<T, true> : tile_kernel<T, kAlwaysGeneral<T>>;
  stream_.launch(kernel, sorting + strips * backward_.groups, p, g, chunk, backward_, sorting);
  if (sorting > 0) merge_pulls(p, g);
}

template class CudaKernels<float>;
template class CudaKernels<double>;

}  // namespace student::cuda
