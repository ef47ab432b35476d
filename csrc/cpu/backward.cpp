#include <numeric>

#include "cpu/kernels.h"
#include "cpu/pages.h"
#include "cpu/plain_strip.h"
#include "math/slots.h"

namespace student::cpu {
namespace {

// A task of the tile is one strip of this many rows. Fixed, so that sums have one order.
constexpr int64_t kGroup = 64;

// Pulls in the order of their classes. Those of a chunk's column c run from starts[c] to
// starts[c + 1].
template <class T>
struct PullsByClass {
  std::vector<int64_t> starts;
  std::vector<const Pull<T>*> pulls;
};

// A counting sort of the pulls that fall in the chunk. It keeps the order within a class.
template <class T>
PullsByClass<T> sort_by_class(const Chunk& chunk, const std::vector<Pull<T>>& slots,
                              const std::vector<Pull<T>>& nearest) {
  const auto for_each = [&](auto use) {
    for (const auto* pulls : {&slots, &nearest}) {
      for (const Pull<T>& pull : *pulls) {
        const int64_t column = pull.column - chunk.first;
        if (column >= 0 && column < chunk.width) use(column, pull);
      }
    }
  };
  // A column's start lies one place ahead until its pulls have moved it on.
  PullsByClass<T> sorted{std::vector<int64_t>(chunk.width + 2)};
  for_each([&](int64_t column, const Pull<T>&) { ++sorted.starts[column + 2]; });
  std::partial_sum(sorted.starts.begin(), sorted.starts.end(), sorted.starts.begin());
  sorted.pulls.resize(sorted.starts.back());
  for_each([&](int64_t column, const Pull<T>& pull) {
    sorted.pulls[sorted.starts[column + 1]++] = &pull;
  });
  return sorted;
}

// Gradients of the chunk's means [begin, end): through the normalisation, plus their pulls.
template <class T>
void write_means(const Problem<T>& p, const Gradients<T>& g, const Chunk& chunk,
                 const PullsByClass<T>& by_class, int64_t begin, int64_t end) {
  RowBuffer<T> parts(g.mean_part, p.dim), out(g.means, p.dim);
  RowBuffer<T> means(p.means, p.dim), features(p.features, p.dim);
  for (int64_t column = begin; column < end; ++column) {
    const int64_t k = chunk.first + column;
    const T *part = parts.read(column), *mean = means.read(k), inv_norm = p.inv_norm[k];
    T* grad = out.blank(k);
    const T factor = p.copies_means() ? inv_norm : T(1);  // else it is in the tile already
    const T projected = p.deficit[k] == 0, along = projected * dot(part, mean, p.dim) * inv_norm;
    STUDENT_SIMD for (int64_t c = 0; c < p.dim; ++c) {
      grad[c] = factor * (part[c] - along * (mean[c] * inv_norm));
    }

    for (int64_t at = by_class.starts[column]; at < by_class.starts[column + 1]; ++at) {
      const Pull<T>* pull = by_class.pulls[at];
      const T *x = features.read(pull->row), centre = p.row[pull->row].centre;
      const T x_norm = p.row[pull->row].inv_norm;
      const T strength = pull->strength * p.spec.scale * inv_norm;
      const T gap = pull->distance / p.spec.scale;
      STUDENT_SIMD for (int64_t c = 0; c < p.dim; ++c) {
        const T unit = mean[c] * (projected * inv_norm);
        grad[c] += strength * ((unit - (x[c] - centre) * x_norm) - gap * unit);
      }
    }
    out.commit(k);
  }
}

// Adds a row's `count` pulls to the gradient of its unit feature.
template <class T>
void pull_feature(const Problem<T>& p, const Pull<T>* pulls, int64_t count, const T* x,
                  RowBuffer<T>& means, T* sum) {
  for (const Pull<T>* pull = pulls; pull < pulls + count; ++pull) {
    if (pull->column < 0) continue;
    const T *mean = means.read(pull->column), mean_norm = p.inv_norm[pull->column];
    // The row's own direction is projected out later. It keeps the digits next to a unit mean, but
    // would drown a short one.
    const T x_norm = p.deficit[pull->column] == 0 ? p.row[pull->row].inv_norm : T(0);
    const T strength = pull->strength * p.spec.scale;
    const T centre = p.row[pull->row].centre;
    STUDENT_SIMD for (int64_t c = 0; c < p.dim; ++c) {
      sum[c] += strength * ((x[c] - centre) * x_norm - mean[c] * mean_norm);
    }
  }
}

template <class T>
void add_feature_part(const Problem<T>& p, const Gradients<T>& g, bool first,
                      const std::vector<Pull<T>>& nearest, int64_t begin, int64_t end) {
  RowBuffer<T> parts(g.feature_part, p.dim), sums(g.feature_sum, p.dim);
  RowBuffer<T> means(p.means, p.dim), features(p.features, p.dim);
  const int64_t strips = nearest.size() / p.batch;
  for (int64_t i = begin; i < end; ++i) {
    T* sum = sums.blank(i);
    if (first) std::fill_n(sum, p.dim, T(0));
    const T* part = parts.read(i);
    STUDENT_SIMD for (int64_t c = 0; c < p.dim; ++c) sum[c] += part[c];
    if (strips) pull_feature(p, &nearest[i * strips], strips, features.read(i), means, sum);
  }
}

template <class T>
void write_features(const Problem<T>& p, const Gradients<T>& g, const Pull<T>* slots, int64_t begin,
                    int64_t end) {
  RowBuffer<T> sums(g.feature_sum, p.dim), out(g.features, p.dim);
  RowBuffer<T> means(p.means, p.dim), features(p.features, p.dim);
  for (int64_t i = begin; i < end; ++i) {
    if (!p.row[i].counted) clear(g.features, i, 0, p.dim);
  }
  T along[kTurn], shift[kTurn];
  const auto project = [&](int64_t i, int r) {
    const T *x = features.read(i), centre = p.row[i].centre;
    T* whole = sums.blank(i);
    pull_feature(p, slots + i * p.slots, p.slots, x, means, whole);
    along[r] = sum<T>(p.dim, [=](int64_t c) { return whole[c] * (x[c] - centre); });
    shift[r] = p.spec.centred ? sum<T>(p.dim, [=](int64_t c) { return whole[c]; }) / p.dim : 0;
  };
  const auto write = [&](int64_t i, int r) {
    const T *x = features.read(i), centre = p.row[i].centre, inv_norm = p.row[i].inv_norm;
    const T *whole = sums.blank(i), own = along[r] * inv_norm, average = shift[r];
    T* grad = out.blank(i);
    STUDENT_SIMD for (int64_t c = 0; c < p.dim; ++c) {
      grad[c] = inv_norm * ((whole[c] - average) - own * ((x[c] - centre) * inv_norm));
    }
    out.commit(i);
  };
  in_turns(p, begin, end, project, write);
}

}  // namespace

template <class T>
void CpuKernels<T>::begin_backward(const Problem<T>& p, const Gradients<T>& g) {
  ask_for_huge_pages(g.means.data, p.classes * p.dim * size_of(g.means.dtype));
  slots_.resize(p.batch * p.slots);
  slot_dof_.resize(slots_.size());
  parallel<T>(p.batch, 25 * p.slots, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const T upstream = g.of_row(p, i);
      for (int64_t at = i * p.slots; at < (i + 1) * p.slots; ++at) {
        const Slot<T>& slot = p.slot[at];
        slots_[at].column = -1;
        if (!p.holds(slot.label)) continue;
        const Slopes<T> grad = slot_slopes(p, slot);
        slots_[at] = {slot.label - p.offset, i, upstream * grad.distance, slot.distance};
        slot_dof_[at] = upstream * grad.dof;
      }
    }
  });
}

