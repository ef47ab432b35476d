#include "cpu/kernels.h"
#include "cpu/pages.h"
#include "cpu/plain_strip.h"
#include "cpu/unit_rows.h"
#include "math/slots.h"

namespace student::cpu {
namespace {

// A task of the tile is one strip of this many rows. Fixed, so that sums have one order.
constexpr int64_t kGroup = 64;

// The pull and the gradient of n of each slot in rows [begin, end) whose class is held here.
template <class T>
STUDENT_WIDE void differentiate_slots(const Problem<T>& p, const Gradients<T>& g, int64_t begin,
                                      int64_t end, Pull<T>* pulls, T* dof) {
  TurnFields<T, 7> in;
  const auto inputs = [](Slot<T>& slot, ClassTerms<T>& terms) {
    return std::tie(slot.target, slot.weight, slot.distance, slot.grad, terms.power, terms.inv_dof,
                    terms.peak_slope);
  };
  T by_distance[kTurn], by_dof[kTurn];
  const auto differentiate = [&](int r) {
    Slot<T> slot{};
    ClassTerms<T> terms{};
    in.get(r, inputs(slot, terms));
    Slopes<T> grad = slot_slopes(p, slot, terms);
    by_distance[r] = grad.distance, by_dof[r] = grad.dof;
  };
  for_each_turn(p, begin, end, 1, [&](const Turn& turn) {
    for (int j = 0; j < p.slots; ++j) {
      const auto each_held = [&](auto use) {
        turn.each([&](int64_t i, int r) {
          const int64_t at = i * p.slots + j;
          if (p.holds(p.slot[at].label)) use(i, r, at, p.slot[at].label - p.offset);
        });
      };
      each_held([&](int64_t, int r, int64_t at, int64_t k) {
        ClassTerms<T> terms = p.terms(k);
        in.set(r, inputs(p.slot[at], terms));
      });
      STUDENT_VECTOR for (int r = 0; r < kTurn; ++r) differentiate(r);
      each_held([&](int64_t i, int r, int64_t at, int64_t k) {
        const T upstream = g.of_row(p, i);
        pulls[at] = {k, i, upstream * by_distance[r], p.slot[at].distance};
        dof[at] = upstream * by_dof[r];
      });
    }
  });
}

// Calls use(pull) for the pulls on the classes [first, last), in their order.
template <class T, class Use>
void for_each_pull(const std::vector<Pull<T>>& pulls, int64_t first, int64_t last, Use use) {
  // They are listed first, because a branch on each one's class would often be guessed wrong.
  constexpr size_t kList = 256;
  const Pull<T>* list[kList];
  for (size_t from = 0; from < pulls.size(); from += kList) {
    int count = 0;
    for (size_t at = from; at < std::min(from + kList, pulls.size()); ++at) {
      list[count] = &pulls[at];
      count += uint64_t(pulls[at].column - first) < uint64_t(last - first);
    }
    for (int j = 0; j < count; ++j) use(*list[j]);
  }
}

// Gradients of the chunk's means [begin, end): through the normalisation, plus their pulls.
template <class T>
STUDENT_WIDE void write_means(const Problem<T>& p, const Gradients<T>& g, const Chunk& chunk,
                              const std::vector<Pull<T>>& slots,
                              const std::vector<Pull<T>>& nearest, int64_t begin, int64_t end) {
  // So many gradients stay in the L1 cache while the pulls go by.
  const int64_t height = std::min(ceil_div(8192, p.dim), end - begin);
  RowBuffer<T> parts(g.mean_part, p.dim), out(g.means, p.dim, height), means(p.means, p.dim);
  UnitRows<T> units(p);
  const auto project = [&](int64_t k) {
    const T *part = parts.read(k - chunk.first), *mean = means.read(k), inv_norm = p.inv_norm[k];
    T* grad = out.blank(k);
    const T factor = p.copies_means() ? inv_norm : T(1);  // else it is in the tile already
    const T projected = p.deficit[k] == 0, along = projected * dot(part, mean, p.dim) * inv_norm;
    STUDENT_SIMD for (int64_t c = 0; c < p.dim; ++c) {
      grad[c] = factor * (part[c] - along * (mean[c] * inv_norm));
    }
  };
  const T inv_scale = 1 / p.spec.scale;
  const auto add = [&](const Pull<T>& pull) {
    const int64_t k = pull.column;
    const T *x = units.read(pull.row), *mean = means.read(k), inv_norm = p.inv_norm[k];
    const T strength = pull.strength * p.spec.scale * inv_norm, gap = pull.distance * inv_scale;
    const T to_unit = p.deficit[k] == 0 ? inv_norm : T(0), radial = gap * to_unit;
    T* grad = out.blank(k);
    STUDENT_SIMD for (int64_t c = 0; c < p.dim; ++c) {
      grad[c] += strength * ((mean[c] * to_unit - x[c]) - radial * mean[c]);
    }
  };
  for (int64_t first = chunk.first + begin; first < chunk.first + end; first += height) {
    const int64_t last = std::min(first + height, chunk.first + end);
    for (int64_t k = first; k < last; ++k) project(k);
    for (const auto* pulls : {&slots, &nearest}) for_each_pull(*pulls, first, last, add);
    for (int64_t k = first; k < last; ++k) out.commit(k);
  }
}

// A function of c that adds a pull to sum[c], the gradient of its unit feature x, and returns that.
template <class T>
auto pulling(const Problem<T>& p, const Pull<T>& pull, const T* x, RowBuffer<T>& means, T* sum) {
  const int64_t k = std::max<int64_t>(pull.column, 0);  // what is no pull has no strength
  const T *mean = means.read(k), mean_norm = p.inv_norm[k];
  // The row's own direction is projected out later. It keeps the digits next to a unit mean, but
  // would drown a short one.
  const bool own = p.deficit[k] == 0;
  const T strength = pull.strength * p.spec.scale;
  return [=](int64_t c) { return sum[c] += strength * (mask(own, x[c]) - mean[c] * mean_norm); };
}

template <class T>
STUDENT_WIDE void add_feature_part(const Problem<T>& p, const Gradients<T>& g, bool first,
                                   const std::vector<Pull<T>>& nearest, int64_t begin,
                                   int64_t end) {
  RowBuffer<T> parts(g.feature_part, p.dim), sums(g.feature_sum, p.dim), means(p.means, p.dim);
  UnitRows<T> units(p);
  const int64_t strips = nearest.size() / p.batch;
  for (int64_t i = begin; i < end; ++i) {
    T* sum = sums.blank(i);
    if (first) std::fill_n(sum, p.dim, T(0));
    const T* part = parts.read(i);
    STUDENT_SIMD for (int64_t c = 0; c < p.dim; ++c) sum[c] += part[c];
    for (int64_t at = i * strips; at < (i + 1) * strips; ++at) {
      if (nearest[at].column < 0) continue;
      const auto pull = pulling(p, nearest[at], units.read(i), means, sum);
      STUDENT_SIMD for (int64_t c = 0; c < p.dim; ++c) pull(c);
    }
  }
}

template <class T>
STUDENT_WIDE void write_features(const Problem<T>& p, const Gradients<T>& g, const Pull<T>* slots,
                                 int64_t begin, int64_t end) {
  RowBuffer<T> sums(g.feature_sum, p.dim), out(g.features, p.dim), means(p.means, p.dim);
  UnitRows<T> units(p);
  const auto counts = [&](int64_t i) {
    if (!p.row[i].counted) clear(g.features, i, 0, p.dim);
    return p.row[i].counted;
  };
  TurnLanes<T> products, entries;
  for_each_turn(begin, end, p.dim, counts, [&](const Turn& turn) {
    turn.each([&](int64_t i, int r) {
      const T* x = units.read(i);
      T* whole = sums.blank(i);
      for (int j = 0; j < p.slots; ++j) {  // the last one leaves the product with x
        const auto pulled = pulling(p, slots[i * p.slots + j], x, means, whole);
        sum_in_lanes(p.dim, products[r], [=](int64_t c) {
          const T entry = x[c];
          return pulled(c) * entry;
        });
      }
    });
    if (p.spec.centred) {
      turn.each([&](int64_t i, int r) {
        const T* whole = sums.blank(i);
        sum_in_lanes(p.dim, entries[r], [=](int64_t c) { return whole[c]; });
      });
    }
    auto along = products.fold(), shift = entries.fold();
    STUDENT_VECTOR for (int r = 0; r < kTurn; ++r) shift[r] /= T(p.dim);
    turn.each([&](int64_t i, int r) {
      const T *x = units.read(i), *whole = sums.blank(i);
      const T inv_norm = p.row[i].inv_norm, own = along[r], average = shift[r];
      T* grad = out.blank(i);
      STUDENT_SIMD for (int64_t c = 0; c < p.dim; ++c) {
        grad[c] = inv_norm * ((whole[c] - average) - own * x[c]);
      }
      out.commit(i);
    });
  });
}

}  // namespace

template <class T>
void CpuKernels<T>::begin_backward(const Problem<T>& p, const Gradients<T>& g) {
  ask_for_huge_pages(g.means.data, p.classes * p.dim * size_of(g.means.dtype));
  slots_.assign(p.batch * p.slots, {-1, 0, 0, 0});
  slot_dof_.resize(slots_.size());
  parallel<T>(p.batch, 7 * p.slots, [&](int64_t begin, int64_t end) {
    differentiate_slots(p, g, begin, end, slots_.data(), slot_dof_.data());
  });
}

template <class T>
void CpuKernels<T>::tile(const Problem<T>& p, const Gradients<T>& g, const Chunk& chunk) {
  if (chunk.first == 0) begin_backward(p, g);
  const int64_t strips = ceil_div(chunk.width, kStrip), groups = ceil_div(p.batch, kGroup);
  dof_parts_.resize(groups * chunk.width);
  if (p.product == Dtype::kBF16) nearest_.assign(p.batch * strips, {-1, 0, 0, 0});
  const int64_t cost = kGroup * (10 + chunk.width / strips);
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
    parallel<T>(p.batch, 2 + p.dim / 12, [&](int64_t begin, int64_t end) {
      add_feature_part(p, g, chunk.first == 0, nearest_, begin, end);
    });
  }
  if (g.means.data) {
    const int64_t cost = (5 + p.dim / 12) * (p.total + p.batch * p.slots) / p.total;
    parallel<T>(chunk.width, cost, [&](int64_t begin, int64_t end) {
      write_means(p, g, chunk, slots_, nearest_, begin, end);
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
    parallel<T>(p.batch, 10 + p.dim / 6, [&](int64_t begin, int64_t end) {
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
