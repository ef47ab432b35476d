// The B x K work: a strip of classes, one row at a time, in arrays that stay in the L1 cache.
#pragma once

#include "cpu/vectors.h"
#include "layout.h"
#include "math/rows.h"

namespace student::cpu {

constexpr int kStrip = 256;
static_assert(kPitch % kLanes == 0 && kStrip % kLanes == 0);

template <class T>
class Strip {
 public:
  // Columns [column, column + kStrip) of the chunk, or as many as it has.
  Strip(const Problem<T>& p, const Chunk& chunk, int64_t column)
      : p_(p),
        cosines_(chunk.cosines),
        column_(column),
        first_(chunk.first + column),
        width_(int(std::min<int64_t>(kStrip, chunk.width - column))),
        padded_(int(round_up(width_, kLanes))) {
    for (int c = 0; c < padded_; ++c) {
      const int64_t k = first_ + std::min(c, width_ - 1);
      to_cosine_[c] = p.to_cosine(k);
      peak_[c] = p.peak[k];
      power_[c] = p.power[k];
      inv_dof_[c] = p.inv_dof[k];
      peak_slope_[c] = p.peak_slope[k];
      class_weight_[c] = p.weight_of(k);
      target_[c] = p.smoothed(0);
      in_rest_[c] = c < width_;
      dof_grad_[c] = cos_[c] = weight_[c] = slope_[c] = 0;
    }
  }

  // Makes row i the current one: d and z of every column, and which columns are in the rest.
  void load(int64_t i) {
    if (row_ >= 0) mark_slots(1);
    row_ = i;
    mark_slots(0);
    copy_from(cosines_, i, column_, width_, cos_);
    prefetch(cosines_, i + 1, column_);
    if (p_.dense.data) {
      copy_from(p_.dense, i, first_, width_, target_);
      prefetch(p_.dense, i + 1, first_);
      const T keep = 1 - p_.spec.smoothing, floor = p_.smoothed(0);
      STUDENT_SIMD for (int c = 0; c < padded_; ++c) target_[c] = keep * target_[c] + floor;
    }
    const T scale = p_.spec.scale, margin = p_.spec.margin;
    STUDENT_SIMD for (int c = 0; c < padded_; ++c) {
      distance_[c] = distance_from_cosine(cos_[c] * to_cosine_[c], scale);
      const Density<T> at = density(terms(c), distance_[c], 1 + margin * target_[c]);
      log1p_u_[c] = at.log1p_u;
      z_[c] = in_rest_[c] != 0 ? at.z : kLowest<T>;
    }
  }

  // `second_so_far` spares JNPL the search in a strip that cannot hold one of the top two.
  Sums<T> sums(T second_so_far) {
    Sums<T> out = empty_sums<T>();
    T tops[kLanes], z_sum[kLanes] = {}, ties[kLanes] = {}, power[kPowers<T>][kLanes] = {};
    std::fill_n(tops, kLanes, kLowest<T>);
    in_lanes([&](int c, int l) {
      tops[l] = at_least(tops[l], z_[c]);
      z_sum[l] += z_[c] * in_rest_[c];
    });
    const T top = out.top = max_lanes<kLanes>(tops);
    exponentiate(top);
    in_lanes([&](int c, int l) {
      const T f = z_[c] == top ? T(0) : f_[c], step = without_tiny(f);
      ties[l] += z_[c] == top ? in_rest_[c] : T(0);
      T term = f;
      for (int j = 0; j < kPowers<T>; ++j, term *= step) power[j][l] += term;
    });
    out.z_sum = add_lanes<kLanes>(z_sum);
    out.ties = add_lanes<kLanes>(ties);
    for (int j = 0; j < kPowers<T>; ++j) out.power[j] = add_lanes<kLanes>(power[j]);

    if (p_.spec.term == Term::kJNPL && top > second_so_far) {
      const int best = int(std::find(z_, z_ + width_, top) - z_);
      out.top_class = p_.offset + first_ + best;
      std::fill_n(tops, kLanes, kLowest<T>);
      in_lanes([&](int c, int l) { tops[l] = at_least(tops[l], c == best ? kLowest<T> : z_[c]); });
      out.second = max_lanes<kLanes>(tops);
    }
    return out;
  }

  DenseSums<T> dense_sums() {
    const Row<T> row = p_.row[row_];
    T loss[kLanes] = {};
    if (p_.spec.term == Term::kRank) {
      in_lanes([&](int c, int l) { loss[l] += z_[c] <= row.label_z ? T(0) : in_rest_[c]; });
      return {add_lanes<kLanes>(loss), 0, 0, 0, 0, 0, 0};
    }
    exponentiate(row.top);
    apply_base(row);
    T mass[kLanes] = {}, spread[kLanes] = {}, grad[kLanes] = {}, grad_v[kLanes] = {};
    T lead[kLanes] = {};
    const T center_weight = p_.spec.center_weight;
    in_lanes([&](int c, int l) {
      const T g = weight_[c] * slope_[c], follower = f_[c] > row.lead_above ? T(0) : g;
      loss[l] += weight_[c] * (value_[c] + center_weight * distance_[c]);
      mass[l] += weight_[c];
      spread[l] += weight_[c] * spread_[c];
      grad[l] += follower;
      grad_v[l] += follower * f_[c];
      lead[l] += g - follower;
    });
    return {add_lanes<kLanes>(loss),
            add_lanes<kLanes>(mass),
            add_lanes<kLanes>(spread),
            add_lanes<kLanes>(grad),
            add_lanes<kLanes>(grad_v) * row.gain,
            add_lanes<kLanes>(lead),
            0};  // no CPU tile is fp16, so `peak` has no use
  }

