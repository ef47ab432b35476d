// Strip for the common case, in a third fewer operations: float cosines, no weight in the rest,
// and n small enough that no slope cancels. Its methods do what those of Strip do.
#pragma once

#include "cpu/strip.h"

namespace student::cpu {

// The columns of one vector.
#define STUDENT_FROM(first, c) STUDENT_VECTOR for (int c = first; c < first + kLanes; ++c)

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
  STUDENT_WIDE void sweep(int64_t begin, int64_t end, Seen seen) {
    for_each_turn(p_, begin, end, 2 * padded_, [&](const Turn& turn) {
      each_logarithm(turn, [&](int r, int c, float log) { z_[r][c] = peak_[c] - power_[c] * log; });
      fill_slots(turn, kLowest<float>);
      const auto larger = [](float a, float b) { return at_least(a, b); };
      const auto top = fold(turn, kLowest<float>, larger, [&](int r, int c) { return z_[r][c]; });
      turn.each([&](int64_t i, int r) { seen(i, z_[r], top[r]); });
      add_to_sums(turn, top);
    });
  }

  template <class Pulled>
  STUDENT_WIDE void write_tile(const Gradients<float>& g, int64_t begin, int64_t end, Pulled) {
    for_each_turn(p_, begin, end, 2 * padded_, [&](const Turn& turn) {
      each_logarithm(turn, [&](int r, int c, float log) { log_[r][c] = log; });
      if (p_.bounded()) {
        differentiate(turn, g,
                      [](const Row<float>& row, float f) { return rest_grad(row, f, -0.0f); });
      } else {
        differentiate(turn, g, [](const Row<float>& row, float f) {
          const float linear = row.coefficient[0] + row.coefficient[1] * f;
          return f > row.lead_above ? row.lead_grad : linear;
        });
      }
      fill_slots(turn, 0);
      turn.each([&](int64_t i, int r) {
        const float* cos = in_strip(cosines_, i);
        float* out = in_strip(g.tile, i);
        STUDENT_LANES for (int c = 0; c < padded_; ++c) {
          const float dz = z_[r][c], at = u(cos, c), inverse = 1 / (1 + at);
          dof_grad_[c] += dz * (peak_slope_[c] - 0.5f * log_[r][c] + w_slope_[c] * (at * inverse));
          out[c] = dz * inverse * power_[c] * u_slope_[c];
        }
      });
    });
  }

  void write_dof_gradient(float* chunk_row) const {
    std::copy_n(dof_grad_, width_, chunk_row + column_);
  }

 private:
  // exp(x) for x up to about 0, within 4e-6.
  static float below(float x) { return mask(!(x < -87), rough_exp(x)); }

  float* in_strip(const Matrix& matrix, int64_t i) const {
    return static_cast<float*>(matrix.data) + i * matrix.pitch + column_;
  }

  // A row's padding may hold anything.
  float u(const float* cos, int c) const {
    const float known = bit_cast<float>(bit_cast<uint32_t>(cos[c]) & exists_[c]);
    const float value = u_at_zero_[c] - u_slope_[c] * known;
    return mask(!(value < 0), value);
  }

  // Calls step(r, first) for each place r and each vector of columns. The places are the inner
  // loop, which is thus long even where a row is one vector.
  template <class Step>
  void each_vector(const Turn& turn, Step step) const {
    for (int first = 0; first < padded_; first += kLanes) {
      STUDENT_SCALAR for (int r = 0; r < turn.count; ++r) step(r, first);
    }
  }

  // Calls use(r, c, log1p(u)) for each place and column, row by row, as memory likes to be read.
  template <class Use>
  void each_logarithm(const Turn& turn, Use use) const {
    // A strip's rows lie too far apart for the hardware to see the next turn's coming.
    const bool more = turn.row[turn.count - 1] + turn.count < p_.batch;
    const int64_t ahead = more ? turn.count * cosines_.pitch : 0;
    turn.each([&](int64_t i, int r) {
      const float* cos = in_strip(cosines_, i);
      for (int first = 0; first < padded_; first += kLanes) {
        prefetch(cos + ahead + first, 1);
        STUDENT_FROM(first, c) use(r, c, log1p_(u(cos, c)));
      }
    });
  }

  void fill_slots(const Turn& turn, float value) {
    for (int j = 0; j < p_.slots; ++j) {
      turn.each([&](int64_t i, int r) {
        const int c = slot_column(p_, i, j);
        if (c >= 0) z_[r][c] = value;
      });
    }
  }

