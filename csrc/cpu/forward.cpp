#include <cstdio>
#include <new>

#include "cpu/kernels.h"
#include "cpu/pages.h"
#include "cpu/plain_strip.h"
#include "cpu/unit_rows.h"
#include "math/slots.h"

namespace student::cpu {
namespace {

// 1 / |x - centre| at any scale, and 0 for a zero row.
template <class T>
T inverse_length(const T* x, T centre, int64_t dim) {
  const auto squares = [=](T over) {
    return sum<T>(dim,
                  [=](int64_t c) { return (x[c] - centre) / over * ((x[c] - centre) / over); });
  };
  const T square = squares(1);
  if (is_safe_square(square) || square != square) return inverse_norm(square);
  T most = 0;
  for (int64_t c = 0; c < dim; ++c) most = at_least(most, magnitude(x[c] - centre));
  return most == 0 ? T(0) : inverse_norm(squares(most)) / most;
}

template <class T>
void check_dof(const Problem<T>& p) {
  const T* bad = std::find_if(p.dof, p.dof + p.classes, [](T n) { return n <= 0; });
  if (bad == p.dof + p.classes) return;
  char text[64];
  snprintf(text, sizeof text, "dof must be positive, but holds %g", double(*bad));
  throw std::invalid_argument(text);
}

// Merges a strip's z, of the classes from `first` on, into row i's best.
template <class T>
void keep_best(const Best<T>& best, int64_t i, const T* z, int64_t first, int width) {
  T* kept = best.z + i * best.count;
  int64_t* classes = best.classes + i * best.count;
  for (int c = 0; c < width; ++c) {
    int at = best.count - 1;
    if (c % kLanes == 0 && !(largest<T>(kLanes, [&](int l) { return z[c + l]; }) > kept[at])) {
      c += kLanes - 1;
    } else if (z[c] > kept[at]) {
      for (; at > 0 && z[c] > kept[at - 1]; --at) {
        kept[at] = kept[at - 1];
        classes[at] = classes[at - 1];
      }
      kept[at] = z[c];
      classes[at] = first + c;
    }
  }
}

template <class T>
STUDENT_WIDE void prepare_classes(const Problem<T>& p, int64_t begin, int64_t end) {
  const Spec<T> spec = p.spec;
  const T cool = p.coolness();
  for (int64_t k = begin; k < end; k += kLanes) {
    // Whole vectors only, so that a class's terms do not depend on where a thread's range ends.
    const int count = int(std::min<int64_t>(kLanes, end - k));
    T n[kLanes], prior[kLanes];
    T peak[kLanes], power[kLanes], inv_dof[kLanes], peak_slope[kLanes], lift[kLanes];
    for (int l = 0; l < kLanes; ++l) {
      n[l] = l < count ? dof_from_raw(spec, p.dof[k + l]).value : 1;
      prior[l] = l < count ? p.prior_of(k + l) : 1;
    }
    STUDENT_SIMD for (int l = 0; l < kLanes; ++l) {
      const ClassTerms<T> terms = p.terms_from(n[l], prior[l], cool);
      peak[l] = terms.peak;
      power[l] = terms.power;
      inv_dof[l] = terms.inv_dof;
      peak_slope[l] = terms.peak_slope;
      lift[l] = terms.lift;
    }
    std::copy_n(peak, count, p.peak + k);
    std::copy_n(power, count, p.power + k);
    std::copy_n(inv_dof, count, p.inv_dof + k);
    std::copy_n(peak_slope, count, p.peak_slope + k);
    std::copy_n(lift, count, p.lift + k);
  }

  RowBuffer<T> means(p.means, p.dim), units(p.operand_means, p.dim);
  for (int64_t k = begin; k < end; ++k) {
    const T* mean = means.read(k);
    const MeanNorm<T> norm = mean_norm(inverse_length(mean, T(0), p.dim), spec.shortest);
    const T inv_norm = p.inv_norm[k] = norm.inv_norm;
    p.deficit[k] = norm.deficit;
    if (!p.copies_means()) continue;
    T* unit = units.blank(k);
    STUDENT_SIMD for (int64_t c = 0; c < p.dim; ++c) unit[c] = mean[c] * inv_norm;
    units.commit(k);
  }
}

// Starts row i's records, and returns whether it counts. `t` is its dense target, if it has one.
template <class T>
bool read_target(const Problem<T>& p, int64_t i, const T* t) {
  if (t) {
    const int64_t y = argmax(t, p.classes);
    p.slot[i * p.slots] = {y, t[y], 0, 0, 0, 0};
  } else {
    read_labels(p, i);
  }
  // It is built in place, since a copy would wait for the narrow stores before it.
  new (p.row + i) Row<T>(complete_slots(p, i, [t](int64_t k) { return t ? t[k] : T(0); }));
  p.own.sums[i] = empty_sums<T>();
  p.own.dense[i] = {};
  for (int j = 0; j < p.best.count; ++j) {
    p.best.z[i * p.best.count + j] = -T(INFINITY);
    p.best.classes[i * p.best.count + j] = j;  // which stay where every z is NaN
  }
  if (p.row[i].counted) return true;
  std::fill_n(p.own.found + i * p.slots, p.slots, Found<T>{});
  clear(p.unit_features, i, 0, p.dim);
  return false;
}

// Sets each row's centre and norm.
template <class T>
STUDENT_WIDE void measure(const Problem<T>& p, const Turn& turn, RowBuffer<T>& features,
                          TurnLanes<T>& sums) {
  T centre[kTurn] = {}, inv_norm[kTurn];
  if (p.spec.centred) {
    // The average is taken about the first entry, so that equal entries centre to exact zeros.
    turn.each([&](int64_t i, int r) {
      const T *x = features.read(i), first = centre[r] = x[0];
      sum_in_lanes(p.dim, sums[r], [=](int64_t c) { return x[c] - first; });
    });
    const auto total = sums.fold();
    STUDENT_VECTOR for (int r = 0; r < kTurn; ++r) centre[r] += total[r] / T(p.dim);
  }
  turn.each([&](int64_t i, int r) {
    const T *x = features.read(i), own = p.row[i].centre = centre[r];
    sum_in_lanes(p.dim, sums[r], [=](int64_t c) { return (x[c] - own) * (x[c] - own); });
  });
  const auto square = sums.fold();
  STUDENT_VECTOR for (int r = 0; r < kTurn; ++r) inv_norm[r] = inverse_norm(square[r]);
  turn.each([&](int64_t i, int r) {
    p.row[i].inv_norm = is_safe_square(square[r])
                            ? inv_norm[r]
                            : inverse_length(features.read(i), centre[r], p.dim);
  });
}

// Sets the Found of each row's slot j. The same pass over a row leaves its unit features.
template <class T>
STUDENT_WIDE void find_slots(const Problem<T>& p, const Turn& turn, int j, UnitRows<T>& units,
                             RowBuffer<T>& means, TurnLanes<T>& sums) {
  T row_norm[kTurn] = {}, target[kTurn] = {}, deficit[kTurn] = {};
  T peak[kTurn] = {}, power[kTurn] = {}, inv_dof[kTurn] = {};
  turn.each([&](int64_t i, int r) {
    const Slot<T>& slot = p.slot[i * p.slots + j];
    const int64_t k = p.holds(slot.label) ? slot.label - p.offset : 0;  // else any class will do
    row_norm[r] = p.row[i].inv_norm, target[r] = slot.target, deficit[r] = p.deficit[k];
    peak[r] = p.peak[k], power[r] = p.power[k], inv_dof[r] = p.inv_dof[k];
    const T *mean = means.read(k), inv_norm = p.inv_norm[k];
    sum_in_lanes(p.dim, sums[r], [=, unit = units.entries(i)](int64_t c) {
      const T difference = unit(c) - mean[c] * inv_norm;
      return difference * difference;
    });
    if (j == 0) units.commit(i);
  });
  T d[kTurn], z[kTurn];
  const auto square = sums.fold();
  STUDENT_VECTOR for (int r = 0; r < kTurn; ++r) {
    d[r] = distance_from_difference(square[r], row_norm[r], deficit[r], p.spec.scale);
    z[r] = find_slot<T>(p, {p.offset, target[r]}, {peak[r], power[r], inv_dof[r]}, d[r]).z;
  }
  turn.each([&](int64_t i, int r) {
    const int64_t at = i * p.slots + j, k = p.slot[at].label - p.offset;
    p.own.found[at] = {};
    if (p.holds(p.slot[at].label)) p.own.found[at] = {d[r], z[r], p.weight_of(k), p.lift[k]};
  });
}

template <class T>
STUDENT_WIDE void prepare_rows(const Problem<T>& p, int64_t begin, int64_t end) {
  RowBuffer<T> features(p.features, p.dim), means(p.means, p.dim), dense(p.dense, p.classes);
  UnitRows<T> units(p);
  TurnLanes<T> sums;
  const auto counts = [&](int64_t i) {
    return read_target(p, i, p.dense.data ? dense.read(i) : nullptr);
  };
  for_each_turn(begin, end, p.dim, counts, [&](const Turn& turn) {
    measure(p, turn, features, sums);
    for (int j = 0; j < p.slots; ++j) find_slots(p, turn, j, units, means, sums);
    if (p.slots == 0) turn.each([&](int64_t i, int) { units.compute(i), units.commit(i); });
  });
}

// Calls use(column, begin, end) for every strip and range of rows; a row's come in class order.
template <class T, class Use>
void for_each_strip(const Problem<T>& p, const Chunk& chunk, Use use) {
  parallel<T>(p.batch, 15 + chunk.width / 2, [&](int64_t begin, int64_t end) STUDENT_WIDE {
    for (int64_t column = 0; column < chunk.width; column += kStrip) use(column, begin, end);
  });
}

}  // namespace

template <class T>
void CpuKernels<T>::prepare(const Problem<T>& p) {
  if (p.labels) check_labels(p.labels, p.batch * p.given, p.total, p.spec.ignore_index);
  if (p.spec.dof_rule == DofRule::kItself) check_dof(p);
  ask_for_huge_pages(p.kept, p.batch * p.kept_classes * size_of(p.product));
  parallel<T>(p.classes, 10 + p.dim / 12,
              [&](int64_t begin, int64_t end) { prepare_classes(p, begin, end); });
  parallel<T>(p.batch, 20 + p.dim / 6 + (p.dense.data ? p.classes / 8 : 0),
              [&](int64_t begin, int64_t end) { prepare_rows(p, begin, end); });
}

template <class T>
void CpuKernels<T>::sweep(const Problem<T>& p, const Chunk& chunk) {
  for_each_strip(p, chunk, [&](int64_t column, int64_t begin, int64_t end) {
    with_strip(p, chunk, column, [&](auto&& strip) {
      strip.sweep(begin, end, [&](int64_t i, const T* z, T top) {
        if (p.best.count && top > p.best.z[(i + 1) * p.best.count - 1]) {
          keep_best(p.best, i, z, strip.first(), strip.width());
        }
      });
    });
  });
}

template <class T>
void CpuKernels<T>::weigh(const Problem<T>& p, const Chunk& chunk) {
  for_each_strip(p, chunk, [&](int64_t column, int64_t begin, int64_t end) {
    Strip<T>(p, chunk, column).weigh(begin, end);
  });
}

#define STUDENT_INSTANTIATE(T)                                         \
  template void CpuKernels<T>::prepare(const Problem<T>&);             \
  template void CpuKernels<T>::sweep(const Problem<T>&, const Chunk&); \
  template void CpuKernels<T>::weigh(const Problem<T>&, const Chunk&);
STUDENT_INSTANTIATE(float)
STUDENT_INSTANTIATE(double)

}  // namespace student::cpu
