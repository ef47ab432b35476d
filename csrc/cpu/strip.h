// The B x K work: a strip of classes, one row at a time, in arrays that stay in the L1 cache.
#pragma once

#include "cpu/kernels.h"
#include "cpu/pages.h"
#include "cpu/turns.h"
#include "math/rows.h"

namespace student::cpu {

// A column's exp and log are long chains. With more lanes than a vector has, chains overlap.
#define STUDENT_LANES _Pragma("omp simd simdlen(16)")

constexpr int kStrip = 256;
static_assert(kPitch % kLanes == 0 && kStrip % kLanes == 0);

// A strip's rows lie too far apart for the hardware to see them coming.
inline void prefetch(const Matrix& matrix, int64_t row, int64_t column, int width) {
  prefetch(matrix.at(row, column), width * size_of(matrix.dtype));
}

// A strip takes columns [column, column + kStrip) of the chunk, or as many as it has.
inline int strip_width(const Chunk& chunk, int64_t column) {
  return int(std::min<int64_t>(kStrip, chunk.width - column));
}

class StripColumns {
 public:
  int64_t first() const { return first_; }
  int width() const { return width_; }

 protected:
  StripColumns(const Chunk& chunk, int64_t column)
      : cosines_(chunk.cosines),
        column_(column),
        first_(chunk.first + column),
        width_(strip_width(chunk, column)),
        padded_(int(round_up(width_, kLanes))) {}

  // The column of row i's slot j, or -1 if it is not in this strip.
  template <class T>
  int slot_column(const Problem<T>& p, int64_t i, int j) const {
    const uint64_t c = p.slot[i * p.slots + j].label - p.offset - first_;
    return c < uint64_t(width_) ? int(c) : -1;
  }

  const Matrix cosines_;
  const int64_t column_, first_;
  const int width_, padded_;
};

template <class T>
class Strip : public StripColumns {
 public:
  Strip(const Problem<T>& p, const Chunk& chunk, int64_t column)
      : StripColumns(chunk, column), p_(p), features_(p.features, p.dim), means_(p.means, p.dim) {
    for (int c = 0; c < padded_; ++c) {
      const int64_t k = first_ + std::min(c, width_ - 1);
      to_cosine_[c] = p.to_cosine(k);
      peak_[c] = p.peak[k];
      power_[c] = p.power[k];
      inv_dof_[c] = p.inv_dof[k];
      peak_slope_[c] = p.peak_slope[k];
      class_weight_[c] = p.weight_of(k) * p.lift[k];
      target_[c] = p.smoothed(0);
      in_rest_[c] = c < width_;
      dof_grad_[c] = cos_[c] = weight_[c] = slope_[c] = 0;
    }
  }

  // Adds rows [begin, end) to their sums, and calls seen(i, z, the largest z) for each.
  template <class Seen>
  void sweep(int64_t begin, int64_t end, Seen seen) {
    for_each_row(begin, end, [&](int64_t i) {
      Sums<T>& total = p_.own.sums[i];
      const Sums<T> own = sums(total.second);
      total = first_ == 0 ? own : merge(total, own);
      seen(i, z_, own.top);
    });
  }

  void weigh(int64_t begin, int64_t end) {
    for_each_row(begin, end,
                 [&](int64_t i) { p_.own.dense[i] = merge(p_.own.dense[i], dense_sums()); });
  }

  // Writes rows [begin, end) of the tile, and adds to the strip's gradient of n. Calls pulled(Pull)
  // for each refined column, which the tile leaves out.
  template <class Pulled>
  void write_tile(const Gradients<T>& g, int64_t begin, int64_t end, Pulled pulled) {
    for_each_row(begin, end, [&](int64_t i) {
      const Pull<T> pull = write_gradient(g.tile, g.of_row(p_, i));
      if (pull.column >= 0) pulled(pull);
    });
  }

  void write_dof_gradient(T* chunk_row) const {
    std::copy_n(dof_grad_, width_, chunk_row + column_);
  }

 private:
  // Calls use(i) for the counted rows in [begin, end), each while it is the current one.
  template <class Use>
  void for_each_row(int64_t begin, int64_t end, Use use) {
    for (int64_t i = begin; i < end; ++i) {
      if (!p_.row[i].counted) continue;
      load(i);
      use(i);
    }
  }