  // Joins each row's term(r, c) over the columns.
  template <class Join, class Of>
  ForTurn<float> fold(const Turn& turn, float start, Join join, Of term) {
    TurnLanes<float> lanes(start);
    each_vector(turn, [&](int r, int first) {
      float* own = lanes[r];
      STUDENT_FROM(first, c) own[c - first] = join(own[c - first], term(r, c));
    });
    return lanes.fold(join);
  }

  // Calls add(a row's Sums, its sum of term(r, c)).
  template <class Of, class Add>
  void add_up(const Turn& turn, Of term, Add add) {
    const auto total = fold(turn, -0.0f, std::plus<float>(), term);
    turn.each([&](int64_t i, int r) { add(p_.own.sums[i], total[r]); });
  }

  STUDENT_WIDE void add_to_sums(const Turn& turn, const ForTurn<float>& top) {
    // Most strips lie below the top so far, and then need neither ties nor a merge.
    bool ties = false;
    float level[kTurn];
    turn.each([&](int64_t i, int r) {
      Sums<float>& sums = p_.own.sums[i];
      if (top[r] >= sums.top) {
        if (first_ > 0)
          sums = merge(sums, {0, top[r], kLowest<float>});  // rescales them to this top
        sums.top = top[r];
        ties = true;
      }
      level[r] = at_least(sums.top, kLowest<float> / 2);  // slots must not tie with an empty rest
    });
    const auto tie = [&](int r, int c) { return mask(z_[r][c] == level[r], 1.0f); };
    if (ties) add_up(turn, tie, [](Sums<float>& sums, float sum) { sums.ties += sum; });

    const auto in_rest = [&](int r, int c) { return mask(z_[r][c] != kLowest<float>, z_[r][c]); };
    if (p_.spec.term == Term::kAPL) {
      add_up(turn, in_rest, [](Sums<float>& sums, float sum) { sums.z_sum += sum; });
    }

    const auto add_moment = [&](int j, auto term) {
      add_up(turn, term, [=](Sums<float>& sums, float sum) { sums.moment[j] += sum; });
    };
    add_moment(0, [&](int r, int c) {
      const float x = z_[r][c] - level[r];
      return z_[r][c] = mask(x != 0, below(x));
    });
    if (!p_.bounded()) return;
    each_vector(turn, [&](int r, int first) {
      STUDENT_FROM(first, c) log_[r][c] = z_[r][c] = without_tiny(z_[r][c]);
    });
    for (int j = 1; j < kMoments<float>; ++j) {
      add_moment(j, [&](int r, int c) { return log_[r][c] *= z_[r][c]; });
    }
  }

  // `grad_at(row, f)` is d(row's loss)/dz.
  template <class GradAt>
  void differentiate(const Turn& turn, const Gradients<float>& g, GradAt grad_at) {
    float upstream[kTurn];
    turn.each([&](int64_t i, int r) { upstream[r] = g.of_row(p_, i); });
    each_vector(turn, [&](int r, int first) {
      Row<float> row = p_.row[turn.row[r]];
      STUDENT_FROM(first, c) {
        const float f = below((peak_[c] - row.top) - power_[c] * log_[r][c]);
        z_[r][c] = upstream[r] * grad_at(row, f);
      }
    });
  }

  const Problem<float>& p_;

  // Of the classes. u = u_at_zero_ - u_slope_ * (the product's result).
  alignas(64) float u_at_zero_[kStrip], u_slope_[kStrip], peak_[kStrip], power_[kStrip];
  alignas(64) float peak_slope_[kStrip], w_slope_[kStrip], dof_grad_[kStrip];
  alignas(64) uint32_t exists_[kStrip];
  // Of a turn's rows, at a pitch that spreads them over the cache. A sweep turns z_ into f and
  // keeps its powers in log_. In the backward pass z_ holds the gradient of z, and log_ is
  // log1p(u).
  static constexpr int kRowPitch = kStrip + kLanes;
  alignas(64) float log_[kTurn][kRowPitch], z_[kTurn][kRowPitch];
};

// Calls use(strip) with the cheaper of the two kinds that serves these columns.
template <class T, class Use>
STUDENT_WIDE void with_strip(const Problem<T>& p, const Chunk& chunk, int64_t column, Use use) {
  if constexpr (sizeof(T) == 4) {
    if (PlainStrip::serves(p, chunk, column)) return use(PlainStrip(p, chunk, column));
  }
  use(Strip<T>(p, chunk, column));
}

}  // namespace student::cpu
