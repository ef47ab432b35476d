#include "cpu/kernels.h"
#include "cpu/strip.h"
#include "math/slots.h"

namespace student::cpu {
namespace {

// A task of the tile is one strip of this many rows. Fixed, so that sums have one order.
constexpr int64_t kGroup = 64;

using ByClass = std::vector<std::pair<int64_t, int64_t>>;

// Gradients of the chunk's means [begin, end): through the normalisation, plus their slots.
template <class T>
void write_means(const Problem<T>& p, const Gradients<T>& g, const Chunk& chunk,
                 const Slopes<T>* slot_grad, const ByClass& by_class, int64_t begin, int64_t end) {
  RowBuffer<T> parts(g.mean_part, p.dim), out(g.means, p.dim);
  RowBuffer<T> means(p.means, p.dim), features(p.features, p.dim);
  auto next = std::lower_bound(by_class.begin(), by_class.end(),
                               ByClass::value_type{chunk.first + begin, 0});
  for (int64_t column = begin; column < end; ++column) {
    const int64_t k = chunk.first + column;
    const T *part = parts.read(column), *mean = means.read(k), inv_norm = p.inv_norm[k];
    T* grad = out.blank(k);
    const T factor = p.copies_means() ? inv_norm : T(1);  // else it is in the tile already
    const T along = dot(part, mean, p.dim) * inv_norm * inv_norm;
    STUDENT_SIMD for (int64_t c = 0; c < p.dim; ++c) grad[c] = factor * (part[c] - along * mean[c]);

    for (; next != by_class.end() && next->first == k; ++next) {
      const int64_t i = next->second / p.slots;
      const T *x = features.read(i), x_norm = p.row[i].inv_norm;
      const T pull = slot_grad[next->second].distance * p.spec.scale * inv_norm;
      const T gap = p.slot[next->second].distance / p.spec.scale;
      STUDENT_SIMD for (int64_t c = 0; c < p.dim; ++c) {
        const T unit = mean[c] * inv_norm;
        grad[c] += pull * ((unit - x[c] * x_norm) - gap * unit);
      }
    }
    out.commit(k);
  }
}

template <class T>
void add_feature_part(const Problem<T>& p, const Gradients<T>& g, bool first, int64_t begin,
                      int64_t end) {
  RowBuffer<T> parts(g.feature_part, p.dim), sums(g.feature_sum, p.dim);
  for (int64_t i = begin; i < end; ++i) {
    T* sum = sums.blank(i);
    if (first) std::fill_n(sum, p.dim, T(0));
    const T* part = parts.read(i);
    STUDENT_SIMD for (int64_t c = 0; c < p.dim; ++c) sum[c] += part[c];
  }
}

template <class T>
void write_features(const Problem<T>& p, const Gradients<T>& g, const Slopes<T>* slot_grad,
                    int64_t begin, int64_t end) {
  RowBuffer<T> sums(g.feature_sum, p.dim), out(g.features, p.dim);
  RowBuffer<T> means(p.means, p.dim), features(p.features, p.dim);
  for (int64_t i = begin; i < end; ++i) {
    T *sum = sums.blank(i), *grad = out.blank(i);
    if (p.row[i].counted) {
      const T *x = features.read(i), inv_norm = p.row[i].inv_norm;
      for (int64_t at = i * p.slots; at < (i + 1) * p.slots; ++at) {
        if (!p.holds(p.slot[at].label)) continue;
        const int64_t k = p.slot[at].label - p.offset;
        const T *mean = means.read(k), mean_norm = p.inv_norm[k];
        const T pull = slot_grad[at].distance * p.spec.scale;
        STUDENT_SIMD for (int64_t c = 0; c < p.dim; ++c) {
          sum[c] += pull * (x[c] * inv_norm - mean[c] * mean_norm);
        }
      }
      const T along = dot(sum, x, p.dim) * inv_norm * inv_norm;
      STUDENT_SIMD for (int64_t c = 0; c < p.dim; ++c) grad[c] = inv_norm * (sum[c] - along * x[c]);
    } else {
      std::fill_n(grad, p.dim, T(0));
    }
    out.commit(i);
  }
}

}  // namespace

template <class T>
void CpuKernels<T>::begin_backward(const Problem<T>& p, const Gradients<T>& g) {
  slot_grad_.resize(p.batch * p.slots);
  parallel<T>(p.batch, 25 * p.slots, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      for (int64_t at = i * p.slots; at < (i + 1) * p.slots; ++at) {
        if (!p.holds(p.slot[at].label)) continue;
        const Slopes<T> slot = slot_slopes(p, p.slot[at]);
        slot_grad_[at] = {slot.distance * g.of_row(p, i), slot.dof * g.of_row(p, i)};
      }
    }
  });
  if (!g.means.data) return;
  by_class_.reserve(slot_grad_.size());
  for (int64_t at = 0; at < p.batch * p.slots; ++at) {
    if (p.holds(p.slot[at].label)) by_class_.emplace_back(p.slot[at].label - p.offset, at);
  }
  std::sort(by_class_.begin(), by_class_.end());
}

template <class T>
void CpuKernels<T>::tile(const Problem<T>& p, const Gradients<T>& g, const Chunk& chunk) {
  if (chunk.first == 0) begin_backward(p, g);
  const int64_t strips = ceil_div(chunk.width, kStrip), groups = ceil_div(p.batch, kGroup);
  dof_parts_.resize(groups * chunk.width);
  const int64_t cost = kGroup * (50 + chunk.width / strips);
  parallel<T>(groups * strips, cost, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t group = task / strips, last = std::min((group + 1) * kGroup, p.batch);
      Strip<T> strip(p, chunk, task % strips * kStrip);
      for (int64_t i = group * kGroup; i < last; ++i) {
        if (p.row[i].counted) {
          strip.load(i);
          strip.write_gradient(g.tile, g.of_row(p, i));
        } else {
          strip.write_zeros(g.tile, i);
        }
      }
      strip.write_dof_gradient(dof_parts_.data() + group * chunk.width);
    }
  });
}

template <class T>
void CpuKernels<T>::collect(const Problem<T>& p, const Gradients<T>& g, const Chunk& chunk) {
  if (g.feature_part.data) {
    parallel<T>(p.batch, p.dim / 8, [&](int64_t begin, int64_t end) {
      add_feature_part(p, g, chunk.first == 0, begin, end);
    });
  }
  if (g.means.data) {
    const int64_t rows_each = 1 + p.batch * p.slots / p.total;
    parallel<T>(chunk.width, rows_each * (10 + p.dim / 6), [&](int64_t begin, int64_t end) {
      write_means(p, g, chunk, slot_grad_.data(), by_class_, begin, end);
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
    parallel<T>(p.batch, 20 + p.dim / 3, [&](int64_t begin, int64_t end) {
      write_features(p, g, slot_grad_.data(), begin, end);
    });
  }
  if (!g.dof) return;
  for (int64_t at = 0; at < p.batch * p.slots; ++at) {
    if (p.holds(p.slot[at].label)) g.dof[p.slot[at].label - p.offset] += slot_grad_[at].dof;
  }
  for (int64_t k = 0; k < p.classes; ++k) g.dof[k] *= dof_from_raw(p.spec.dof_rule, p.dof[k]).slope;
}

template class CpuKernels<float>;
template class CpuKernels<double>;

}  // namespace student::cpu
