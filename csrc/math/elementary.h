// exp and log without branches or calls, so that float loops vectorise. NaN always comes through.
#pragma once

#include <math.h>
#include <stdint.h>
#include <string.h>

#if defined(__CUDACC__)
#define STUDENT_INLINE __host__ __device__ __forceinline__
#elif defined(__GNUC__)
#define STUDENT_INLINE inline __attribute__((always_inline))
#else
#define STUDENT_INLINE inline
#endif

// A loop over rows vectorises only if the short loops inside it are unrolled first.
#if defined(__GNUC__) && !defined(__CUDACC__)
#define STUDENT_CPU_UNROLL _Pragma("GCC unroll 16")
#else
#define STUDENT_CPU_UNROLL
#endif

namespace student {

template <class To, class From>
STUDENT_INLINE To bit_cast(From from) {
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

// A NaN in `x` is the result.
template <class T>
STUDENT_INLINE T at_least(T x, T low) {
  return x < low ? low : x;
}

template <class T>
STUDENT_INLINE T at_most(T x, T high) {
  return x > high ? high : x;
}

template <class T>
STUDENT_INLINE T magnitude(T x) {
  return x < 0 ? -x : x;
}

// How many j in [0, count) come before the first one that fails the test.
template <class Index, class Test>
STUDENT_INLINE Index leading(Index count, Test test) {
  Index low = 0;
  while (low < count) {
    const Index middle = (low + count) >> 1;
    if (test(middle)) {
      low = middle + 1;
    } else {
      count = middle;
    }
  }
  return low;
}

// exp(x) = whole * (1 + fraction), where whole is a power of two.
struct SplitExp {
  float whole, fraction;
};

// For x in [-87, 88].
STUDENT_INLINE SplitExp split_exp(float x) {
  const float round = 12582912.0f;  // 1.5 * 2^23: adding it leaves an integer in the low bits
  const float shifted = x * 1.44269504f + round;
  const float k = shifted - round;
  const float r = (x - k * 0.693359375f) + k * 2.12194440e-4f;  // ln 2 in two parts
  const float tail =
      0.5f + r * (0.16666577f + r * (0.0416665542f + r * (0.00836317853f + r * 0.00139262326f)));
  const uint32_t exponent = (bit_cast<uint32_t>(shifted) << 23) + 0x3f800000u;
  return {bit_cast<float>(exponent), r + r * r * tail};
}

STUDENT_INLINE float exp_(float x) {
  const SplitExp e = split_exp(at_most(at_least(x, -87.0f), 88.0f));
  return x < -87.0f ? 0.0f : e.whole * e.fraction + e.whole;
}

// Garbage outside [-87, 88], for a caller that masks it.
STUDENT_INLINE float exp_in_range(float x) {
  const SplitExp e = split_exp(x);
  return e.whole * e.fraction + e.whole;
}

// The same in two thirds of the operations, within a relative 3e-6 + 1e-7 |x|.
STUDENT_INLINE float rough_exp(float x) {
  const float round = 12582912.0f, shifted = x * 1.44269504f + round;
  const float r = x * 1.44269504f - (shifted - round);
  const float whole = bit_cast<float>((bit_cast<uint32_t>(shifted) << 23) + 0x3f800000u);
  return whole *
         (1 + r * (0.693124192f + r * (0.240240987f + r * (0.0559064402f + r * 0.00958285577f))));
}

STUDENT_INLINE float expm1_(float x) {
  const SplitExp e = split_exp(at_most(at_least(x, -87.0f), 88.0f));
  return e.whole * e.fraction + (e.whole - 1.0f);
}

// ln(x + offset), with the mantissa taken from x itself, so that a small x keeps its digits.
STUDENT_INLINE float log_of_sum(float x, float offset) {
  const uint32_t sqrt_half = 0x3f3504f3u;
  const uint32_t exponent = (bit_cast<uint32_t>(x + offset) - sqrt_half) & 0xff800000u;
  const float down = bit_cast<float>(0x3f800000u - exponent);
  const float f = x * down + (offset * down - 1.0f);  // in [sqrt(1/2) - 1, sqrt(2) - 1)
  const float f2 = f * f;
  const float low = (-0.499999971f + f * 0.333336709f) + f2 * (-0.250011456f + f * 0.199720288f);
  const float high = (-0.165885529f + f * 0.148351665f) + f2 * (-0.141591698f + f * 0.0878521684f);
  const float ln2_per_bit = 0.693147181f / (1 << 23);
  return float(bit_cast<int32_t>(exponent)) * ln2_per_bit + (f + f2 * (low + f2 * f2 * high));
}

STUDENT_INLINE float log_(float x) { return log_of_sum(x, 0.0f); }
STUDENT_INLINE float log1p_(float x) { return log_of_sum(x, 1.0f); }
STUDENT_INLINE float sqrt_(float x) { return sqrtf(x); }

STUDENT_INLINE double exp_(double x) { return exp(x); }
STUDENT_INLINE double exp_in_range(double x) { return exp(x); }
STUDENT_INLINE double expm1_(double x) { return expm1(x); }
STUDENT_INLINE double log_(double x) { return log(x); }
STUDENT_INLINE double log1p_(double x) { return log1p(x); }
STUDENT_INLINE double sqrt_(double x) { return sqrt(x); }

// Q, a Chebyshev fit of exp on [0, 1] with kMoments<T> coefficients: within 1.2e-6 for float and
// 4e-16 for double. Its integral gives expm1, so a loss and its gradient agree with each other.
template <class T>
constexpr int kMoments = sizeof(T) == 8 ? 12 : 6;

template <class T>
STUDENT_INLINE T exp_coefficient(int j) {
  if constexpr (sizeof(T) == 8) {
    constexpr T q[] = {0.9999999999999996,    1.0000000000001142,     0.49999999999456231,
                       0.16666666676792416,   0.04166666569389001,    0.0083333388378017719,
                       0.0013888691882462873, 0.00019845896543707803, 2.4729456983641516e-5,
                       2.8293858865087708e-6, 2.2866523471979049e-7,  4.1502964492357192e-8};
    return q[j];
  } else {
    constexpr T q[] = {0.99999895f,  1.00007546f,   0.49912814f,
                       0.170312055f, 0.0349035112f, 0.0138624969f};
    return q[j];
  }
}

}  // namespace student