  // Writes the current row of the tile, and adds to the strip's gradient of n.
  void write_gradient(const Matrix& tile, T upstream) {
    const Row<T> row = p_.row[row_];
    exponentiate(row.top);
    if (p_.weighs()) apply_base(row);
    // own_slope without a branch on the form
    const T gain = p_.spec.bounded ? row.gain : T(0), flat = !p_.spec.bounded;
    STUDENT_SIMD for (int c = 0; c < padded_; ++c) {
      const T own = weight_[c] * slope_[c] * (gain * f_[c] + flat);
      value_[c] = rest_grad(row, f_[c], own) * (upstream * in_rest_[c]);
    }
    const int64_t boosted = row.boost_class - p_.offset - first_;
    if (row.boost_class >= 0 && boosted >= 0 && boosted < width_) {
      value_[boosted] += upstream * row.boost;
    }
    const T center = upstream * p_.spec.center_weight, scale = p_.spec.scale;
    const T margin = p_.spec.margin, delta = p_.delta;
    STUDENT_SIMD for (int c = 0; c < padded_; ++c) {
      const T rate = (1 + margin * target_[c]) * inv_dof_[c];
      const Slopes<T> dz = slopes(terms(c), {rate, rate * distance_[c], log1p_u_[c], 0}, delta);
      dof_grad_[c] += value_[c] * dz.dof;
      value_[c] = (value_[c] * dz.distance + center * weight_[c]) * (-scale * to_cosine_[c]);
    }
    copy_to(tile, row_, column_, width_, value_);
  }

  void write_zeros(const Matrix& tile, int64_t i) const {
    memset(tile.at(i, column_), 0, width_ * size_of(tile.dtype));
  }

  void write_dof_gradient(T* chunk_row) const {
    std::copy_n(dof_grad_, width_, chunk_row + column_);
  }

 private:
  ClassTerms<T> terms(int c) const { return {peak_[c], power_[c], inv_dof_[c], peak_slope_[c]}; }

  template <class Each>
  void in_lanes(Each each) const {
    for (int c = 0; c < padded_; c += kLanes) {
      STUDENT_SIMD for (int l = 0; l < kLanes; ++l) each(c + l, l);
    }
  }

  void mark_slots(T in_rest) {
    for (int j = 0; j < p_.slots; ++j) {
      const int64_t c = p_.slot[row_ * p_.slots + j].label - p_.offset - first_;
      if (c >= 0 && c < width_) in_rest_[c] = in_rest;
    }
  }

  // A strip's rows lie too far apart for the hardware to see them coming.
  void prefetch([[maybe_unused]] const Matrix& matrix, int64_t i,
                [[maybe_unused]] int64_t column) const {
#if defined(__GNUC__)
    if (i >= p_.batch) return;
    const char* start = static_cast<const char*>(matrix.at(i, column));
    for (int64_t b = 0; b < width_ * size_of(matrix.dtype); b += 64) __builtin_prefetch(start + b);
#endif
  }

  void exponentiate(T top) {
    STUDENT_SIMD for (int c = 0; c < padded_; ++c) f_[c] = exp_(z_[c] - top);
  }

  // w t and the base loss of every column. Those outside the rest get no weight.
  void apply_base(const Row<T>& row) {
    if (p_.spec.term == Term::kConfidence) {
      STUDENT_SIMD for (int c = 0; c < padded_; ++c) {
        weight_[c] = confidence_weight(p_, row, z_[c]) * in_rest_[c];
      }
    } else {
      STUDENT_SIMD for (int c = 0; c < padded_; ++c) {
        weight_[c] = class_weight_[c] * target_[c] * in_rest_[c];
      }
    }
    if (p_.spec.bounded) {
      STUDENT_SIMD for (int c = 0; c < padded_; ++c) value_[c] = rest_log_p(true, row, T(0), f_[c]);
    } else {
      STUDENT_SIMD for (int c = 0; c < padded_; ++c) {
        value_[c] = in_rest_[c] != 0 ? rest_log_p(false, row, z_[c], T(0)) : T(-1);
      }
    }
    const T a = p_.spec.a, b = p_.spec.b, sum_log_p = row.sum_log_p;
    with_base(p_.spec.term, [&](auto base) {
      STUDENT_SIMD for (int c = 0; c < padded_; ++c) {
        const BaseLoss<T> loss = base(BaseInput<T>{value_[c], sum_log_p, a, b});
        value_[c] = loss.value;
        slope_[c] = loss.slope;
        spread_[c] = loss.spread;
      }
    });
  }

  const Problem<T>& p_;
  const Matrix cosines_;
  const int64_t column_, first_;
  const int width_, padded_;
  int64_t row_ = -1;

  // Of the classes.
  alignas(64) T to_cosine_[kStrip], peak_[kStrip], power_[kStrip], inv_dof_[kStrip];
  alignas(64) T peak_slope_[kStrip], class_weight_[kStrip], dof_grad_[kStrip];
  // Of the current row. in_rest_ is 1 or 0.
  alignas(64) T in_rest_[kStrip], cos_[kStrip], target_[kStrip], distance_[kStrip];
  alignas(64) T log1p_u_[kStrip], z_[kStrip], f_[kStrip];
  alignas(64) T weight_[kStrip], value_[kStrip], slope_[kStrip], spread_[kStrip];
};

}  // namespace student::cpu
