// The ops at the two ends of a sampled step: drawing its classes, and updating their rows.
#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/library.h>

#include <cmath>

#include "arguments.h"
#include "cpu/sparse.h"
#ifdef STUDENT_WITH_CUDA
#include "cuda/sparse.h"
#endif

namespace student {
namespace {

// `numbers` are the integers of Draw in student_ext/loss/sampling.py.
void draw(Tensor labels, Tensor sorted, Tensor key, Tensor tally, std::vector<int64_t> numbers,
          Tensor rows, Tensor prior, Tensor places, [[maybe_unused]] int64_t stream) {
  with_accumulator(prior, [&](auto zero) {
    using T = decltype(zero);
    const Checker check(labels);
    require(numbers.size() == 5, "the draw", "needs five numbers");
    Draw<T> d{numbers[0], numbers[1], numbers[2], numbers[3], numbers[4], labels.numel()};
    require(d.size < d.count && d.count <= d.held, "negatives", "is out of range");
    require(d.first >= 0 && d.first + d.held <= d.total, "means", "has too many rows");
    d.labels = check.flat<int64_t>("target", labels, d.size);
    d.sorted = check.flat<int64_t>("the sorted target", sorted, d.size);
    d.key = check.array<int64_t>("key", key, {});
    d.tally = check.array<double>("tally", tally, {d.total + 1});
    d.rows = check.array<int64_t>("rows", rows, {d.count});
    d.prior = check.array<T>("prior", prior, {d.count});
    d.places = check.flat<int64_t>("places", places, d.size);
    TorchRuntime runtime(labels);
    d.own = static_cast<int64_t*>(runtime.allocate((d.size + 1) * sizeof(int64_t)));
#ifdef STUDENT_WITH_CUDA
    if (labels.is_cuda()) {
      const torch::stable::accelerator::DeviceGuard guard(labels.get_device_index());
      return cuda::draw(d, labels.get_device_index(), reinterpret_cast<void*>(stream));
    }
#endif
    cpu::draw(d);
  });
}

// The tensors of Rows, and the numbers of Adam, in student_ext/backends/interface.py.
void adam(Tensor parameter, Tensor exp_avg, Tensor exp_avg_sq, Tensor step, Tensor values,
          Tensor rows, Tensor order, Tensor lr, std::vector<double> numbers,
          [[maybe_unused]] int64_t stream) {
  with_accumulator(parameter, [&](auto zero) {
    using T = decltype(zero);
    const Checker check(parameter);
    require(numbers.size() == 4 && parameter.dim() > 0, "RowAdam", "needs rows and four numbers");
    const int64_t size = parameter.numel();
    if (size == 0 || rows.numel() == 0) return;
    RowAdam<T> a{parameter.size(0), size / parameter.size(0), rows.numel()};
    a.parameter = check.flat<T>("a parameter", parameter, size);
    a.exp_avg = check.flat<T>("exp_avg", exp_avg, size);
    a.exp_avg_sq = check.flat<T>("exp_avg_sq", exp_avg_sq, size);
    a.step = check.array<float>("step", step, {a.height});
    a.values = check.flat<T>("a gradient", values, a.count * a.width);
    a.rows = check.array<int32_t>("rows", rows, {a.count});
    a.order = check.array<int64_t>("order", order, {a.count});
    a.lr = check.array<T>("lr", lr, {});
    a.rate1 = T(1 - numbers[0]), a.rate2 = T(1 - numbers[1]);
    a.log_beta1 = T(std::log(numbers[0])), a.log_beta2 = T(std::log(numbers[1]));
    a.eps = T(numbers[2]), a.weight_decay = T(numbers[3]);
#ifdef STUDENT_WITH_CUDA
    if (parameter.is_cuda()) {
      const torch::stable::accelerator::DeviceGuard guard(parameter.get_device_index());
      return cuda::adam(a, parameter.get_device_index(), reinterpret_cast<void*>(stream));
    }
#endif
    cpu::adam(a);
  });
}

void implement(torch::stable::detail::StableLibrary& m) {
  m.impl("draw", TORCH_BOX(&draw));
  m.impl("adam", TORCH_BOX(&adam));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(student_ext_native, m) {
  m.def(
      "draw(Tensor labels, Tensor sorted, Tensor key, Tensor tally, int[] numbers, "
      "Tensor(a!) rows, Tensor(b!) prior, Tensor(c!) places, int stream) -> ()");
  m.def(
      "adam(Tensor(a!) parameter, Tensor(b!) exp_avg, Tensor(c!) exp_avg_sq, Tensor(d!) step, "
      "Tensor values, Tensor rows, Tensor order, Tensor lr, float[] numbers, int stream) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(student_ext_native, CPU, m) { implement(m); }

#ifdef STUDENT_WITH_CUDA
STABLE_TORCH_LIBRARY_IMPL(student_ext_native, CUDA, m) { implement(m); }
#endif

}  // namespace student
