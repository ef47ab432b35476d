// One call of the loss as plain pointers and numbers. Nothing here depends on torch or a device.
//
// Each row has a few *slots*: its labels (for a dense target, the strongest one) and JNPL's drawn
// class. Slots are computed exactly, from the difference of two unit rows. All other columns, the
// *rest*, come from a matrix product and are only ever seen one chunk of classes at a time.
#pragma once

#include "math/bases.h"
#include "math/density.h"
#include "math/prior.h"
#include "math/sums.h"

namespace student {

enum class Dtype : int { kF64, kF32, kF16, kBF16 };
enum class Link : int { kSoftmax, kBounded, kTempered };  // from z to the base loss's p
enum class DofRule : int { kItself, kSquare, kAbs };
enum class Reduction : int { kNone, kSum, kMean };

STUDENT_INLINE int64_t size_of(Dtype dtype) {
  return dtype == Dtype::kF64 ? 8 : dtype == Dtype::kF32 ? 4 : 2;
}

template <class T>
constexpr Dtype kDtype = sizeof(T) == 8 ? Dtype::kF64 : Dtype::kF32;

STUDENT_INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
STUDENT_INLINE int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// The tensor cores take fp16 operands in packs of 16 bytes, and the library's best kernels need
// whole packs. So such operands are filled up with zeros: their rows, and the number of means.
constexpr int64_t kHalfPack = 8;

STUDENT_INLINE int64_t padded_for(Dtype operand, int64_t extent) {
  return operand == Dtype::kF16 ? round_up(extent, kHalfPack) : extent;
}

// Row-major. A null `data` means that the matrix is absent or not wanted.
struct Matrix {
  void* data;
  Dtype dtype;
  int64_t pitch;

  STUDENT_INLINE void* at(int64_t row, int64_t column = 0) const {
    return static_cast<char*>(data) + (row * pitch + column) * size_of(dtype);
  }
  STUDENT_INLINE Matrix from_row(int64_t row) const { return {at(row), dtype, pitch}; }
};

// The fields of Spec in student_ext/backends/interface.py. T is the accumulator.
template <class T>
struct Spec {
  Term term;
  Link link;
  DofRule dof_rule;
  Reduction reduction;
  int64_t ignore_index;
  bool centred;
  T a, b, scale, margin, center_weight, smoothing, order, robustness, least_dof, shortest;
};

template <class T>
struct Slot {
  int64_t label;  // among all classes; -1 if the slot is ignored, or merged into an earlier one
  T target;       // t
  T weight;       // w t, times ClassTerms::lift
  T distance, z;
  T grad;   // d(row's loss)/dz
  T logit;  // Posterior::logit(z)
};

// What only the rank that holds a slot's class knows. The other ranks leave zeros.
template <class T>
struct Found {
  T distance, z, class_weight, lift;
};

template <class T>
struct Row {
  int32_t counted;     // an ignored row gets inv_norm = 0, a zero unit row, and no gradient
  int32_t drawn;       // the slot of JNPL's class c
  T centre, inv_norm;  // the unit row is (features - centre) * inv_norm

  // The posterior. For a column of the rest, f = exp(z - top), v = gain * f, and
  // ln p = (bounded ? v : z - top) - log_norm.
  T top, gain, log_norm, sum_log_p;
  T label_z;     // of slot 0
  T lead_above;  // a column of the rest with f above this leads the row; see rows.h

  // The row's loss, its share of the mean's denominator, and d(loss)/dz in the rest: see rest_grad.
  T loss, share;
  T coefficient[kMoments<T> + 1];
  T lead_grad;
  T boost;  // JNPL's addend in column boost_class, which is -1 if there is none
  T bound;  // about the largest |d(loss)/dz| in the rest, to scale fp16 tiles
  int64_t boost_class;

  // For cuda/fused/step.h alone. Its kernels keep a row's values divided by 2^shift, and treat the
  // nearest class of the rest as a slot, if that is close. The rank that holds it sets `nearest`.
  T shift;
  uint32_t highest;
  Slot<T> nearest{-1};
};

template <class T>
struct Totals {
  T factor;  // what the reduction multiplies each row's loss by
  T bound;   // the largest Row::bound
  uint32_t ticket;
};

// What a rank tells the others.
template <class T>
struct Message {
  Sums<T>* sums;        // [parts, B]
  DenseSums<T>* dense;  // [parts, B]
  Found<T>* found;      // [B, S]
};

template <class T>
STUDENT_INLINE ValueAndSlope<T> dof_from_raw(const Spec<T>& spec, T r) {
  const DofRule rule = spec.dof_rule;
  const T sign = T(r > 0) - T(r < 0);
  const T n = (rule == DofRule::kSquare ? r * r : r * sign) + spec.least_dof;
  const T slope = rule == DofRule::kSquare ? 2 * r : sign;
  const T given = r > 0 ? r : T(NAN);  // a GPU cannot raise, so n <= 0 must reach the loss
  return {rule == DofRule::kItself ? given : n, rule == DofRule::kItself ? T(1) : slope};
}

// The largest z of each row so far, in falling order, and their classes: Term::kBest.
template <class T>
struct Best {
  int count;
  const T* temperature;  // one number, which divides z
  T* z;                  // [B, count]
  int64_t* classes;      // [B, count], among those held here
};

template <class T>
struct Problem {
  Spec<T> spec;
  int64_t batch, classes, dim;  // B; the K held here; D
  int64_t offset, total;        // the classes held here start at `offset` of `total`
  int given, slots;             // T labels a row in the target, and S slots
  int parts;                    // a row's sums may be kept in several parts, to fill a GPU
  T delta;                      // L / 2