  // Makes row i the current one: d and z of every column, and which columns are in the rest.
  void load(int64_t i) {
    if (row_ >= 0) mark_slots(1);
    row_ = i;
    mark_slots(0);
    // Read in place, the loads overlap the arithmetic. The row's padding may hold anything.
    const T* cos = cos_;
    if (cosines_.dtype == kDtype<T>) {
      cos = static_cast<const T*>(cosines_.at(i, column_));
    } else {
      copy_from(cosines_, i, column_, width_, cos_);
      refine_nearest();
    }
    if (i + 1 < p_.batch) prefetch(cosines_, i + 1, column_, width_);
    if (p_.dense.data) {
      copy_from(p_.dense, i, first_, width_, target_);
      if (i + 1 < p_.batch) prefetch(p_.dense, i + 1, first_, width_);
      const T keep = 1 - p_.spec.smoothing, floor = p_.smoothed(0);
      STUDENT_LANES for (int c = 0; c < padded_; ++c) target_[c] = keep * target_[c] + floor;
    }
    const T scale = p_.spec.scale, margin = p_.spec.margin;
    STUDENT_LANES for (int c = 0; c < padded_; ++c) {
      distance_[c] = distance_from_cosine(mask(in_rest_[c] != 0, cos[c]) * to_cosine_[c], scale);
      const Density<T> at = density(terms(c), distance_[c], 1 + margin * target_[c]);
      log1p_u_[c] = at.log1p_u;
      z_[c] = in_rest_[c] != 0 ? at.z : kLowest<T>;
    }
  }

  // `second_so_far` spares JNPL the search in a strip that cannot hold one of the top two.
  Sums<T> sums(T second_so_far) {
    Sums<T> out = empty_sums<T>();
    const T top = out.top = largest<T>(padded_, [&](int c) { return z_[c]; });
    if (p_.spec.term == Term::kAPL)
      out.z_sum = sum_padded<T>(padded_, [&](int c) { return z_[c] * in_rest_[c]; });
    out.ties = sum_padded<T>(padded_, [&](int c) { return mask(z_[c] == top, in_rest_[c]); });
    STUDENT_LANES for (int c = 0; c < padded_; ++c) value_[c] = mask(z_[c] != top, below(top, c));
    out.moment[0] = sum_padded<T>(padded_, [&](int c) { return value_[c]; });
    if (p_.bounded()) {
      STUDENT_LANES for (int c = 0; c < padded_; ++c) f_[c] = without_tiny(value_[c]);
      for (int j = 1; j < kMoments<T>; ++j) {
        out.moment[j] = sum_padded<T>(padded_, [&](int c) { return value_[c] *= f_[c]; });
      }
    }

    if (p_.spec.term == Term::kJNPL && top > second_so_far) {
      const int best = int(std::find(z_, z_ + width_, top) - z_);
      out.top_class = p_.offset + first_ + best;
      out.second = largest<T>(padded_, [&](int c) { return c == best ? kLowest<T> : z_[c]; });
    }
    return out;
  }

  // `largest` stays 0: no CPU tile is fp16.
  DenseSums<T> dense_sums() {
    const Row<T> row = p_.row[row_];
    DenseSums<T> out{};
    if (p_.spec.term == Term::kRank) {
      out.loss =
          sum_padded<T>(padded_, [&](int c) { return mask(!(z_[c] <= row.label_z), in_rest_[c]); });
      return out;
    }
    exponentiate(row.top);
    apply_base(row);
    const T center_weight = p_.spec.center_weight;
    out.loss = sum_padded<T>(
        padded_, [&](int c) { return weight_[c] * (value_[c] + center_weight * distance_[c]); });
    if (p_.spec.term == Term::kJNPL)
      out.weight = sum_padded<T>(padded_, [&](int c) { return weight_[c]; });
    if (p_.spec.term == Term::kAPL)
      out.spread = sum_padded<T>(padded_, [&](int c) { return weight_[c] * spread_[c]; });
    out.grad = sum_padded<T>(padded_, [&](int c) {
      slope_[c] *= weight_[c];
      return value_[c] = mask(!(f_[c] > row.lead_above), slope_[c]);
    });
    out.grad_v = sum_padded<T>(padded_, [&](int c) { return value_[c] * own_slope_[c]; });
    if (row.lead_above < 1)
      out.lead_grad = sum_padded<T>(padded_, [&](int c) { return slope_[c] - value_[c]; });
    return out;
  }

  Pull<T> write_gradient(const Matrix& tile, T upstream) {
    const Row<T> row = p_.row[row_];
    if (p_.weighs()) {
      exponentiate(row.top);
      apply_base(row);
      STUDENT_LANES for (int c = 0; c < padded_; ++c) {
        const T own = weight_[c] * slope_[c] * own_slope_[c];
        value_[c] = rest_grad(row, f_[c], own) * (upstream * in_rest_[c]);
      }
    } else {
      STUDENT_LANES for (int c = 0; c < padded_; ++c) {
        value_[c] = rest_grad(row, below(row.top, c), T(-0.0)) * (upstream * in_rest_[c]);
      }
    }
    const int64_t boosted = row.boost_class - p_.offset - first_;
    if (row.boost_class >= 0 && boosted >= 0 && boosted < width_) {
      value_[boosted] += upstream * row.boost;
    }
    const bool in_place = tile.dtype == kDtype<T>;
    T* out = in_place ? static_cast<T*>(tile.at(row_, column_)) : value_;
    const T center = upstream * p_.spec.center_weight, scale = p_.spec.scale;
    const T margin = p_.spec.margin, delta = p_.delta;
    STUDENT_LANES for (int c = 0; c < padded_; ++c) {
      const T rate = (1 + margin * target_[c]) * inv_dof_[c];
      const Slopes<T> dz = slopes(terms(c), {rate, rate * distance_[c], log1p_u_[c], 0}, delta);
      dof_grad_[c] += value_[c] * dz.dof;
      out[c] = (value_[c] * dz.distance + center * weight_[c]) * (-scale * to_cosine_[c]);
    }
    Pull<T> pull{-1, row_, 0, 0};
    if (refined_ >= 0) {
      pull = {first_ + refined_, row_, value_[refined_] / -scale, distance_[refined_]};
      value_[refined_] = 0;
    }
    if (!in_place) copy_to(tile, row_, column_, width_, value_);
    return pull;
  }

