// Where the backward kernels put a class's gradient, which still lacks its slots.
//
// If Backward::direct, it goes straight to the result, where `collect` adds the slots. But a
// gradient is rounded only once. So in half precision a class with slots waits in
// Gradients::mean_part, in the row of its first sorted slot. If not direct, all classes wait there.
#pragma once

#include "cuda/common/pulls.cuh"
#include "cuda/fused/cells.cuh"

namespace student::cuda {

struct Outlet {
  char* row;  // null if nothing is to be written
  bool is_float;

  // Calls write(put), in which put(later, four) stores a float4 in column `start + later`, if that
  // is before `end`. `half` is the dtype of an outlet that is not float.
  template <class Write>
  STUDENT_DEVICE void from(int start, int end, Dtype half, Write write) const {
    const int floats = row && is_float ? end - start : 0,
              halves = row && !is_float ? end - start : 0;
    const auto with = [&](auto dtype) {
      write([&](int later, float4 four) {
        store_if(later < floats, row + 4 * start + 4 * later, bit_cast<uint4>(four));
        if constexpr (dtype.value != Dtype::kF32) {
          const uint2 pairs{pair_of<dtype.value>(four.x, four.y),
                            pair_of<dtype.value>(four.z, four.w)};
          store_if(later < halves, row + 2 * start + 2 * later, pairs);
        }
      });
    };
    if (half == Dtype::kF16) return with(std::integral_constant<Dtype, Dtype::kF16>{});
    if (half == Dtype::kBF16) return with(std::integral_constant<Dtype, Dtype::kBF16>{});
    with(std::integral_constant<Dtype, Dtype::kF32>{});
  }
};

// A class's first slot that is still to come: its place among the sorted ones, and its row.
struct NextSlot {
  int at;
  int row;  // INT_MAX if there is none

  // For class k, from the sorted slot `at` on.
  STUDENT_DEVICE static NextSlot of(const Pulls<float>& pulls, int k, int at) {
    const bool own = at < pulls.count && pulls.sorted[at].k == k;
    return {at, own ? int(pulls.sorted[at].row) : INT_MAX};
  }
};

// Finds a writer's classes among the sorted slots. They must rise, and most then need no search.
class SlotFinder {
 public:
  // From row `begin` on.
  STUDENT_DEVICE NextSlot find(const Pulls<float>& pulls, int k, int begin) {
    const auto is_before = [&](int later) {
      const Pull<float>& pull = pulls.sorted[at_ + later];
      return (int(pull.k) < k) | ((int(pull.k) == k) & (int(pull.row) < begin));
    };
    if (at_ < pulls.count && is_before(0)) at_ += leading(int(pulls.count) - at_, is_before);
    return NextSlot::of(pulls, k, at_);
  }

 private:
  int at_ = 0;
};

// For class c of the chunk. `first` is its first slot, and matters only if some classes wait and
// others do not.
STUDENT_DEVICE Outlet outlet_of(const Gradients<float>& g, const Chunk& chunk,
                                const Backward<float>& backward, int group, int c, NextSlot first) {
  if (!g.means.data || c >= chunk.width) return {};
  if (backward.direct && (!g.mean_part.data || first.row == INT_MAX)) {
    return {static_cast<char*>(g.means.at(chunk.first + c)), g.means.dtype == Dtype::kF32};
  }
  const int64_t row = backward.direct ? first.at : group * chunk.width + c;
  return {reinterpret_cast<char*>(wide_at<float>(g.mean_part, row, 0)), true};
}

}  // namespace student::cuda
