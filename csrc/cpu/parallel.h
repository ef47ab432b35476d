// Runs a loop on torch's threads, compiled for the widest vectors that this processor has.
#pragma once

#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <algorithm>

#include "math/elementary.h"

#define STUDENT_SIMD _Pragma("omp simd")

namespace student::cpu {

#if defined(__x86_64__) && defined(__GNUC__)
// `flatten` inlines the whole body, which thereby takes on the wrapper's instruction set.
template <class Body>
__attribute__((target("avx512f,avx512dq,avx512bw,avx512vl,avx2,fma"), flatten)) void with_avx512(
    const Body& body, int64_t begin, int64_t end) {
  body(begin, end);
}

template <class Body>
__attribute__((target("avx2,fma"), flatten)) void with_avx2(const Body& body, int64_t begin,
                                                            int64_t end) {
  body(begin, end);
}

template <class Body>
void vectorised(const Body& body, int64_t begin, int64_t end) {
  if (__builtin_cpu_supports("avx512bw")) return with_avx512(body, begin, end);
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    return with_avx2(body, begin, end);
  }
  body(begin, end);
}
#else
template <class Body>
void vectorised(const Body& body, int64_t begin, int64_t end) {
  body(begin, end);
}
#endif

// Calls body(begin, end) over [0, count). An item takes about `nanoseconds`. No result may depend
// on how the range is cut, and the body must not throw.
template <class T, class Body>
void parallel(int64_t count, int64_t nanoseconds, const Body& body) {
  constexpr int64_t kWorthAThread = 4000;  // nanoseconds
  const int64_t grain = std::max<int64_t>(1, kWorthAThread / std::max<int64_t>(nanoseconds, 1));
  torch::stable::parallel_for(0, count, grain, [&](int64_t begin, int64_t end) {
    // double goes through libm, one number at a time.
    if constexpr (sizeof(T) == 4) {
      vectorised(body, begin, end);
    } else {
      body(begin, end);
    }
  });
}

}  // namespace student::cpu
