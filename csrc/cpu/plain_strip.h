// Strip for the common case, in a third fewer operations: float cosines, no weight in the rest,
// and n small enough that no slope cancels. Its methods do what those of Strip do.
#pragma once

#include "cpu/strip.h"

namespace student::cpu {

class PlainStrip : public StripColumns {
 public:
  static bool serves(const Problem<float>& p, const Chunk& chunk, int64_t column) {
    const float* inv_dof = p.inv_dof + chunk.first + column;
    const int width = strip_width(chunk, column);
    return !p.weighs() && p.spec.term != Term::kJNPL && p.product == Dtype::kF32 &&
           std::all_of(inv_dof, inv_dof + width, [](float inverse) { return inverse >= 0.125f; });
  }

  PlainStrip(const Problem<float>& p, const Chunk& chunk, int64_t column)
      : StripColumns(chunk, column), p_(p) {
    for (int c = 0; c < padded_; ++c) {
      const int64_t k = first_ + std::min(c, width_ - 1);
      u_at_zero_[c] = p.spec.scale * p.inv_dof[k];
      u_slope_[c] = u_at_zero_[c] * p.to_cosine(k);
      peak_[c] = c < width_ ? p.peak[k] : kLowest<float>;
      power_[c] = p.power[k];
      peak_slope_[c] = p.peak_slope[k];
      w_slope_[c] = power_[c] * p.inv_dof[k] / p.spec.order;
      dof_grad_[c] = 0;
      exists_[c] = -uint32_t(c < width_);
    }
  }

  template <class Seen>
  void sweep(int64_t begin, int64_t end, Seen seen) {
    float top[kTurn];
    const auto logits = [&](int64_t i, int r) {
      const float* cos = cosines(i);
      STUDENT_LANES for (int c = 0; c < padded_; ++c) {
        z_[r][c] = peak_[c] - power_[c] * log1p_(u(cos, c));
      }
      for_each_slot(p_, i, first_, width_, [&](int c) { z_[r][c] = kLowest<float>; });
    };
    const auto find_top = [&](int64_t, int r) {
      top[r] = largest<float>(padded_, [&](int c) { return z_[r][c]; });
    };
    const auto add = [&](int64_t i, int r) {
      add_to(p_.own.sums[i], z_[r], top[r]);
      seen(i, z_[r], top[r]);
    };
    in_turns(p_, begin, end, logits, find_top, add);
  }

  template <class Pulled>
  void write_tile(const Gradients<float>& g, int64_t begin, int64_t end, Pulled) {
    const auto logarithms = [&](int64_t i, int r) {
      const float* cos = cosines(i);
      STUDENT_LANES for (int c = 0; c < padded_; ++c) log_[r][c] = log1p_(u(cos, c));
    };
    const auto slopes = [&](int64_t i, int r) {
      const Row<float>& row = p_.row[i];
      const float top = row.top, upstream = g.of_row(p_, i);
      const auto fill = [&](auto grad_at) {
        STUDENT_LANES for (int c = 0; c < padded_; ++c) {
          z_[r][c] = upstream * grad_at(below((peak_[c] - top) - power_[c] * log_[r][c]));
        }
      };
      const float above = row.lead_above, lead = row.lead_grad;
      const float constant = row.coefficient[0], linear = row.coefficient[1];
      p_.bounded() ? fill([row](float f) { return rest_grad(row, f, -0.0f); })
                   : fill([=](float f) { return f > above ? lead : constant + linear * f; });
      for_each_slot(p_, i, first_, width_, [&](int c) { z_[r][c] = 0; });
    };
    const auto write = [&](int64_t i, int r) {
      const float* cos = static_cast<const float*>(cosines_.at(i, column_));
      float* out = static_cast<float*>(g.tile.at(i, column_));
      STUDENT_LANES for (int c = 0; c < padded_; ++c) {
        const float dz = z_[r][c], at = u(cos, c), inverse = 1 / (1 + at);
        dof_grad_[c] += dz * (peak_slope_[c] - 0.5f * log_[r][c] + w_slope_[c] * (at * inverse));
        out[c] = dz * inverse * power_[c] * u_slope_[c];
      }
    };
    in_turns(p_, begin, end, logarithms, slopes, write);
  }

  void write_dof_gradient(float* chunk_row) const {
    std::copy_n(dof_grad_, width_, chunk_row + column_);
  }

 private:
  // exp(x) for x up to about 0, within 4e-6.
  static float below(float x) { return mask(!(x < -87), rough_exp(x)); }

  const float* cosines(int64_t i) const {
    if (i + kTurn < p_.batch) prefetch(cosines_, i + kTurn, column_, width_);
    return static_cast<const float*>(cosines_.at(i, column_));
  }

  // A row's padding may hold anything.
  float u(const float* cos, int c) const {
    const float known = bit_cast<float>(bit_cast<uint32_t>(cos[c]) & exists_[c]);
    const float value = u_at_zero_[c] - u_slope_[c] * known;
    return mask(!(value < 0), value);
  }

  void add_to(Sums<float>& sums, const float* z, float top) {
    // Most strips lie below the top so far, and then need neither ties nor a merge.
    if (top < sums.top) {
      add_below<false>(sums, z);
    } else if (top != kLowest<float>) {                              // else every column is a slot
      if (first_ > 0) sums = merge(sums, {0, top, kLowest<float>});  // rescales them to this top
      sums.top = top;
      add_below<true>(sums, z);
    }
    if (p_.spec.term == Term::kAPL) {
      const auto in_rest = [=](int c) { return mask(z[c] != kLowest<float>, z[c]); };
      sums.z_sum += sum_padded<float>(padded_, in_rest);
    }
  }

  // Only if kTies may a column equal sums.top.
  template <bool kTies>
  void add_below(Sums<float>& sums, const float* z) {
    const float top = sums.top;
    const auto is_tie = [=](int c) { return kTies && z[c] == top; };
    const auto ties = [=](int c) { return mask(is_tie(c), 1.0f); };
    const auto others = [&](int c) { return f_[c] = mask(!is_tie(c), below(z[c] - top)); };
    if (kTies) sums.ties += sum_padded<float>(padded_, ties);
    sums.moment[0] += sum_padded<float>(padded_, others);
    if (!p_.bounded()) return;
    STUDENT_LANES for (int c = 0; c < padded_; ++c) term_[c] = f_[c] = without_tiny(f_[c]);
    for (int j = 1; j < kMoments<float>; ++j) {
      sums.moment[j] += sum_padded<float>(padded_, [&](int c) { return term_[c] *= f_[c]; });
    }
  }

  const Problem<float>& p_;

  // Of the classes. u = u_at_zero_ - u_slope_ * (the product's result).
  alignas(64) float u_at_zero_[kStrip], u_slope_[kStrip], peak_[kStrip], power_[kStrip];
  alignas(64) float peak_slope_[kStrip], w_slope_[kStrip], dof_grad_[kStrip];
  alignas(64) uint32_t exists_[kStrip];
  // Of a turn's rows. In the backward pass z_ holds the gradient of z, and log_ is log1p(u).
  alignas(64) float z_[kTurn][kStrip], log_[kTurn][kStrip], f_[kStrip], term_[kStrip];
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
