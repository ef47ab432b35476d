// The CPU kernels. Their results do not depend on the number of threads.
#pragma once

#include <string>
#include <vector>

#include "pipeline.h"

namespace student::cpu {

// Before the threads start: an exception inside them can lose its message.
template <class T>
void check_labels(const Problem<T>& p) {
  for (int64_t at = 0; p.labels && at < p.batch * p.given; ++at) {
    const int64_t label = p.labels[at];
    if ((label < 0 || label >= p.total) && label != p.spec.ignore_index) {
      throw std::invalid_argument("target holds the label " + std::to_string(label));
    }
  }
}

inline void count_labels(const int64_t* labels, int64_t batch, int64_t classes,
                         int64_t ignore_index, int64_t* tally) {
  for (const int64_t* label = labels; label < labels + batch; ++label) {
    if (*label == ignore_index || *label < 0 || *label >= classes) continue;
    ++tally[*label];
    ++tally[classes];
  }
}

// Target.strongest in student_ext/loss/targets.py, for one row of a mixed target.
inline int64_t strongest(const int64_t* labels, const float* weights, int64_t given,
                         int64_t ignore_index) {
  int64_t y = ignore_index;
  float most = 0;
  for (int64_t j = 0; j < given; ++j) {
    if (labels[j] == ignore_index) continue;
    float merged = 0;
    for (int64_t l = 0; l < given; ++l) merged += labels[l] == labels[j] ? weights[l] : 0;
    if (merged > most || (merged == most && most > 0 && labels[j] < y)) {
      y = labels[j], most = merged;
    } else if (most == 0) {
      y = 0;
    }
  }
  return y;
}

// A row and a class whose gradient comes from their difference, and not through the products.
template <class T>
struct Pull {
  int64_t column, row;  // the class, among those held here; -1 for no pull
  T strength;           // d(loss)/dd, with the upstream gradient
  T distance;

  bool operator<(const Pull& other) const {
    return column != other.column ? column < other.column : row < other.row;
  }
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
  void settle(const Problem<T>& p) override;
  void weigh(const Problem<T>& p, const Chunk& chunk) override;
  void close(const Problem<T>& p) override;

  // backward.cpp
  void tile(const Problem<T>& p, const Gradients<T>& g, const Chunk& chunk) override;
  void collect(const Problem<T>& p, const Gradients<T>& g, const Chunk& chunk) override;
  void finish(const Problem<T>& p, const Gradients<T>& g) override;

 private:
  void begin_backward(const Problem<T>& p, const Gradients<T>& g);

  std::vector<T> dof_parts_;       // [row groups, chunk]
  std::vector<T> slot_dof_;        // [B, S]: the slots' gradient of n
  std::vector<Pull<T>> slots_;     // [B, S]
  std::vector<Pull<T>> nearest_;   // [B, strips of the chunk]; with bf16 products only
  std::vector<Pull<T>> by_class_;  // those of both that fall in the chunk, sorted
};

}  // namespace student::cpu
