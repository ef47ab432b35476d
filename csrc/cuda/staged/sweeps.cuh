// The two sweeps of the forward pass. One warp takes one part of one row of a chunk.
#pragma once

#include "cuda/staged/cells.cuh"

namespace student::cuda {

template <class T, bool kGeneral, class Use>
STUDENT_DEVICE void for_cells(const Problem<T>& p, const Chunk& chunk, int64_t i, int part,
                              Use use) {
  const int width = int(chunk.width), step = p.parts * kWarp * kPack<T>;
#pragma unroll 1
  for (int column = (part * kWarp + lane()) * kPack<T>; column < width; column += step) {
    const Pack<T> products = read_products<T>(chunk, i, column);
    const Columns<T> columns(p, chunk, column);
    use(columns, Cells<T, kGeneral>(p, columns, i, products));
  }
}

// JNPL's top class and runner-up, before `sums.top` has seen these columns.
template <class T>
STUDENT_DEVICE void track_top_two(Sums<T>& sums, const Pack<T>& z, int64_t first_class) {
  T top = sums.top;
  STUDENT_EACH(T, e) {
    sums.second = at_least(sums.second, at_most(z[e], top));
    if (z[e] > top) top = z[e], sums.top_class = first_class + e;
  }
}

template <class T, bool kGeneral>
STUDENT_DEVICE Sums<T> sweep_row(const Problem<T>& p, const Chunk& chunk, int64_t i, int part) {
  const bool top_two = kGeneral && p.spec.term == Term::kJNPL;
  Sums<T> sums = empty_sums<T>();
  for_cells<T, kGeneral>(p, chunk, i, part, [&](const Columns<T>& columns, const auto& cells) {
    T top = cells.z[0];
    STUDENT_EACH(T, e) top = Max{}(top, cells.z[e]);
    if (top_two && top > sums.second) track_top_two(sums, cells.z, p.offset + columns.first);
    raise_top(sums, top, p.spec.link);
    if (p.spec.term == Term::kAPL) {  // no other loss looks at the sum of ln p
      const Pack<T> z = cells.in_rest_or(0, cells.z);
      STUDENT_EACH(T, e) sums.z_sum += z[e];
    }
    Pack<T> f = cells.densities(sums.top);
    STUDENT_EACH(T, e) {
      if (cells.z[e] == sums.top) sums.ties += 1, f[e] = 0;
      sums.moment[0] += f[e];
    }
    if (p.bounded()) {
      STUDENT_EACH(T, e) add_higher_moments(sums, f[e]);
    }
  });
  return sums_across_warp(sums, p.spec.link, top_two);
}

template <class T>
STUDENT_DEVICE DenseSums<T> weigh_row(const Problem<T>& p, const Chunk& chunk, int64_t i,
                                      int part) {
  const Row<T> row = p.row[i];
  const T center_weight = p.spec.center_weight;
  DenseSums<T> sums{};
  for_cells<T, true>(p, chunk, i, part, [&](const Columns<T>& columns, const auto& cells) {
    if (p.spec.term == Term::kRank) {
      STUDENT_EACH(T, e) sums.loss += T(cells.in_rest(e) && !(cells.z[e] <= row.label_z));
      return;
    }
    const Pack<T> f = cells.densities(row.top);
    for_weighted(p, row, columns, cells, f, [&](int e, T weight, BaseLoss<T> base, T slope) {
      const T g = weight * base.slope, follower = f[e] > row.lead_above ? T(0) : g;
      const T own = follower * slope;
      sums.loss += weight * (base.value + center_weight * cells.distance[e]);
      sums.weight += weight;
      sums.spread += weight * base.spread;
      sums.grad += follower;
      sums.grad_v += own;
      sums.lead_grad += g - follower;
      sums.largest = Max{}(sums.largest, fabs(own) + center_weight * fabs(weight));
    });
  });
  return {across_warp(sums.loss),          across_warp(sums.weight), across_warp(sums.spread),
          across_warp(sums.grad),          across_warp(sums.grad_v), across_warp(sums.lead_grad),
          across_warp(sums.largest, Max{})};
}

}  // namespace student::cuda
