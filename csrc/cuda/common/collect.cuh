// From a chunk's products to gradients: out of the tile's scale, through the normalisation, and
// with the slots added.
#pragma once

#include "cuda/common/pulls.cuh"
#include "cuda/common/scale.cuh"
#include "cuda/common/team.cuh"

namespace student::cuda {

// A launch's first blocks take the features' rows and the gradient of n. The others take the means.
struct CollectGrid {
  Teams teams;
  int64_t feature_blocks, dof_blocks;

  template <class T>
  static CollectGrid of(const Problem<T>& p, const Gradients<T>& g, const Chunk& chunk) {
    const Teams teams = Teams::for_rows_of<T>(p.dim);
    const bool last = chunk.first + chunk.width == p.classes;
    const bool features = g.features.data && (last || g.feature_part.data);
    return {teams, features ? teams.blocks(p.batch) : 0,
            g.dof ? ceil_div(chunk.width, kThreads) : 0};
  }

  STUDENT_INLINE int64_t blocks() const { return feature_blocks + dof_blocks; }
};

// One pack of row i of tile * operand_means, over all chunks so far.
template <class T>
STUDENT_DEVICE Pack<T> feature_sum(const Gradients<T>& g, int64_t i, int64_t column, int left) {
  Pack<T> sum = read<T>(wide_at<T>(g.feature_sum, i, column), left);
  if (g.feature_part.data) {
    const Pack<T> part = read<T>(wide_at<T>(g.feature_part, i, column), left);
    STUDENT_EACH(T, e) sum[e] += part[e];
  }
  return sum;
}

// Adds row i of the other splits to that of the first.
template <class T>
STUDENT_DEVICE void add_splits(const Problem<T>& p, const Gradients<T>& g, Teams team, int64_t i,
                               int splits) {
  team.for_packs<T>(p.dim, [&](int64_t column, int) {
    Pack<T> sum = filled(T(0));
#pragma unroll 4
    for (int split = 0; split < splits; ++split) {
      const Pack<T> part = read_whole<T>(wide_at<T>(g.feature_sum, split * p.batch + i, column));
      STUDENT_EACH(T, e) sum[e] += part[e];
    }
    write_whole(wide_at<T>(g.feature_sum, i, column), sum);
  });
}

// `factor` turns the row's feature_sum into a gradient.
template <class T>
STUDENT_DEVICE void finish_feature(const Problem<T>& p, const Gradients<T>& g, Teams team,
                                   int64_t i, T factor, int pulls) {
  // Of the unit feature. It is worked out twice, since a saved feature_sum must not be written.
  const auto unit_grad = [&](int64_t column, int left, const Pack<T>& unit) {
    Pack<T> sum = feature_sum(g, i, column, left);
    STUDENT_EACH(T, e) sum[e] *= factor;
#pragma unroll 1
    for (int j = 0; j < pulls; ++j) {
      const Pull<T> pull = pull_of_slot(p, g, i, j);
      if (pull.k == p.classes) continue;
      const Pack<T> mean = load_unit(p.means, pull.k, column, left, p.inv_norm[pull.k]);
      // The projection removes x again. It keeps digits beside a unit mean, and swamps a short one.
      const T beside = p.deficit[pull.k] == 0;
      STUDENT_EACH(T, e) sum[e] += pull.force * (beside * unit[e] - mean[e]);
    }
    return sum;
  };
  const bool counted = p.row[i].counted;
  T total = 0;
  const T along = team.sum<T>(counted ? p.dim : 0, [&](int64_t column, int left) {
    const Pack<T> unit = load_feature(p, i, column, left), sum = unit_grad(column, left, unit);
    STUDENT_EACH(T, e) total += e < left ? sum[e] : T(0);
    return dot(sum, unit);
  });
  const T shift = p.spec.centred ? team.across(total) / T(p.dim) : T(0);
  team.for_packs<T>(p.dim, [&](int64_t column, int left) {
    Pack<T> grad = filled(T(0));
    if (counted) {
      const Pack<T> unit = load_feature(p, i, column, left), sum = unit_grad(column, left, unit);
      STUDENT_EACH(T, e) grad[e] = p.row[i].inv_norm * ((sum[e] - shift) - along * unit[e]);
    }
    store(g.features, i, column, left, grad);
  });
}

// Column c of one of the tile's sums, over all groups of rows.
template <class T>
STUDENT_DEVICE T sum_of_groups(const Backward<T>& backward, const T* parts, const Chunk& chunk,
                               int64_t c) {
  T sum = 0;
#pragma unroll 8
  for (int group = 0; group < backward.groups; ++group) sum += parts[group * chunk.width + c];
  return sum;
}

template <class T>
STUDENT_DEVICE void finish_dof(const Problem<T>& p, const Gradients<T>& g, const Chunk& chunk,
                               const Backward<T>& backward, int64_t c, T from_tile) {
  const int64_t k = chunk.first + c;
  const Pulls<T>& pulls = backward.pulls;
  T sum = from_tile * sum_of_groups(backward, backward.dof_parts, chunk, c);
  walk(
      pulls, range_of(pulls, k), [&](const Pull<T>& pull) { sum += pull.dof; },
      [&](int64_t segment) { sum += pulls.dof_sums[segment]; });
  g.dof[k] = sum * p.dof_slope(k);
}

template <class T>
STUDENT_DEVICE void collect_all_but_means(const Problem<T>& p, const Gradients<T>& g,
                                          const Chunk& chunk, const Backward<T>& backward,
                                          const CollectGrid& grid) {
  const TileScale<T> scale(p, g, backward);
  const Teams team = grid.teams;
  const int64_t block = blockIdx.x;
  if (block < grid.feature_blocks) {
    const int64_t i = team.row(block);
    if (i >= p.batch) return;
    if (chunk.first + chunk.width == p.classes) {
      if (backward.splits > 1) add_splits(p, g, team, i, backward.splits);
      const T factor = scale.from_tile * (backward.fused ? scale.of_kept(p, g, i) : T(1));
      return finish_feature(p, g, team, i, factor, backward.pulls_of_row(p));
    }
    team.for_packs<T>(p.dim, [&](int64_t column, int left) {
      write(wide_at<T>(g.feature_sum, i, column), left, feature_sum(g, i, column, left));
    });
  } else {
    const int64_t c = thread_index(block - grid.feature_blocks);
    if (c < chunk.width) finish_dof(p, g, chunk, backward, c, scale.from_tile);
  }
}

// One pack of class k's gradient. `part` is that pack of tile' * unit_features, `along` the whole
// row's component along the mean, `factor` what makes a gradient of them, and `range` the class's
// pulls.
template <class T>
STUDENT_DEVICE void write_mean(const Problem<T>& p, const Gradients<T>& g, const Pulls<T>& pulls,
                               Range range, int64_t k, int64_t column, int left,
                               const Pack<T>& part, T along, T factor) {
  const T inv_norm = p.inv_norm[k];
  const Pack<T> radial = load_radial(p, k, column, left);
  Pack<T> sum = filled(T(0));
  walk(
      pulls, range, [&](const Pull<T>& pull) { add_pull(p, pull, radial, column, left, sum); },
      [&](int64_t segment) {
        const Pack<T> ahead = read<T>(wide_at<T>(pulls.mean_sums, segment, column), left);
        STUDENT_EACH(T, e) sum[e] += ahead[e];
      });
  STUDENT_EACH(T, e) sum[e] = inv_norm * sum[e] + factor * (part[e] - along * radial[e]);
  store(g.means, k, column, left, sum);
}

}  // namespace student::cuda
