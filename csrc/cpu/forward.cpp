#include "cpu/kernels.h"
#include "cpu/pages.h"
#include "cpu/plain_strip.h"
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

// It is taken about the first entry, so that a row of equal entries centres to exact zeros.
template <class T>
T average(const T* x, int64_t dim) {
  return x[0] + sum<T>(dim, [=](int64_t c) { return x[c] - x[0]; }) / T(dim);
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
void prepare_classes(const Problem<T>& p, int64_t begin, int64_t end) {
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

template <class T>
void read_targets(const Problem<T>& p, int64_t begin, int64_t end) {
  RowBuffer<T> dense(p.dense, p.classes);
  for (int64_t i = begin; i < end; ++i) {
    const T* t = p.dense.data ? dense.read(i) : nullptr;
    if (t) {
      const int64_t y = argmax(t, p.classes);
      p.slot[i * p.slots] = {y, t[y], 0, 0, 0, 0};
    } else {
      read_labels(p, i);
    }
    p.row[i] = complete_slots(p, i, [t](int64_t k) { return t ? t[k] : T(0); });
    p.own.sums[i] = empty_sums<T>();
    p.own.dense[i] = {};
    for (int j = 0; j < p.slots; ++j) p.own.found[i * p.slots + j] = {};
    for (int j = 0; j < p.best.count; ++j) {
      p.best.z[i * p.best.count + j] = -T(INFINITY);
      p.best.classes[i * p.best.count + j] = j;  // which stay where every z is NaN
    }
    if (!p.row[i].counted) clear(p.unit_features, i, 0, p.dim);
  }
}

// Calls use(the slot's place, its class) for those of row i's slots whose class is held here.
template <class T, class Use>
void for_each_held_slot(const Problem<T>& p, int64_t i, Use use) {
  for (int64_t at = i * p.slots; at < (i + 1) * p.slots; ++at) {
    if (p.holds(p.slot[at].label)) use(at, p.slot[at].label - p.offset);
  }
}

// The unit features, and each slot's Found.
template <class T>
void prepare_rows(const Problem<T>& p, int64_t begin, int64_t end) {
  RowBuffer<T> features(p.features, p.dim), means(p.means, p.dim), units(p.unit_features, p.dim);
  const auto centre = [&](int64_t i, int) {
    if (p.spec.centred) p.row[i].centre = average(features.read(i), p.dim);
  };
  const auto measure = [&](int64_t i, int) {
    p.row[i].inv_norm = inverse_length(features.read(i), p.row[i].centre, p.dim);
  };
  const auto distances = [&](int64_t i, int) {
    const T *x = features.read(i), centre = p.row[i].centre, x_norm = p.row[i].inv_norm;
    T* unit = units.blank(i);
    STUDENT_SIMD for (int64_t c = 0; c < p.dim; ++c) unit[c] = (x[c] - centre) * x_norm;
    units.commit(i);
    for_each_held_slot(p, i, [&](int64_t at, int64_t k) {
      const T *mean = means.read(k), inv_norm = p.inv_norm[k];
      const T square = sum<T>(p.dim, [=](int64_t c) {
        const T difference = unit[c] - mean[c] * inv_norm;
        return difference * difference;
      });
      p.own.found[at].distance =
          distance_from_difference(square, x_norm, p.deficit[k], p.spec.scale);
    });
  };
  const auto densities = [&](int64_t i, int) {
    for_each_held_slot(p, i, [&](int64_t at, int64_t k) {
      p.own.found[at] = find_slot(p, p.slot[at], p.terms(k), p.own.found[at].distance);
    });
  };
  in_turns(p, begin, end, centre, measure, distances, densities);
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
  if (p.labels) check_labels(p.labels, p.batch * p.given, p.total, p.spec.ignore_index);
  ask_for_huge_pages(p.kept, p.batch * p.kept_classes * size_of(p.product));
  parallel<T>(p.classes, 10 + p.dim / 4,
              [&](int64_t begin, int64_t end) { prepare_classes(p, begin, end); });
  parallel<T>(p.batch, 50 + p.dim + (p.dense.data ? p.classes / 8 : 0),
              [&](int64_t begin, int64_t end) {
                read_targets(p, begin, end);
                prepare_rows(p, begin, end);
              });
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
    Strip<T>(p, chunk, column).weigh(begin, end);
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
