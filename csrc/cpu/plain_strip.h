// Strip for the common case, in a third fewer operations: float cosines, no weight in the rest,
// and n small enough that no slope cancels. Each pass is one loop that stays in registers.
#pragma once

#include "cpu/strip.h"

namespace student::cpu {

class PlainStrip : public StripColumns {
 public:
  static bool serves(const Problem<float>& p, const Chunk& chunk, int64_t column) {
    const float* inv_dof = p.inv_dof + chunk.first + column;
    const int width = strip_width(chunk, column);
    return !p.weighs() && p.spec.term != Term::kJNPL && p.product == Dtype::kF32 &&
           width >= 4 * kLanes &&
           std::all_of(inv_dof, inv_dof + width, [](float inverse) { return inverse >= 0.125f; });
  }

  PlainStrip(const Problem<float>& p, const Chunk& chunk, int64_t column)
      : StripColumns(chunk, column), p_(p) {
    for (int c = 0; c < padded_; ++c) {
      const int64_t k = first_ + std::min(c, width_ - 1);
      u_at_zero_[c] = p.spec.scale * p.inv_dof[k];
      u_slope_[c] = u_at_zero_[c] * p.to_cosine(k);
      power_[c] = p.power[k];
      peak_slope_[c] = p.peak_slope[k];
      w_slope_[c] = power_[c] * p.inv_dof[k] / p.spec.order;
      dof_grad_[c] = 0;
      set_in_rest(c, c < width_);
    }
  }

  const float* z() const { return z_; }

  void load(int64_t i) {
    if (row_ >= 0) mark_slots(true);
    row_ = i;
    mark_slots(false);
    if (i + 3 < p_.batch) prefetch(cosines_, i + 3, column_, width_);
  }

  // Adds the row's columns to `sums`, and returns their largest z.
  float add_to(Sums<float>& sums) {
    const float* cos = static_cast<const float*>(cosines_.at(row_, column_));
    STUDENT_LANES for (int c = 0; c < padded_; ++c) z_[c] =
        peak_[c] - power_[c] * log1p_(u(cos, c));
    const float top = largest<float>(padded_, [&](int c) { return z_[c]; });
    // Most strips lie below the top so far, and then need neither ties nor a merge.
    if (top < sums.top) {
      add_below<false>(sums);
    } else {
      Sums<float> own = empty_sums<float>();
      own.top = top;
      add_below<true>(own);
      if (top == kLowest<float>) own.ties = 0;  // every column is a slot
      sums = first_ == 0 ? own : merge(sums, own);
    }
    if (p_.spec.term == Term::kAPL) {
      sums.z_sum += sum_padded<float>(padded_, [&](int c) { return in_rest(c, z_[c]); });
    }
    return top;
  }

  Pull<float> write_gradient(const Matrix& tile, float upstream) {
    const Row<float> row = p_.row[row_];
    const float* cos = static_cast<const float*>(cosines_.at(row_, column_));
    float* out = static_cast<float*>(tile.at(row_, column_));
    STUDENT_LANES for (int c = 0; c < padded_; ++c) {
      u_[c] = u(cos, c);
      z_[c] = log1p_(u_[c]);
    }
    const auto write = [&](auto grad_at) {
      STUDENT_LANES for (int c = 0; c < padded_; ++c) {
        const float x = (peak_[c] - row.top) - power_[c] * z_[c];
        const float dz = in_rest(c, grad_at(x) * upstream), inverse = 1 / (1 + u_[c]);
        dof_grad_[c] += dz * (peak_slope_[c] - 0.5f * z_[c] + w_slope_[c] * (u_[c] * inverse));
        out[c] = dz * inverse * power_[c] * u_slope_[c];
      }
    };
    if (p_.bounded()) {
      write([&](float x) { return rest_grad(row, below(x), -0.0f); });
    } else {
      write([&](float x) {
        const float f = below(x);
        return f > row.lead_above ? row.lead_grad : row.coefficient[0] + row.coefficient[1] * f;
      });
    }
    return {-1, row_, 0, 0};
  }

  void write_dof_gradient(float* chunk_row) const {
    std::copy_n(dof_grad_, width_, chunk_row + column_);
  }

 private:
  // exp(x) for x up to about 0, within 4e-6.
  static float below(float x) { return mask(!(x < -87), rough_exp(x)); }

  template <bool kTies>
  void add_below(Sums<float>& sums) const {
    p_.bounded() ? add_below<kTies, true>(sums) : add_below<kTies, false>(sums);
  }

  template <bool kTies, bool kBounded>
  void add_below(Sums<float>& sums) const {
    const float top = sums.top;
    float ties = 0, s1 = 0, s2 = 0, s3 = 0, s4 = 0, s5 = 0, s6 = 0;
    static_assert(kMoments<float> == 6);
#pragma omp simd simdlen(16) reduction(+ : ties, s1, s2, s3, s4, s5, s6)
    for (int c = 0; c < padded_; ++c) {
      const float x = z_[c] - top;
      const bool tie = kTies && x == 0;
      const float f = mask(!tie, below(x));
      s1 += f;
      if constexpr (kTies) ties += mask(tie, 1.0f);
      if constexpr (kBounded) {
        const float large = mask(x > -13.8f, f);  // without_tiny
        const float f2 = large * large, f3 = f2 * large;
        s2 += f2, s3 += f3, s4 += f2 * f2, s5 += f2 * f3, s6 += f3 * f3;
      }
    }
    const float moments[] = {s1, s2, s3, s4, s5, s6};
    for (int j = 0; j < kMoments<float>; ++j) sums.moment[j] += moments[j];
    sums.ties += ties;
  }

  float in_rest(int c, float value) const {
    return bit_cast<float>(bit_cast<uint32_t>(value) & in_rest_[c]);
  }

  float u(const float* cos, int c) const {
    const float value = u_at_zero_[c] - u_slope_[c] * in_rest(c, cos[c]);
    return mask(!(value < 0), value);
  }

  void set_in_rest(int c, bool in) {
    in_rest_[c] = -uint32_t(in);
    peak_[c] = in ? p_.peak[first_ + c] : kLowest<float>;
  }

  void mark_slots(bool in) {
    for_each_slot(p_, row_, first_, width_, [&](int c) { set_in_rest(c, in); });
  }

  const Problem<float>& p_;
  int64_t row_ = -1;

  // u = u_at_zero_ - u_slope_ * (the product's result). Outside the rest, peak_ is kLowest.
  alignas(64) float u_at_zero_[kStrip], u_slope_[kStrip], peak_[kStrip], power_[kStrip];
  alignas(64) float peak_slope_[kStrip], w_slope_[kStrip], dof_grad_[kStrip];
  alignas(64) uint32_t in_rest_[kStrip];
  alignas(64) float u_[kStrip], z_[kStrip];  // in the backward pass z_ holds log1p(u)
};

// Calls use(strip) with the cheaper of the two kinds that serves these columns.
template <class T, class Use>
void with_strip(const Problem<T>& p, const Chunk& chunk, int64_t column, Use use) {
  if constexpr (sizeof(T) == 4) {
    if (PlainStrip::serves(p, chunk, column)) return use(PlainStrip(p, chunk, column));
  }
  use(Strip<T>(p, chunk, column));
}

}  // namespace student::cpu
