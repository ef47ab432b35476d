// Runs a loop on torch's threads, compiled for the widest vectors that this processor has.
#pragma once

#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <algorithm>
#include <atomic>
#include <type_traits>

#include "math/elementary.h"

#define STUDENT_SIMD _Pragma("omp simd")

// Clang needs three hints that GCC does not.
#if defined(__clang__)
// It flattens one level of calls only, so a large function below would miss the wider vectors.
#define STUDENT_WIDE __attribute__((flatten, always_inline))
// It would unroll a loop over one vector, and then leave it scalar.
#define STUDENT_VECTOR \
  _Pragma("clang loop vectorize(assume_safety) vectorize_width(16) unroll(disable)")
// It would vectorise a loop over records with gathers, which are slower.
#define STUDENT_SCALAR _Pragma("clang loop vectorize(disable) unroll(disable)")
#else
#define STUDENT_WIDE
#define STUDENT_VECTOR STUDENT_SIMD
#define STUDENT_SCALAR
#endif

namespace student::cpu {

template <int kFloats>
using Width = std::integral_constant<int, kFloats>;

#if defined(__GNUC__)
// Inlines the whole body, which thereby takes on the wrapper's instruction set.
#define STUDENT_FLATTEN __attribute__((flatten))
#else
#define STUDENT_FLATTEN
#endif

template <class Body>
STUDENT_FLATTEN void with_baseline(const Body& body, int64_t begin, int64_t end) {
  body(begin, end, Width<4>{});
}

#if defined(__x86_64__) && defined(__GNUC__)
template <class Body>
STUDENT_FLATTEN
    __attribute__((target("avx512f,avx512dq,avx512bw,avx512vl,avx2,fma"))) void with_avx512(
        const Body& body, int64_t begin, int64_t end) {
  body(begin, end, Width<16>{});
}

template <class Body>
STUDENT_FLATTEN __attribute__((target("avx2,fma"))) void with_avx2(const Body& body, int64_t begin,
                                                                   int64_t end) {
  body(begin, end, Width<8>{});
}
#endif

template <class Body>
void in_threads(int64_t count, int64_t nanoseconds, const Body& body) {
  // Less does not pay for moving the data to another core.
  constexpr int64_t kWorthAThread = 8000;  // nanoseconds
  const int64_t grain = std::max<int64_t>(1, kWorthAThread / std::max<int64_t>(nanoseconds, 1));
  if (count <= grain) return body(int64_t{0}, count);
  // Cores seldom run equally fast, so each takes the next piece when it is free.
  const int64_t threads = torch::stable::get_num_threads();
  const int64_t piece = std::max(4 * grain, count / (8 * threads));
  if (count < 2 * threads * piece) return torch::stable::parallel_for(0, count, grain, body);
  std::atomic<int64_t> next{0};
  torch::stable::parallel_for(0, threads, 1, [&](int64_t, int64_t) {
    for (int64_t begin; (begin = next.fetch_add(piece)) < count;) {
      body(begin, std::min(begin + piece, count));
    }
  });
}

// Calls body(begin, end, Width) over [0, count). An item takes about `nanoseconds`. No result may
// depend on how the range is cut, and the body must not throw.
template <class Body>
void parallel_by_width(int64_t count, int64_t nanoseconds, const Body& body) {
  in_threads(count, nanoseconds, [&](int64_t begin, int64_t end) {
#if defined(__x86_64__) && defined(__GNUC__)
    if (__builtin_cpu_supports("avx512bw")) return with_avx512(body, begin, end);
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
      return with_avx2(body, begin, end);
    }
#endif
    with_baseline(body, begin, end);
  });
}

// The same for body(begin, end), which the compiler vectorises.
template <class T, class Body>
void parallel(int64_t count, int64_t nanoseconds, const Body& body) {
  if constexpr (sizeof(T) == 4) {
    parallel_by_width(count, nanoseconds,
                      [&](int64_t begin, int64_t end, auto) STUDENT_WIDE { body(begin, end); });
  } else {
    in_threads(count, nanoseconds, body);  // double goes through libm, one number at a time
  }
}

}  // namespace student::cpu
