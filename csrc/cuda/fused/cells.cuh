// From a cosine in a register to E, in the hardware's base 2.
//
// With v = 1 + d / n and the gain g = dz/d(cos) at d = 0, E = f g / v. Most cells take a quick
// formula of four instructions. A careful one serves the rare cases, which a warp decides together.
#pragma once

#include "cuda/common/fast.cuh"
#include "cuda/common/ring.cuh"
#include "cuda/common/team.cuh"

namespace student::cuda {

// Above n = 16, lg2(v) keeps too few digits for half precision, in z and in its slope in n.
STUDENT_DEVICE bool needs_series(float inv_dof) { return inv_dof < 1.0f / 16; }

// A tiny n would take the quick formulas out of range: a cosine may have been rounded to over 1.
STUDENT_DEVICE bool needs_care(float inv_dof) { return needs_series(inv_dof) || inv_dof > 16; }

// d / s. Rounding can make it negative. Its size is then no worse than 0, and costs no instruction.
STUDENT_DEVICE float gap_of(float cos) { return fabsf(1 - cos); }

// After a vote ptxas knows that the lanes branch together, and keeps no second copy of the code.
STUDENT_DEVICE bool whole_warp(bool holds) { return __all_sync(kAllLanes, holds); }
STUDENT_DEVICE bool any_lane(bool holds) { return __any_sync(kAllLanes, holds); }

// The larger of two floats if that is positive. Positive floats have the order of their bits, and
// Hopper takes the largest of three ints in one instruction.
STUDENT_DEVICE float larger_positive(float a, float b) {
  return bit_cast<float>(max(bit_cast<int>(a), bit_cast<int>(b)));
}

// With this added, every lg2(E) that matters is positive, and so suits `larger_positive`.
constexpr float kLevelBias = 1024;

// The floor of a row's highest lg2(E). Row::highest has kLevelBias in it, so that an integer atomic
// can raise it.
STUDENT_DEVICE float highest_level(const Row<float>& row) {
  return float(row.highest) - kLevelBias;
}

// Exactly, for a whole number in the range of a float's exponent.
STUDENT_DEVICE float power_of_two(float exponent) {
  return bit_cast<float>(unsigned(int(exponent) + 127) << 23);
}

// In a note: whether something holds for any of its rows or classes.
struct Flag {
  alignas(2) bool of_warp[kHelpers / kWarp];

  STUDENT_DEVICE void store(unsigned thread, bool holds) {
    const bool any = any_lane(holds);
    if (thread % kWarp == 0) of_warp[thread / kWarp] = any;
  }
  STUDENT_DEVICE bool is_set() const { return *reinterpret_cast<const uint16_t*>(of_warp); }
};

// Over the lanes that share a row of a fragment.
template <class T, class Combine = Add>
STUDENT_DEVICE T across_row(T value, Combine combine = {}) {
  return across_warp<Slab::kLanes>(value, combine);
}

// What is out of the ordinary in a warp's share of a slab.
struct Marks {
  bool any_slot, careful;
  unsigned hidden[2];  // for the thread's rows, a bit for each cell that is a slot

  // Calls run(with_care, with_slots), with the cheapest two constants that will do.
  template <class Run>
  STUDENT_DEVICE void choose(Run run) const {
    if (careful) return run(std::true_type{}, std::true_type{});
    if (any_slot) return run(std::false_type{}, std::true_type{});
    run(std::false_type{}, std::false_type{});
  }
};

struct Cell {
  float lg2;     // of E
  float weight;  // with which E enters its row's sum. In the forward pass that is f / E

  // With E = 0 if bit c of `hidden` is set.
  STUDENT_DEVICE Cell unless(unsigned hidden, int c) const {
    return {hidden & 1u << c ? -INFINITY : lg2, weight};
  }
};

// The terms of class k, or beyond `end`, those of a class with E = 0.
STUDENT_DEVICE ClassTerms<float> terms_before(const Problem<float>& p, int64_t k, int64_t end) {
  return k < end ? p.terms(k) : ClassTerms<float>{-INFINITY, 1, 1, 0, 1};
}

// lg2(E) = peak - drop * lg2(v), with v = 1 + rate * gap.
struct alignas(16) Curve {
  float peak, drop, rate, inv_gain;

  STUDENT_DEVICE static Curve of(float scale, ClassTerms<float> terms) {
    const float rate = scale * terms.inv_dof, gain = terms.power * rate;
    return {terms.peak * kLog2E + __log2f(gain), terms.power + 1, rate, 1 / gain};
  }

  STUDENT_DEVICE Cell at(float cos) const {
    const float u = rate * gap_of(cos);
    return {peak - drop * kLog2E * fast_log1p(u), inv_gain + inv_gain * u};
  }
};

// The same curve in terms of f / E = offset - slope * cos.
struct alignas(16) QuickCurve {
  float height, drop, offset, slope;

  STUDENT_DEVICE static QuickCurve of(Curve curve) {
    const auto [peak, drop, rate, inv_gain] = curve;
    return {peak + drop * __log2f(inv_gain), drop, inv_gain + inv_gain * rate, inv_gain * rate};
  }

  STUDENT_DEVICE Cell at(float cos) const {
    const float weight = offset - slope * cos;
    return {height - drop * __log2f(weight), weight};
  }
};

// Two floats rounded to one of the half-precision types, with `low` at the lower address.
template <Dtype kDtype>
STUDENT_DEVICE uint32_t pair_of(float low, float high) {
  if constexpr (kDtype == Dtype::kF16) {
    return bit_cast<uint32_t>(__half2_raw(__floats2half2_rn(low, high)));
  } else {
    return bit_cast<uint32_t>(__nv_bfloat162_raw(__floats2bfloat162_rn(low, high)));
  }
}

// The low (0) or the high (1) bf16 of a pair.
STUDENT_DEVICE float bfloat_of(uint32_t pair, int which) {
  return bit_cast<float>(which ? pair & 0xffff0000 : pair << 16);
}

}  // namespace student::cuda
