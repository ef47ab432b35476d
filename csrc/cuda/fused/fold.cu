// A team merges a row's parts, takes its nearest class out of E, and gives the row's Sums.
#include "cuda/common/close.cuh"
#include "cuda/common/distance.cuh"
#include "cuda/fused/cells.cuh"
#include "cuda/fused/step.h"

namespace student::cuda {
namespace {

struct Fold {
  Teams team;  // a warp or a block
  Parts parts;
  Matrix pushes;
  Kept kept;
  Tally<float>* of_block;  // absent unless this launch closes the rows
};

// Under the softmax link, columns count only by their sum of f. So many can pass for one.
STUDENT_DEVICE Sums<float> one_column(float z) {
  Sums<float> sums = empty_sums<float>();
  sums.top = z, sums.ties = 1;
  return sums;
}

// Every lane gets the result.
STUDENT_DEVICE Part merge_parts(const Problem<float>& p, const Parts& parts, int64_t i) {
  float shift = -INFINITY, sum = 0;
  Nearest own{-INFINITY, -1};
  for (int j = lane(); j < parts.count; j += kWarp) {
    const Part part = parts.rows[j * p.batch + i];
    shift = fmaxf(shift, part.shift);
    if (part.nearest.cos > own.cos) own = part.nearest;
  }
  shift = across_warp(shift, Max{});
  for (int j = lane(); j < parts.count; j += kWarp) {
    const Part part = parts.rows[j * p.batch + i];
    sum += part.sum * exp2f(part.shift - shift);
  }
  const float cos = across_warp(own.cos, Max{});
  return {across_warp(sum), shift, {cos, across_warp(own.cos == cos ? own.k : INT_MAX, Min{})}};
}

// The row's E mu over all parts, less that of its nearest class, whose E is `nearest_e`.
STUDENT_DEVICE void merge_pushes(const Problem<float>& p, const Fold& fold, int64_t i,
                                 const Part& whole, float nearest_e) {
  const Parts& parts = fold.parts;
  fold.team.for_packs<float>(p.dim, [&](int64_t column, int) {
    Pack<float> sum = filled(0.0f);
#pragma unroll 4
    for (int j = 0; j < parts.count; ++j) {
      const float ratio = exp2f(parts.rows[j * p.batch + i].shift - whole.shift);
      const Pack<float> push =
          read_whole<float>(wide_at<float>(parts.pushes, j * p.batch + i, column));
      STUDENT_EACH(float, e) sum[e] += ratio * push[e];
    }
    if (whole.nearest.k >= 0) {
      const Pack<float> mean =
          read_whole<float>(wide_at<__half>(p.operand_means, whole.nearest.k, column));
      STUDENT_EACH(float, e) sum[e] -= nearest_e * mean[e];
    }
    write_whole(wide_at<float>(fold.pushes, i, column), sum);
  });
}

STUDENT_DEVICE Sums<float> fold_row(const Problem<float>& p, const Fold& fold, int64_t i) {
  Row<float>& row = p.row[i];
  Part whole = merge_parts(p, fold.parts, i);
  Slot<float> nearest{-1};
  float nearest_e = 0;
  if (const int k = whole.nearest.k; k >= 0) {
    // The difference may lose its digits, but only where the exact f that comes back dwarfs it.
    const Cell cell = Curve::of(p.spec.scale, p.terms(k)).at(whole.nearest.cos);
    nearest_e = exp2f(cell.lg2 - whole.shift);
    whole.sum = at_least(whole.sum - nearest_e * cell.weight, 0.0f);
    nearest.label = p.offset + k;
    nearest.distance = exact_distance(p, fold.team, i, row.centre, row.inv_norm, k,
                                      MeanNorm<float>{p.inv_norm[k], p.deficit[k]});
    nearest.z = density(p.terms(k), nearest.distance, 1.0f).z;
    if (fold.team.rank() == 0 && k < fold.kept.classes) {
      *fold.kept.at(int(i), k / Kept::kPlane, Kept::order(k % Kept::kPlane)) = Kept::kNothingBits;
    }
  }
  if (fold.pushes.data) merge_pushes(p, fold, i, whole, nearest_e);
  if (fold.team.rank() == 0) row.shift = whole.shift, row.nearest = nearest;

  const float log_sum = whole.shift * kLn2 + log_(whole.sum);
  const Sums<float> sums = whole.sum == 0 ? empty_sums<float>() : one_column(log_sum);
  return nearest.label < 0 ? sums : merge(sums, one_column(nearest.z));
}

constexpr int kResident = 2;

STUDENT_KERNEL(kResident) fold_kernel(Problem<float> p, Fold fold) {
  const int64_t i = fold.team.row(blockIdx.x);
  const Sums<float> sums = i < p.batch ? fold_row(p, fold, i) : empty_sums<float>();
  __syncwarp();
  const bool writes = i < p.batch && fold.team.rank() == 0;
  if (fold.of_block) {
    reduce_rows(p, writes ? close_and_tally(p, i, sums, {}) : Tally<float>{}, fold.of_block);
  } else if (writes) {
    p.own.sums[i] = sums;
  }
}

}  // namespace

void FusedStep::fold(const Parts& parts, bool closes) {
  // A wide row gets a whole block, but only if those all fit the card at once.
  const bool wide = Teams::for_rows_of<float>(p_.dim).bits == Teams::kOfBlock;
  const bool few = p_.batch <= kResident * card_.processors;
  const Teams team{wide && few ? Teams::kOfBlock : Teams::kOfWarp};
  const int64_t blocks = team.blocks(p_.batch);
  Tally<float>* of_block = closes ? scratch<Tally<float>>(blocks) : nullptr;
  stream_.launch(fold_kernel, blocks, p_, Fold{team, parts, pushes_, kept_, of_block});
}

}  // namespace student::cuda
