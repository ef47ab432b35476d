// The base losses as functions of ln p_k, with their slopes. loss/bases.py defines them.
#pragma once

#include "math/elementary.h"

namespace student {

// The base losses, then the passes that share their kernels. Python checks the names at import.
enum class Term : int {
  kCE,
  kGCE,
  kSCE,
  kMAE,
  kFocal,
  kAPL,
  kJS,
  kJNPL,
  kConfidence,
  kRank,
  kBest
};
constexpr char kTermNames[] = "ce gce sce mae focal apl js jnpl confidence rank best";

template <class T>
struct BaseLoss {
  T value;
  T slope;   // in ln p_k
  T spread;  // in sum_j ln p_j
};

template <class T>
struct BaseInput {
  T log_p, sum_log_p;
  T a, b;  // Base.weights()

  STUDENT_INLINE T p() const { return exp_(log_p); }
  STUDENT_INLINE T miss() const { return at_least(-expm1_(log_p), T(0)); }  // 1 - p
};

struct CE {
  template <class T>
  STUDENT_INLINE BaseLoss<T> operator()(BaseInput<T> x) const {
    return {-x.log_p, -1, 0};
  }
};

struct GCE {
  template <class T>
  STUDENT_INLINE BaseLoss<T> operator()(BaseInput<T> x) const {
    return {-expm1_(x.a * x.log_p) * (1 / x.a), -exp_(x.a * x.log_p), 0};
  }
};

struct SCE {
  template <class T>
  STUDENT_INLINE BaseLoss<T> operator()(BaseInput<T> x) const {
    return {-x.a * x.log_p + x.b * x.miss(), -x.a - x.b * x.p(), 0};
  }
};

struct MAE {
  template <class T>
  STUDENT_INLINE BaseLoss<T> operator()(BaseInput<T> x) const {
    return {x.a * x.miss(), -x.a * x.p(), 0};
  }
};

struct Focal {
  template <class T>
  STUDENT_INLINE BaseLoss<T> operator()(BaseInput<T> x) const {
    const T miss = at_least(x.miss(), T(1e-30)), surprise = at_least(-x.log_p, T(0));
    const T focus = exp_(x.a * log_(miss));
    return {focus * surprise, -focus * (1 + x.a * x.p() * surprise / miss), 0};
  }
};

struct APL {
  template <class T>
  STUDENT_INLINE BaseLoss<T> operator()(BaseInput<T> x) const {
    const T inverse = 1 / x.sum_log_p, active = x.a * inverse * x.log_p;
    return {active + x.b * x.miss(), x.a * inverse - x.b * x.p(), -active * inverse};
  }
};

struct JS {
  template <class T>
  STUDENT_INLINE BaseLoss<T> operator()(BaseInput<T> x) const {
    x.log_p = at_least(x.log_p, T(-40));
    const T p = x.p(), miss = x.miss(), gap = log1p_(x.a * miss / p);  // ln m_y - ln p_y
    const T value = miss - (x.a * x.log_p + (p + x.a * miss) * gap) * (1 / ((1 - x.a) * x.b));
    return {value, -p * (1 + gap * (1 / x.b)), 0};
  }
};

// JNPL's negative term over all other classes at once. Its other terms are the row's: see rows.h.
struct AllNegatives {
  template <class T>
  STUDENT_INLINE BaseLoss<T> operator()(BaseInput<T> x) const {
    return {x.b * x.miss(), -x.b * x.p(), 0};
  }
};

// The tempered link. `x.log_p` is ln P, and the base loss sees (P^q - 1) / q in its place.
template <class T, class Base>
STUDENT_INLINE BaseLoss<T> tempered(Base base, BaseInput<T> x, T q) {
  const T exponent = q * x.log_p;
  x.log_p = expm1_(exponent) * (1 / q);
  const BaseLoss<T> loss = base(x);
  return {loss.value, loss.slope * exp_(exponent), 0};
}

#if defined(__GNUC__)
#pragma GCC diagnostic error "-Wswitch"  // a Term without a case must not run as another
#endif

// Calls `use` with the base loss as a type, which keeps the switch out of any loop inside it.
template <class Use>
STUDENT_INLINE auto with_base(Term term, Use use) {
  switch (term) {
    case Term::kGCE:
      return use(GCE{});
    case Term::kSCE:
      return use(SCE{});
    case Term::kMAE:
      return use(MAE{});
    case Term::kFocal:
      return use(Focal{});
    case Term::kAPL:
      return use(APL{});
    case Term::kJS:
      return use(JS{});
    case Term::kJNPL:
      return use(AllNegatives{});
    case Term::kCE:
    case Term::kConfidence:
    case Term::kRank:
    case Term::kBest:
      break;
  }
  return use(CE{});
}

// `robustness` is Spec's, which is 0 unless the link is tempered.
template <class T>
STUDENT_INLINE BaseLoss<T> base_loss(Term term, BaseInput<T> x, T robustness) {
  return with_base(
      term, [=](auto base) { return robustness > 0 ? tempered(base, x, robustness) : base(x); });
}

}  // namespace student