  Matrix features, means;  // [B, D], [K, D]
  Matrix dense;            // [B, K], a dense target
  const T* dof;            // [K]
  const int64_t* labels;   // [B, T]
  const T* weights;        // [B, T]; absent for plain labels
  const T* class_weight;   // [K]
  const float* uniforms;   // [B, 2]
  const T* prior;          // [K]; or else
  const double* tally;     // [K + 1]; or neither. The backward pass has neither
  Best<T> best;
  T* loss;  // [B] or one number

  // The products' operands. `operand_means` is `means` itself, and the sweeps then divide by the
  // norms; or, when the dtypes differ, a copy with unit rows.
  Matrix unit_features, operand_means;
  Dtype product;  // of the products' results
  void* kept;     // the cosines of the first `kept_classes` classes, chunk after chunk
  int64_t kept_classes;

  Totals<T>* totals;
  Row<T>* row;                                                         // [B]
  Slot<T>* slot;                                                       // [B, S]
  T *inv_norm, *deficit, *peak, *power, *inv_dof, *peak_slope, *lift;  // [K] each
  Message<T> own;
  Message<T> peers;  // rank 0's; the others follow `peer_stride` bytes apart
  int64_t peer_stride;
  int ranks;

  STUDENT_INLINE bool bounded() const { return spec.link == Link::kBounded; }
  STUDENT_INLINE bool tempered() const { return spec.link == Link::kTempered; }
  // Whether the last slot is JNPL's drawn class.
  STUDENT_INLINE bool draws() const { return spec.term == Term::kJNPL && !tempered(); }
  STUDENT_INLINE bool copies_means() const { return operand_means.data != means.data; }
  STUDENT_INLINE int64_t padded(int64_t n) const { return padded_for(unit_features.dtype, n); }
  STUDENT_INLINE T to_cosine(int64_t k) const { return copies_means() ? T(1) : inv_norm[k]; }
  STUDENT_INLINE ClassTerms<T> terms(int64_t k) const {
    return {peak[k], power[k], inv_dof[k], peak_slope[k], lift[k]};
  }
  STUDENT_INLINE T prior_of(int64_t k) const {
    if (tally) return prior_from_tally<T>(tally, k, classes);
    return prior ? prior[k] : tempered() ? 1 / T(total) : T(1);
  }
  STUDENT_INLINE T coolness() const { return best.temperature ? 1 / *best.temperature : T(1); }
  // What `prepare` stores, given n, prior_of() and coolness().
  STUDENT_INLINE ClassTerms<T> terms_from(T n, T share, T cool) const {
    const ValueAndSlope<T> top = log_peak(n, delta);
    const T log_prior = log_(share);
    return {cool * (spec.order * top.value + log_prior), cool * spec.order * (n / 2 + delta), 1 / n,
            top.slope, exp_(-spec.robustness * log_prior)};
  }
  // What turns a class's sum of Slopes::dof into the gradient of `dof`.
  STUDENT_INLINE T dof_slope(int64_t k) const {
    return spec.order * dof_from_raw(spec, dof[k]).slope;
  }
  STUDENT_INLINE T weight_of(int64_t k) const { return class_weight ? class_weight[k] : T(1); }
  STUDENT_INLINE bool holds(int64_t label) const {
    return label >= offset && label < offset + classes;
  }
  STUDENT_INLINE T smoothed(T t) const {
    return (1 - spec.smoothing) * t + spec.smoothing / T(total);
  }
  // Whether the rest carries weight, which takes the second sweep.
  STUDENT_INLINE bool weighs() const {
    return dense.data || spec.smoothing > 0 || spec.term == Term::kConfidence ||
           spec.term == Term::kRank;
  }
};

// Classes [first, first + width) of those held here.
struct Chunk {
  int64_t first, width;
  Matrix cosines;  // [B, width]; times Problem::to_cosine
};

// The backward pass. The gradients are in their inputs' dtypes, and absent when not needed.
template <class T>
struct Gradients {
  const T* upstream;  // shaped as the loss
  Matrix features, means;
  T* dof;

  Matrix tile;          // [B, chunk]: d(loss)/d(Chunk::cosines) in the rest, and 0 in the slots
  Matrix feature_sum;   // [B, D] of T: tile * operand_means, summed over the chunks so far
  Matrix feature_part;  // [B, D]: this chunk's addend, unless it went straight to feature_sum
  Matrix mean_part;     // [chunk, D]: tile' * unit_features; may be the chunk's rows of `means`

  STUDENT_INLINE T of_row(const Problem<T>& p, int64_t i) const {
    return p.spec.reduction == Reduction::kNone ? upstream[i] : upstream[0] * p.totals->factor;
  }
};

}  // namespace student
