// The two sums over a class's rows that no product gives. With G = c E, they are the gradient of n,
// and along = sum of G cos, which the normalisation takes out of the mean's gradient. Both need v,
// which is read back from E while the tensor cores multiply it.
#pragma once

#include "cuda/fused/outlet.cuh"
#include "cuda/fused/step.h"

namespace student::cuda {

// The note about 64 rows of the batch.
struct RowFactors {
  struct alignas(16) Two {
    float c[2], lg2_c[2];
  };
  Two twos[kPanel / 2];
  float shift[kPanel];
  Flag careful;

  // A row beyond the batch has a c of -0, since its E is 0 and has no logarithm.
  STUDENT_DEVICE void store(unsigned thread, RowFactor row) {
    Two& two = twos[thread / 2];
    two.c[thread % 2] = row.c, two.lg2_c[thread % 2] = __log2f(row.c);
    shift[thread] = row.shift;
    careful.store(thread, row.shift != 0 || signbit(row.c));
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
    // Under a flat density, Kept::kNothing would count for something.
    careful_ = any_lane(series_[0] | series_[1] | (fmaxf(slope_[0], slope_[1]) > 0.25f));
  }

  // The thread's cells of a panel of E', and their rows' factors.
  struct Step {
    Pairs kept;
    RowFactors::Two twos[Slab::kCells / 2];
    bool careful;
  };

  STUDENT_DEVICE Step load(uint32_t panel, const RowFactors& rows) const {
    Step step;
    load_pairs<false>(step.kept, panel, line_);
    STUDENT_CELLS(c) step.twos[c / 2] = rows.twos[Slab::column(c, 0) / 2 + place_];
    return step.careful = rows.careful.is_set(), step;
  }

  STUDENT_DEVICE void add(const Step& step, const RowFactors& rows) {
    const auto for_cells = [&](auto add_cell) {
      STUDENT_CELLS(c) {
        STUDENT_ROWS(r) add_cell(r, c, bfloat_of(step.kept[c / 2 * 2 + r], c % 2));
      }
    };
    if (any_lane(careful_ | step.careful)) {
      for_cells([&](int r, int c, float e) {
        add_with_care(r, e, step.twos[c / 2].c[c % 2], rows.shift[Slab::column(c, place_)]);
      });
    } else {
      for_cells([&](int r, int c, float e) {
        add_quickly(r, e, step.twos[c / 2].c[c % 2], step.twos[c / 2].lg2_c[c % 2]);
      });
    }
  }

  struct Totals {
    float dof, along;  // `along` is 0 for a short mean, which is not normalised
  };

  // All of a warp's lanes call it.
  STUDENT_DEVICE Totals totals(const Problem<float>& p, int r, const ColumnNote::Entry& own) const {
    const float plain = across_row(plain_[r]);
    float of_u = across_row(first_[r]), of_excess = across_row(second_[r]);
    if (!series_[r]) {
      const float unit = exp2f(own.offset), of_v = unit * of_u;
      const float of_v_lg2_v = own.offset * of_v - own.slope * unit * of_excess;
      of_u = of_v - plain, of_excess = kLn2 * of_v_lg2_v - of_u;
    }

    // d(loss)/dz is G v / gain, and v times the slope of z in n is linear in the three.
    const float dof =
        own.peak_slope * (plain + of_u) + p.delta * own.inv_dof * of_u - of_excess / 2;
    return {dof * own.inv_gain, own.is_short ? 0 : plain - of_u * own.inv_rate};
  }

 private:
  STUDENT_DEVICE void add_quickly(int r, float e, float c, float lg2_c) {
    const float lg2_e = __log2f(e), g_w = exp2f((1 - slope_[r]) * lg2_e + lg2_c);
    plain_[r] += c * e, first_[r] += g_w, second_[r] += g_w * lg2_e;
  }

  STUDENT_DEVICE void add_with_care(int r, float e, float c, float shift) {
    const float g = e <= Kept::kNothing ? 0 : c * e;
    const float lg2_e = __log2f(fmaxf(e, Kept::kNothing)) + shift;
    const float lg2_w = fminf(-slope_[r] * lg2_e, 64);
    plain_[r] += g;
    if (series_[r]) {
      const float x = (offset_[r] + lg2_w) * kLn2;
      first_[r] += g * x * (1 + x * (1.0f / 2 + x * (1.0f / 6 + x * (1.0f / 24))));
      second_[r] += g * x * x * (1.0f / 2 + x * (1.0f / 3 + x * (1.0f / 8)));
    } else {
      const float g_w = g * exp2f(lg2_w);
      first_[r] += g_w, second_[r] += g_w * lg2_e;
    }
  }

  const int place_ = remembered(Slab::place());
  const uint32_t line_ = remembered(left_line<false>());
  float offset_[2], slope_[2];
  bool series_[2], careful_;
  // With w = v / 2^offset, the sums of G, G w and G w lg2(E). A class with a large n, where those
  // would cancel, has the sums of G, G (v - 1) and G (v ln(v) - v + 1).
  float plain_[2] = {0, 0}, first_[2] = {0, 0}, second_[2] = {0, 0};
};

}  // namespace student::cuda
