// Hints about memory, which change no result.
#pragma once

#include <stdint.h>

#if defined(__linux__)
#include <sys/mman.h>
#endif

namespace student::cpu {

// malloc maps a large buffer afresh at every step, and faulting it in 4 KiB at a time can cost as
// much as the product that fills it. Hundreds of huge pages at once gain nothing, though, and
// sometimes stall. This is advice only: a refusal changes nothing else.
inline void ask_for_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] int64_t bytes) {
#if defined(__linux__) && defined(MADV_HUGEPAGE)
  constexpr uintptr_t kHuge = 2 << 20;
  if (!data || bytes < (32 << 20) || bytes > (128 << 20)) return;
  const uintptr_t start = reinterpret_cast<uintptr_t>(data);
  const uintptr_t first = (start + kHuge - 1) & ~(kHuge - 1), end = (start + bytes) & ~(kHuge - 1);
  madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
#endif
}

inline void prefetch([[maybe_unused]] const void* data, [[maybe_unused]] int64_t bytes) {
#if defined(__GNUC__)
  for (int64_t b = 0; b < bytes; b += 64) __builtin_prefetch(static_cast<const char*>(data) + b);
  asm volatile("");  // else GCC finds that the function does nothing, and drops the call
#endif
}

}  // namespace student::cpu
