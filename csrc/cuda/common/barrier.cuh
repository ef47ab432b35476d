// An mbarrier: a barrier in shared memory, at which some threads arrive and others wait. It goes
// through phases, each of which ends with its last arrival.
#pragma once

#include "cuda/common/launch.cuh"

namespace student::cuda {

STUDENT_DEVICE uint32_t shared_address(const void* at) {
  return uint32_t(__cvta_generic_to_shared(at));
}

template <class Record>
STUDENT_DEVICE Record& shared_at(uint32_t address) {
  return *static_cast<Record*>(__cvta_shared_to_generic(address));
}

// True in one lane. All of the warp's lanes call it.
STUDENT_DEVICE bool elected() {
#if __CUDA_ARCH__ >= 900
  unsigned is;
  asm volatile("{ .reg .pred p; elect.sync _|p, %1; selp.u32 %0, 1, 0, p; }"
               : "=r"(is)
               : "n"(kAllLanes));
  return is;
#else
  return lane() == 0;
#endif
}

struct Barrier {
  uint32_t address;

  STUDENT_DEVICE void expect(int arrivals) const {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
  }

  STUDENT_DEVICE void arrive() const {
    asm volatile("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }" ::"r"(address)
                 : "memory");
  }

  // One arrival, for all that the warp's lanes have done.
  STUDENT_DEVICE void arrive_as_warp() const {
    __syncwarp();
    if (elected()) arrive();
  }

  STUDENT_DEVICE bool has_ended(unsigned parity) const {
    unsigned ended;
    asm volatile(
        "{ .reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
        : "=r"(ended)
        : "r"(address), "r"(parity)
        : "memory");
    return ended;
  }

  // Until the phase of this parity has ended. Before the first phase, an odd one has.
  STUDENT_DEVICE void wait(unsigned parity) const {
#if __CUDA_ARCH__ >= 900
#define STUDENT_POLL "mbarrier.try_wait.parity.shared.b64 ended, [%0], %1;\n"
#else
#define STUDENT_POLL \
  "mbarrier.test_wait.parity.shared.b64 ended, [%0], %1;\n@!ended nanosleep.u32 20;\n"
#endif
    asm volatile("{ .reg .pred ended;\nagain:\n" STUDENT_POLL "@!ended bra again; }" ::"r"(address),
                 "r"(parity)
                 : "memory");
  }
};

}  // namespace student::cuda
