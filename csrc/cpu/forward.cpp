#include "cpu/kernels.h"
#include "cpu/pages.h"
#include "cpu/plain_strip.h"
#include "math/slots.h"

namespace student::cpu {
namespace {

template <class T>
void prepare_classes(const Problem<T>& p, int64_t begin, int64_t end) {
  const DofRule rule = p.spec.dof_rule;
  const T delta = p.delta;
  for (int64_t k = begin; k < end; k += kLanes) {
    // Whole vectors only, so that a class's terms do not depend on where a thread's range ends.
    const int count = int(std::min<int64_t>(kLanes, end - k));
    T n[kLanes], peak[kLanes], power[kLanes], inv_dof[kLanes], peak_slope[kLanes];
    for (int l = 0; l < kLanes; ++l) n[l] = l < count ? dof_from_raw(rule, p.dof[k + l]).value : 1;
    STUDENT_SIMD for (int l = 0; l < kLanes; ++l) {
      const ClassTerms<T> terms = class_terms(n[l], delta);
      peak[l] = terms.peak;
      power[l] = terms.power;
      inv_dof[l] = terms.inv_dof;
      peak_slope[l] = terms.peak_slope;
    }
    std::copy_n(peak, count, p.peak + k);
    std::copy_n(power, count, p.power + k);
    std::copy_n(inv_dof, count, p.inv_dof + k);
    std::copy_n(peak_slope, count, p.peak_slope + k);
  }

  RowBuffer<T> means(p.means, p.dim), units(p.operand_means, p.dim);
  for (int64_t k = begin; k < end; ++k) {
    const T* mean = means.read(k);
    const T inv_norm = p.inv_norm[k] = inverse_norm(dot(mean, mean, p.dim));
    if (!p.copies_means()) continue;
    T* unit = units.blank(k);
    STUDENT_SIMD for (int64_t c = 0; c < p.dim; ++c) unit[c] = mean[c] * inv_norm;
    units.commit(k);
  }
}

template <class T>
void prepare_rows(const Problem<T>& p, int64_t begin, int64_t end) {
  RowBuffer<T> features(p.features, p.dim), means(p.means, p.dim), units(p.unit_features, p.dim);
  RowBuffer<T> dense(p.dense, p.classes);
  for (int64_t i = begin; i < end; ++i) {
    Slot<T>* slot = p.slot + i * p.slots;
    const T* t = p.dense.data ? dense.read(i) : nullptr;
    if (t) {
      const int64_t y = argmax(t, p.classes);
      slot[0] = {y, t[y], 0, 0, 0, 0};
    } else {
      read_labels(p, i);
    }
    Row<T>& row = p.row[i] = complete_slots(p, i, [t](int64_t k) { return t ? t[k] : T(0); });
    p.own.sums[i] = empty_sums<T>();
    p.own.dense[i] = {};

    T* unit = units.blank(i);
    if (row.counted) {
      const T* x = features.read(i);
      const T inv_norm = row.inv_norm = inverse_norm(dot(x, x, p.dim));
      STUDENT_SIMD for (int64_t c = 0; c < p.dim; ++c) unit[c] = x[c] * inv_norm;
    } else {
      std::fill_n(unit, p.dim, T(0));
    }
    units.commit(i);

    for (int j = 0; j < p.slots; ++j) {
      Found<T>& found = p.own.found[i * p.slots + j] = {};
      if (!p.holds(slot[j].label)) continue;
      const int64_t k = slot[j].label - p.offset;
      const T *mean = means.read(k), inv_norm = p.inv_norm[k];
      const T square = sum<T>(p.dim, [=](int64_t c) {
        const T difference = unit[c] - mean[c] * inv_norm;
        return difference * difference;
      });
      const T d = distance_from_difference(square, row.inv_norm, inv_norm, p.spec.scale);
      found = find_slot(p, slot[j], p.terms(k), d);
    }
  }
}

// Calls use(strip, i) for the counted rows in [begin, end).
template <class T, class AnyStrip, class Use>
void for_each_row(const Problem<T>& p, AnyStrip&& strip, int64_t begin, int64_t end, Use use) {
  for (int64_t i = begin; i < end; ++i) {
    if (!p.row[i].counted) continue;
    strip.load(i);
    use(strip, i);
  }
}

// Calls use(column, begin, end) for every strip and range of rows; a row's come in class order.
template <class T, class Use>
void for_each_strip(const Problem<T>& p, const Chunk& chunk, Use use) {
  parallel<T>(p.batch, 50 + chunk.width, [&](int64_t begin, int64_t end) {
    for (int64_t column = 0; column < chunk.width; column += kStrip) use(column, begin, end);
  });
}

}  // namespace

template <class T>
void CpuKernels<T>::prepare(const Problem<T>& p) {
  check_labels(p);
  ask_for_huge_pages(p.kept, p.batch * p.kept_classes * size_of(p.product));
  parallel<T>(p.classes, 10 + p.dim / 4,
              [&](int64_t begin, int64_t end) { prepare_classes(p, begin, end); });
  parallel<T>(p.batch, 50 + p.dim + (p.dense.data ? p.classes / 8 : 0),
              [&](int64_t begin, int64_t end) { prepare_rows(p, begin, end); });
}

template <class T>
void CpuKernels<T>::sweep(const Problem<T>& p, const Chunk& chunk) {
  const auto add = [&](auto& strip, int64_t i) {
    Sums<T>& sums = p.own.sums[i];
    const Sums<T> more = strip.sums(sums.second);
    sums = strip.is_first() ? more : merge(sums, more);
  };
  for_each_strip(p, chunk, [&](int64_t column, int64_t begin, int64_t end) {
    with_strip(p, chunk, column, [&](auto&& strip) { for_each_row(p, strip, begin, end, add); });
  });
}

template <class T>
void CpuKernels<T>::settle(const Problem<T>& p) {
  parallel<T>(p.batch, 100, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      if (p.row[i].counted) settle_row(p, i, merged(p, p.peers.sums, i), p.row[i]);
    }
  });
}

