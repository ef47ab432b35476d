// A row's largest z in falling order, with one place in each lane of a warp. Few entries beat the
// last place, so most cost one comparison.
#pragma once

#include "cuda/common/launch.cuh"

namespace student::cuda {

template <class T>
struct Entry {
  T z;
  int64_t k;

  // Of equal z the lower class wins. NaN and -inf beat nothing.
  STUDENT_DEVICE bool beats(const Entry& other) const {
    return z > other.z || (z == other.z && z > -T(INFINITY) && k < other.k);
  }
  STUDENT_DEVICE Entry of_lane(int from) const {
    return {__shfl_sync(kAllLanes, z, from), __shfl_sync(kAllLanes, k, from)};
  }
};

template <class T>
struct List {
  int count;
  Entry<T> own, last;

  STUDENT_DEVICE List(int count, Entry<T> own)
      : count(count), own(own), last(own.of_lane(count - 1)) {}

  // Every lane brings one.
  STUDENT_DEVICE void offer(Entry<T> offered) {
#pragma unroll 1
    for (unsigned lanes = __ballot_sync(kAllLanes, offered.beats(last)); lanes;
         lanes &= lanes - 1) {
      const Entry<T> entry = offered.of_lane(__ffs(lanes) - 1),
                     above = own.of_lane(max(lane() - 1, 0));
      if (entry.beats(own)) own = lane() > 0 && entry.beats(above) ? above : entry;
      last = own.of_lane(count - 1);
    }
  }
};

}  // namespace student::cuda