  ClassTerms<T> terms(int c) const { return {peak_[c], power_[c], inv_dof_[c], peak_slope_[c]}; }

  void mark_slots(T in_rest) {
    for (int j = 0; j < p_.slots; ++j) {
      const int c = slot_column(p_, row_, j);
      if (c >= 0) in_rest_[c] = in_rest;
    }
  }

  // Near cos = 1 the density is too steep for bf16's 8 bits. A row is that close to one mean at
  // most, as a rule: that of its true class, when its label is wrong.
  void refine_nearest() {
    refined_ = -1;
    if (!(largest<T>(padded_, [&](int c) { return cos_[c]; }) > T(0.5))) return;
    const int c = int(argmax(cos_, width_));
    if (in_rest_[c] == 0) return;
    refined_ = c;
    const T *x = features_.read(row_), *mean = means_.read(first_ + c),
            centre = p_.row[row_].centre;
    const T product = sum<T>(p_.dim, [=](int64_t j) { return (x[j] - centre) * mean[j]; });
    cos_[c] = product * p_.row[row_].inv_norm * p_.inv_norm[first_ + c];
  }

  // f. No z is much above `top`, and those outside the rest are far below it.
  T below(T top, int c) const {
    const T x = z_[c] - top;
    return mask(!(x < T(sizeof(T) == 4 ? -87 : -708)), exp_in_range(x));
  }

  void exponentiate(T top) {
    STUDENT_LANES for (int c = 0; c < padded_; ++c) f_[c] = below(top, c);
  }

  // w t and the base loss of every column. Those outside the rest get no weight.
  void apply_base(const Row<T>& row) {
    if (p_.spec.term == Term::kConfidence) {
      STUDENT_LANES for (int c = 0; c < padded_; ++c) {
        weight_[c] = confidence_weight(p_, row, z_[c]) * in_rest_[c];
      }
    } else {
      STUDENT_LANES for (int c = 0; c < padded_; ++c) {
        weight_[c] = mask(target_[c] * in_rest_[c] != 0, class_weight_[c] * target_[c]);
      }
    }
    if (p_.bounded()) {
      STUDENT_LANES for (int c = 0; c < padded_; ++c) {
        value_[c] = rest_log_p(true, row, T(0), f_[c]);
        own_slope_[c] = own_slope(true, row, f_[c]);
      }
    } else {
      STUDENT_LANES for (int c = 0; c < padded_; ++c) {
        value_[c] = in_rest_[c] != 0 ? rest_log_p(false, row, z_[c], T(0)) : T(-1);
        own_slope_[c] = 1;
      }
    }
    const T a = p_.spec.a, b = p_.spec.b, sum_log_p = row.sum_log_p;
    const auto apply = [&](auto base) {
      STUDENT_LANES for (int c = 0; c < padded_; ++c) {
        const BaseLoss<T> loss = base(BaseInput<T>{value_[c], sum_log_p, a, b});
        value_[c] = loss.value;
        slope_[c] = loss.slope;
        spread_[c] = loss.spread;
      }
    };
    const T q = p_.spec.robustness;
    with_base(p_.spec.term, [&](auto base) {
      if (!p_.tempered()) return apply(base);
      apply([=](BaseInput<T> x) { return tempered(base, x, q); });
    });
  }

  const Problem<T>& p_;
  RowBuffer<T> features_, means_;
  int64_t row_ = -1;
  int refined_ = -1;

  // Of the classes.
  alignas(64) T to_cosine_[kStrip], peak_[kStrip], power_[kStrip], inv_dof_[kStrip];
  alignas(64) T peak_slope_[kStrip], class_weight_[kStrip], dof_grad_[kStrip];
  // Of the current row. in_rest_ is 1 or 0.
  alignas(64) T in_rest_[kStrip], cos_[kStrip], target_[kStrip], distance_[kStrip];
  alignas(64) T log1p_u_[kStrip], z_[kStrip], f_[kStrip], own_slope_[kStrip];
  alignas(64) T weight_[kStrip], value_[kStrip], slope_[kStrip], spread_[kStrip];
};

}  // namespace student::cpu