template <class T>
void CpuKernels<T>::weigh(const Problem<T>& p, const Chunk& chunk) {
  for_each_strip(p, chunk, [&](int64_t column, int64_t begin, int64_t end) {
    for_each_row(p, Strip<T>(p, chunk, column), begin, end, [&](Strip<T>& strip, int64_t i) {
      p.own.dense[i] = merge(p.own.dense[i], strip.dense_sums());
    });
  });
}

template <class T>
void CpuKernels<T>::close(const Problem<T>& p) {
  parallel<T>(p.batch, 200, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      if (!p.row[i].counted) continue;
      close_row(p, i, merged(p, p.peers.sums, i), merged(p, p.peers.dense, i), p.row[i]);
    }
  });
  double losses = 0, shares = 0;
  for (int64_t i = 0; i < p.batch; ++i) {
    if (p.spec.reduction == Reduction::kNone) p.loss[i] = p.row[i].loss;
    losses += p.row[i].loss;
    shares += p.row[i].share;
  }
  *p.totals = {reduction_factor(p.spec.reduction, T(shares)), 0, 0};
  if (p.spec.reduction != Reduction::kNone) *p.loss = T(losses * p.totals->factor);
}

#define STUDENT_INSTANTIATE(T)                                         \
  template void CpuKernels<T>::prepare(const Problem<T>&);             \
  template void CpuKernels<T>::sweep(const Problem<T>&, const Chunk&); \
  template void CpuKernels<T>::settle(const Problem<T>&);              \
  template void CpuKernels<T>::weigh(const Problem<T>&, const Chunk&); \
  template void CpuKernels<T>::close(const Problem<T>&);
STUDENT_INSTANTIATE(float)
STUDENT_INSTANTIATE(double)

}  // namespace student::cpu
