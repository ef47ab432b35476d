// The first launch. Its blocks take the batch's rows, the class terms or the means. None can wait
// for another, so a row works out the norm and the terms of its slots' classes for itself.
#include "cuda/common/distance.cuh"
#include "math/slots.h"

#undef NDEBUG  // the label check is part of the interface
#include <assert.h>

namespace student::cuda {
namespace {

struct PrepareGrid {
  Teams row_teams, mean_teams;
  int64_t row_blocks, term_blocks;
};

template <class T>
STUDENT_DEVICE ClassTerms<T> terms_of(const Problem<T>& p, int64_t k) {
  return p.terms_from(dof_from_raw(p.spec, p.dof[k]).value, p.prior_of(k), p.coolness());
}

// It is taken about the first entry, so that a row of equal entries centres to exact zeros.
template <class T>
STUDENT_DEVICE T average_feature(const Problem<T>& p, Teams team, int64_t i) {
  const T first = load<T>(p.features, i, 0, 1)[0];
  const T sum = team.sum<T>(p.dim, [&](int64_t column, int left) {
    return dot(load_centred(p.features, i, column, left, first, T(1)), filled(T(1)));
  });
  return first + sum / T(p.dim);
}

// 1 / |row - centre| at any scale, 0 for a zero row, and NaN where the result is beyond T.
template <class T>
STUDENT_DEVICE T inverse_norm_of(const Problem<T>& p, Teams team, const Matrix& rows, int64_t i,
                                 T centre) {
  T shrink = 1;
#pragma unroll 1
  for (bool again = false;; again = true) {
    T most = 0;
    const T square = team.sum<T>(p.dim, [&](int64_t column, int left) {
      const Pack<T> x = load_centred(rows, i, column, left, centre, shrink);
      STUDENT_EACH(T, e) most = Max{}(most, fabs(x[e]));
      return dot(x, x);
    });
    const T inv_norm = inverse_norm(square) * shrink;
    if (again) return inv_norm > 0 ? inv_norm : T(NAN);
    if (is_safe_square(square) || square != square) return inv_norm;
    most = team.across(most, Max{});
    if (most == 0) return 0;
    shrink = 1 / most;
  }
}

template <class T>
STUDENT_DEVICE MeanNorm<T> norm_of_mean(const Problem<T>& p, Teams team, int64_t k) {
  return mean_norm(inverse_norm_of(p, team, p.means, k, T(0)), p.spec.shortest);
}

// With the zeros that fill up a padded row.
template <class T>
STUDENT_DEVICE void store_operand(const Matrix& rows, int64_t i, int64_t column,
                                  const Pack<T>& pack) {
  store(rows, i, column, int(at_most<int64_t>(rows.pitch - column, kPack<T>)), pack);
}

// The lowest index of the largest weight in row i of a dense target.
template <class T>
STUDENT_DEVICE int64_t strongest_class(const Problem<T>& p, Teams team, int64_t i) {
  T best = -T(INFINITY);
  int64_t y = 0;
  team.for_packs<T>(p.classes, [&](int64_t column, int left) {
    const Pack<T> t = load_target<T>(p.dense, i, column, left);
    STUDENT_EACH(T, e) {
      if (e < left && t[e] > best) best = t[e], y = column + e;
    }
  });
  return team.across(best == team.across(best, Max{}) ? y : p.classes, Min{});
}

template <class T>
STUDENT_DEVICE void fill_slots(const Problem<T>& p, Teams team, int64_t i) {
  const int64_t y = p.dense.data ? strongest_class(p, team, i) : 0;
  if (team.rank() != 0) return;
  const auto t = [&](int64_t k) { return p.dense.data ? load_target<T>(p.dense, i, k, 1)[0] : 0; };
  if (p.dense.data) {
    p.slot[i * p.slots] = {y, t(y), 0, 0, 0, 0};
  } else {
    const bool labels_in_range = read_labels(p, i) < 0;
    assert(labels_in_range && "target holds a label outside [0, num_classes)");
  }
  p.row[i] = complete_slots(p, i, t);
}

template <class T>
STUDENT_DEVICE void prepare_row(const Problem<T>& p, Teams team, int64_t i) {
  for (int part = team.rank(); part < p.parts; part += team.size()) {
    p.own.sums[part * p.batch + i] = empty_sums<T>();
    p.own.dense[part * p.batch + i] = {};
  }
  const T centre = p.spec.centred ? average_feature(p, team, i) : T(0);
  const T inv_norm = inverse_norm_of(p, team, p.features, i, centre);
  fill_slots(p, team, i);
  team.sync();

  const bool counted = p.row[i].counted;
  if (counted && team.rank() == 0) p.row[i].centre = centre, p.row[i].inv_norm = inv_norm;
  team.for_packs<T>(p.dim, [&](int64_t column, int left) {
    store_operand(
        p.unit_features, i, column,
        counted ? load_centred(p.features, i, column, left, centre, inv_norm) : filled(T(0)));
  });

  for (int64_t at = i * p.slots; at < (i + 1) * p.slots; ++at) {
    if (!p.holds(p.slot[at].label)) {
      if (team.rank() == 0) p.own.found[at] = {};
      continue;
    }
    const int64_t k = p.slot[at].label - p.offset;
    const T d = exact_distance(p, team, i, centre, inv_norm, k, norm_of_mean(p, team, k));
    if (team.rank() == 0) p.own.found[at] = find_slot(p, p.slot[at], terms_of(p, k), d);
  }
}

template <class T>
STUDENT_DEVICE void prepare_terms(const Problem<T>& p, int64_t k) {
  if (k == 0) p.totals->ticket = 0;
  const ClassTerms<T> terms = terms_of(p, k);
  p.peak[k] = terms.peak;
  p.power[k] = terms.power;
  p.inv_dof[k] = terms.inv_dof;
  p.peak_slope[k] = terms.peak_slope;
  p.lift[k] = terms.lift;
}

template <class T>
STUDENT_DEVICE void prepare_mean(const Problem<T>& p, Teams team, int64_t k) {
  const bool padding = k >= p.classes;
  const MeanNorm<T> norm = padding ? MeanNorm<T>{} : norm_of_mean(p, team, k);
  if (!padding && team.rank() == 0) p.inv_norm[k] = norm.inv_norm, p.deficit[k] = norm.deficit;
  if (!p.copies_means()) return;
  team.for_packs<T>(p.dim, [&](int64_t column, int left) {
    store_operand(p.operand_means, k, column,
                  padding ? filled(T(0)) : load_unit(p.means, k, column, left, norm.inv_norm));
  });
}

template <class T>
STUDENT_KERNEL(resident<T>(4))
prepare_kernel(Problem<T> p, PrepareGrid grid) {
  const int64_t block = blockIdx.x;
  if (block < grid.row_blocks) {
    const int64_t i = grid.row_teams.row(block);
    if (i < p.batch) prepare_row(p, grid.row_teams, i);
  } else if (block < grid.row_blocks + grid.term_blocks) {
    const int64_t k = thread_index(block - grid.row_blocks);
    if (k < p.classes) prepare_terms(p, k);
  } else {
    const int64_t k = grid.mean_teams.row(block - grid.row_blocks - grid.term_blocks);
    if (k < p.padded(p.classes)) prepare_mean(p, grid.mean_teams, k);
  }
}

}  // namespace

template <class T>
void CudaKernels<T>::prepare(const Problem<T>& p) {
  const Teams rows = Teams::for_rows_of<T>(std::max(p.dim, p.dense.data ? p.classes : 0));
  const Teams means = Teams::for_rows_of<T>(p.dim);
  const PrepareGrid grid{rows, means, rows.blocks(p.batch), ceil_div(p.classes, kThreads)};
  stream_.launch(prepare_kernel<T>,
                 grid.row_blocks + grid.term_blocks + means.blocks(p.padded(p.classes)), p, grid);
}

template class CudaKernels<float>;
template class CudaKernels<double>;

}  // namespace student::cuda
