// Each step of the pipeline is too short here to share between threads. Instead, groups of rows are
// problems of their own, which threads take from start to end; their sums meet afterwards.
#include "cpu/step.h"

#include <functional>
#include <memory>
#include <vector>

#include "cpu/kernels.h"
#include "cpu/parallel.h"
#include "cpu/small_products.h"
#include "math/rows.h"

namespace student::cpu {
namespace {

using T = float;

class LocalRuntime final : public Runtime {
 public:
  void* allocate(int64_t bytes) override {
    return owned_.emplace_back(new Line[ceil_div(bytes, kAlignment)]).get();
  }

  void multiply(const Operand& out, const Operand& a, const Operand& b) override {
    if (!multiply_if_small(out, a, b)) throw std::invalid_argument("the head is not small");
  }

 private:
  struct alignas(kAlignment) Line {
    char bytes[kAlignment];
  };
  std::vector<std::unique_ptr<Line[]>> owned_;
};

// The mean's denominator, which close() would find too late for the groups.
T total_share(const Problem<T>& p) {
  if (!p.labels) return T(p.batch);
  double total = 0;
  for (const int64_t* row = p.labels; row < p.labels + p.batch * p.given; row += p.given) {
    const auto counts = [&](int64_t label) { return label != p.spec.ignore_index; };
    if (std::any_of(row, row + p.given, counts)) total += p.weights ? 1 : p.weight_of(*row);
  }
  return T(total);
}

// The summed loss of rows [first, first + count). Of `g`, only the features' gradient is shifted.
T step_rows(Problem<T> p, Gradients<T> g, int64_t first, int64_t count, Runtime& runtime,
            int64_t scratch) {
  p.batch = count;
  p.spec.reduction = Reduction::kSum;
  for (Matrix* matrix : {&p.features, &p.dense, &g.features}) {
    if (matrix->data) *matrix = matrix->from_row(first);
  }
  if (p.labels) p.labels += first * p.given;
  if (p.weights) p.weights += first * p.given;
  if (p.uniforms) p.uniforms += first * 2;

  p.kept_classes = round_up(p.classes, kPitch);
  const int64_t state = state_bytes<T>(count, p.given + 1, p.classes);
  const int64_t bytes = state + count * (p.dim + p.kept_classes) * sizeof(T) + 2 * kAlignment;
  Carver carver(runtime.allocate(bytes), bytes);
  p.unit_features = {carver.take<T>(count * p.dim), kDtype<T>, p.dim};
  p.operand_means = p.means;
  p.product = kDtype<T>;
  p.kept = carver.take<T>(count * p.kept_classes);
  lay_out(p, carver, 0);

  T loss;
  p.loss = &loss;
  CpuKernels<T> kernels;
  Pipeline<T> pipeline(p, kernels, runtime, scratch);
  pipeline.forward(kSweep | kWeigh | kClose);
  pipeline.backward(g);
  return loss;
}

}  // namespace

void step(const Problem<T>& p, Gradients<T> g, int64_t scratch) {
  check_labels(p);
  const T factor = reduction_factor(p.spec.reduction, total_share(p));
  g.upstream = &factor;

  // Each group has its own gradient of the means, which pays only while they are few. The number
  // of groups follows from the shape, not from the threads, and so does the result.
  constexpr int64_t kFewestRows = 48, kMostGroups = 4, kMostWeights = 16384;
  const int64_t weights = p.classes * p.dim, stride = weights + p.classes;
  const bool splits = weights <= kMostWeights && p.batch >= 2 * kFewestRows;
  const int64_t groups = !splits ? 1 : p.batch < kMostGroups * kFewestRows ? 2 : kMostGroups;
  std::vector<T> parts((groups - 1) * stride);
  T losses[kMostGroups] = {};
  const auto run = [&](int64_t group, int64_t end) {
    LocalRuntime runtime;
    for (; group < end; ++group) {
      Gradients<T> own = g;
      if (group > 0 && g.means.data) own.means.data = &parts[(group - 1) * stride];
      if (group > 0 && g.dof) own.dof = &parts[(group - 1) * stride + weights];
      const int64_t first = p.batch * group / groups, last = p.batch * (group + 1) / groups;
      losses[group] = step_rows(p, own, first, last - first, runtime, scratch / groups);
    }
  };
  // torch keeps a loop inside another on one thread, so a lone group must not be inside one.
  splits ? torch::stable::parallel_for(0, groups, 1, run) : run(0, 1);

  T* means = static_cast<T*>(g.means.data);
  for (int64_t group = 1; group < groups; ++group) {
    const T* part = &parts[(group - 1) * stride];
    losses[0] += losses[group];
    if (means) std::transform(means, means + weights, part, means, std::plus<T>());
    if (g.dof) std::transform(g.dof, g.dof + p.classes, part + weights, g.dof, std::plus<T>());
  }
  *p.loss = losses[0] * factor;
}

}  // namespace student::cpu
