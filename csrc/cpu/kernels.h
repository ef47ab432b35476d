// The CPU kernels. Their results do not depend on the number of threads.
#pragma once

#include <utility>
#include <vector>

#include "pipeline.h"

namespace student::cpu {

template <class T>
class CpuKernels final : public Kernels<T> {
 public:
  int64_t widest_chunk(const Problem<T>& p) const override {
    // A tile should still be in the last cache when the next step reads it.
    constexpr int64_t kTileElements = 1 << 20;
    return std::max<int64_t>(1024, kTileElements / std::max(p.batch, p.dim));
  }

  // forward.cpp
  void prepare(const Problem<T>& p) override;
  void sweep(const Problem<T>& p, const Chunk& chunk) override;
  void settle(const Problem<T>& p) override;
  void weigh(const Problem<T>& p, const Chunk& chunk) override;
  void close(const Problem<T>& p) override;

  // backward.cpp
  void tile(const Problem<T>& p, const Gradients<T>& g, const Chunk& chunk) override;
  void collect(const Problem<T>& p, const Gradients<T>& g, const Chunk& chunk) override;
  void finish(const Problem<T>& p, const Gradients<T>& g) override;

 private:
  void begin_backward(const Problem<T>& p, const Gradients<T>& g);

  std::vector<T> dof_parts_;                           // [row groups, chunk]
  std::vector<Slopes<T>> slot_grad_;                   // [B, S], with the upstream gradient
  std::vector<std::pair<int64_t, int64_t>> by_class_;  // (class, slot), sorted
};

}  // namespace student::cpu
