// The two sums over a class's rows that no product gives. With G = c E, they are the gradient of n,
// and along = sum of G cos, which the normalisation takes out of the mean's gradient. Both need v,
// which is read back from E while the tensor cores multiply it.
#pragma once

#include "cuda/fused/outlet.cuh"
#include "cuda/fused/step.h"

namespace student::cuda {

// The note about 64 rows of the batch.
struct alignas(16) RowFactors {
  float c[kPanel], shift[kPanel];
  Flag shifted;

  STUDENT_DEVICE void store(unsigned thread, RowFactor row) {
    c[thread] = row.c, shift[thread] = row.shift;
    shifted.store(thread, row.shift != 0);
  }
};

// The note about 64 classes of a band, in the order of E's columns.
struct ColumnNote {
  struct alignas(16) Entry {
    float offset, slope;  // lg2(v) = offset - slope * lg2(E), under the guessed shift
    float inv_dof, peak_slope, inv_gain, inv_rate;
    float to_gradient;
    bool is_short;
    Outlet outlet;

    // A class from `end` on has E = 0.
    STUDENT_DEVICE static Entry of(const Problem<float>& p, int k, int end, float guess,
                                   float from_tile) {
      const int held = min(k, end - 1);
      const ClassTerms<float> terms = p.terms(held);
      const Curve curve = Curve::of(p.spec.scale, terms);
      return {(curve.peak - guess) / curve.drop,
              1 / curve.drop,
              terms.inv_dof,
              terms.peak_slope,
              curve.inv_gain,
              1 / curve.rate,
              from_tile * p.inv_norm[held],
              p.deficit[held] != 0};
    }
  };
  Entry classes[kPanel];

  STUDENT_DEVICE void store(unsigned thread, const Entry& own) { classes[thread] = own; }
  STUDENT_DEVICE const Entry& of_row(int r) const { return classes[Slab::row(r) % kPanel]; }
};

// For the two classes that are a thread's rows of E'.
class ColumnSums {
 public:
  STUDENT_DEVICE explicit ColumnSums(const ColumnNote& note) {
    STUDENT_ROWS(r) {
      const ColumnNote::Entry& own = note.of_row(r);
      offset_[r] = own.offset, slope_[r] = own.slope, series_[r] = needs_series(own.inv_dof);
    }
  }

  // The thread's cells of a panel of E', and their rows' c.
  struct Step {
    Pairs kept;
    float c[Slab::kCells];
    bool shifted;
  };

  STUDENT_DEVICE Step load(uint32_t panel, const RowFactors& rows) const {
    Step step;
    load_pairs<false>(step.kept, panel);
    STUDENT_CELLS(c) step.c[c] = rows.c[Slab::column(c, place_)];
    return step.shifted = rows.shifted.is_set(), step;
  }

  STUDENT_DEVICE void add(const Step& step, const RowFactors& rows) {
    any_lane(series_[0] | series_[1] | step.shifted) ? add<true>(step, rows)
                                                     : add<false>(step, rows);
  }

  struct Totals {
    float dof, along;  // `along` is 0 for a short mean, which is not normalised
  };

  // All of a warp's lanes call it.
  STUDENT_DEVICE Totals totals(const Problem<float>& p, int r, const ColumnNote::Entry& own) const {
    const float plain = across_row(plain_[r]);
    float of_u = across_row(first_[r]), of_excess = across_row(second_[r]);
    if (!series_[r]) of_u -= plain, of_excess = kLn2 * of_excess - of_u;

    // d(loss)/dz is G v / gain, and v times the slope of z in n is linear in the three.
    const float dof =
        own.peak_slope * (plain + of_u) + p.delta * own.inv_dof * of_u - of_excess / 2;
    return {dof * own.inv_gain, own.is_short ? 0 : plain - of_u * own.inv_rate};
  }

 private:
  template <bool kCareful>
  STUDENT_DEVICE void add(const Step& step, const RowFactors& rows) {
    STUDENT_CELLS(c) {
      STUDENT_ROWS(r) {
        const float e = bfloat_of(step.kept[c / 2 * 2 + r], c % 2);
        const float lg2_e = __log2f(e) + (kCareful ? rows.shift[Slab::column(c, place_)] : -0.0f);
        const float lg2_v = fminf(offset_[r] - slope_[r] * lg2_e, 64);  // E may be 0
        const float g = step.c[c] * e, x = lg2_v * kLn2;
        plain_[r] += g;
        if (kCareful && series_[r]) {
          first_[r] += g * x * (1 + x * (1.0f / 2 + x * (1.0f / 6 + x * (1.0f / 24))));
          second_[r] += g * x * x * (1.0f / 2 + x * (1.0f / 3 + x * (1.0f / 8)));
        } else {
          const float g_v = g * exp2f(lg2_v);
          first_[r] += g_v, second_[r] += g_v * lg2_v;
        }
      }
    }
  }

  const int place_ = remembered(Slab::place());
  float offset_[2], slope_[2];
  bool series_[2];
  // The sums of G, G v and G v lg2(v). A class with a large n, where those would cancel, has the
  // sums of G, G (v - 1) and G (v ln(v) - v + 1).
  float plain_[2] = {0, 0}, first_[2] = {0, 0}, second_[2] = {0, 0};
};

}  // namespace student::cuda