template <class T>
void CpuKernels<T>::tile(const Problem<T>& p, const Gradients<T>& g, const Chunk& chunk) {
  if (chunk.first == 0) begin_backward(p, g);
  const int64_t strips = ceil_div(chunk.width, kStrip), groups = ceil_div(p.batch, kGroup);
  dof_parts_.resize(groups * chunk.width);
  if (p.product == Dtype::kBF16) nearest_.assign(p.batch * strips, {-1, 0, 0, 0});
  const int64_t cost = kGroup * (50 + chunk.width / strips);
  parallel<T>(groups * strips, cost, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t group = task / strips, last = std::min((group + 1) * kGroup, p.batch);
      const int64_t column = task % strips * kStrip;
      for (int64_t i = group * kGroup; i < last; ++i) {
        if (!p.row[i].counted) clear(g.tile, i, column, strip_width(chunk, column));
      }
      with_strip(p, chunk, column, [&](auto&& strip) {
        strip.write_tile(g, group * kGroup, last, [&](const Pull<T>& pull) {
          nearest_[pull.row * strips + task % strips] = pull;
        });
        strip.write_dof_gradient(dof_parts_.data() + group * chunk.width);
      });
    }
  });
}

template <class T>
void CpuKernels<T>::collect(const Problem<T>& p, const Gradients<T>& g, const Chunk& chunk) {
  if (g.feature_part.data) {
    parallel<T>(p.batch, p.dim / 4, [&](int64_t begin, int64_t end) {
      add_feature_part(p, g, chunk.first == 0, nearest_, begin, end);
    });
  }
  if (g.means.data) {
    const PullsByClass<T> by_class = sort_by_class(chunk, slots_, nearest_);
    const int64_t rows_each = 1 + p.batch * p.slots / p.total;
    parallel<T>(chunk.width, rows_each * (10 + p.dim / 2), [&](int64_t begin, int64_t end) {
      write_means(p, g, chunk, by_class, begin, end);
    });
  }
  if (g.dof) {
    T* grad = g.dof + chunk.first;
    std::fill_n(grad, chunk.width, T(0));
    for (size_t first = 0; first < dof_parts_.size(); first += chunk.width) {
      STUDENT_SIMD for (int64_t c = 0; c < chunk.width; ++c) grad[c] += dof_parts_[first + c];
    }
  }
}

template <class T>
void CpuKernels<T>::finish(const Problem<T>& p, const Gradients<T>& g) {
  if (g.features.data) {
    parallel<T>(p.batch, 20 + p.dim, [&](int64_t begin, int64_t end) {
      write_features(p, g, slots_.data(), begin, end);
    });
  }
  if (!g.dof) return;
  for (size_t at = 0; at < slots_.size(); ++at) {
    if (slots_[at].column >= 0) g.dof[slots_[at].column] += slot_dof_[at];
  }
  for (int64_t k = 0; k < p.classes; ++k) g.dof[k] *= p.dof_slope(k);
}

#define STUDENT_INSTANTIATE(T)                                                                \
  template void CpuKernels<T>::tile(const Problem<T>&, const Gradients<T>&, const Chunk&);    \
  template void CpuKernels<T>::collect(const Problem<T>&, const Gradients<T>&, const Chunk&); \
  template void CpuKernels<T>::finish(const Problem<T>&, const Gradients<T>&);
STUDENT_INSTANTIATE(float)
STUDENT_INSTANTIATE(double)

}  // namespace student::cpu
