// The first launch of a backward pass. Its blocks sort the slots, and work out each row's factor c
// in the form that the design needs.
#include "cuda/common/pulls.cuh"
#include "cuda/common/scale.cuh"
#include "cuda/fused/cells.cuh"
#include "cuda/fused/step.h"

namespace student::cuda {
namespace {

// The first `sorting` blocks sort the slots instead.
STUDENT_KERNEL(1)
levels_kernel(Problem<float> p, Gradients<float> g, Backward<float> backward, RowLevel* levels,
              unsigned sorting) {
  if (blockIdx.x < sorting) return sort_slots(p, g, backward, blockIdx.x);
  const int64_t i = thread_index(blockIdx.x - sorting);
  if (i >= p.batch) return;
  const float factor = TileScale<float>(p, g, backward).of_rest(p, g, i);
  const float level = __log2f(fabsf(factor)) - p.row[i].top * kLog2E;
  levels[i] = {level + kLevelBias, factor < 0 ? -1.0f : 1.0f};
}

// After the blocks that sort, a warp takes one unit feature, times its row's c, to bf16.
STUDENT_KERNEL(1)
factors_kernel(Problem<float> p, Gradients<float> g, Backward<float> backward, Operands operands,
               float guess, unsigned sorting) {
  if (blockIdx.x < sorting) return sort_slots(p, g, backward, blockIdx.x);
  const int64_t i = Teams::of_warps().row(blockIdx.x - sorting);
  if (i >= p.batch) return;
  const float c = TileScale<float>(p, g, backward).of_kept(p, g, i);
  if (lane() == 0) operands.factors[i] = {c, p.row[i].shift - guess};
  const auto scaled = [&](uint32_t pair) {
    const float2 unit = __half22float2(bit_cast<__half2_raw>(pair));
    return pair_of<Dtype::kBF16>(c * unit.x, c * unit.y);
  };
  const auto* from = reinterpret_cast<const uint4*>(wide_at<__half>(p.unit_features, i, 0));
  auto* to = reinterpret_cast<uint4*>(wide_at<uint16_t>(operands.scaled, i, 0));
#pragma unroll 2
  for (int pack = 2 * lane(); 8 * pack < int(p.dim); pack += 2 * kWarp) {
    const uint4 low = from[pack], high = 8 * pack + 8 < int(p.dim) ? from[pack + 1] : uint4{};
    to[pack] = {scaled(low.x), scaled(low.z), scaled(high.x), scaled(high.z)};
    to[pack + 1] = {scaled(low.y), scaled(low.w), scaled(high.y), scaled(high.w)};
  }
}

}  // namespace

const RowLevel* FusedStep::find_levels(const Gradients<float>& g) {
  const unsigned sorting = begin_pulls(p_, g);
  RowLevel* levels = scratch<RowLevel>(p_.batch);
  stream_.launch(levels_kernel, sorting + ceil_div(p_.batch, kThreads), p_, g, backward_, levels,
                 sorting);
  merge_pulls(p_, g);
  return levels;
}

Operands FusedStep::find_factors(const Gradients<float>& g) {
  const unsigned sorting = begin_pulls(p_, g);
  const Operands operands{scratch<RowFactor>(p_.batch),
                          matrix(p_.batch, round_up(p_.dim, 2 * kHalfPack), Dtype::kBF16)};
  stream_.launch(factors_kernel, sorting + ceil_div(p_.batch, kWarps), p_, g, backward_, operands,
                 guess_, sorting);
  merge_pulls(p_, g);
  return operands;
}

}  // namespace student::cuda
