// The CPU kernels. Their results do not depend on the number of threads.
#pragma once

#include <string>
#include <vector>

#include "pipeline.h"

namespace student::cpu {

// Before the threads start: an exception inside them can lose its message.
inline void check_labels(const int64_t* labels, int64_t size, int64_t total, int64_t ignore_index) {
  for (const int64_t* label = labels; label < labels + size; ++label) {
    if ((*label < 0 || *label >= total) && *label != ignore_index) {
      throw std::invalid_argument("target holds the label " + std::to_string(*label) +
                                  ", which is outside [0, " + std::to_string(total) +
                                  ") and is not ignore_index (" + std::to_string(ignore_index) +
                                  ")");
    }
  }
}

// A row and a class whose gradient comes from their difference, and not through the products.
template <class T>
struct Pull {
  int64_t column, row;  // the class, among those held here; -1 for no pull
  T strength;           // d(loss)/dd, with the upstream gradient
  T distance;
};

template <class T>
class CpuKernels final : public Kernels<T> {
 public:
  int64_t widest_chunk(const Problem<T>& p) const override {
    // A tile should still be in the last cache when the next step reads it.
    constexpr int64_t kTileElements = 1 << 19;
    return std::max<int64_t>(1024, kTileElements / std::max(p.batch, p.dim));
  }

  // forward.cpp
  void prepare(const Problem<T>& p) override;
  void sweep(const Problem<T>& p, const Chunk& chunk) override;
  void weigh(const Problem<T>& p, const Chunk& chunk) override;

  // close.cpp
  void settle(const Problem<T>& p) override;
  void close(const Problem<T>& p) override;

  // backward.cpp
  void tile(const Problem<T>& p, const Gradients<T>& g, const Chunk& chunk) override;
  void collect(const Problem<T>& p, const Gradients<T>& g, const Chunk& chunk) override;
  void finish(const Problem<T>& p, const Gradients<T>& g) override;

 private:
  void begin_backward(const Problem<T>& p, const Gradients<T>& g);

  std::vector<T> dof_parts_;      // [row groups, chunk]
  std::vector<T> slot_dof_;       // [B, S]: the slots' gradient of n
  std::vector<Pull<T>> slots_;    // [B, S]
  std::vector<Pull<T>> nearest_;  // [B, strips of the chunk]; with bf16 products only
};

}  // namespace student::cpu
