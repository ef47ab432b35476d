// The ops. student_ext/backends/native.py calls them, and allocates what outlives a call.
#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/library.h>

#include "arguments.h"
#include "cpu/kernels.h"
#ifdef STUDENT_WITH_CUDA
#include "cuda/fused/step.h"
#endif

namespace student {
namespace {

// Calls use(problem, checker, pipeline) with the call's accumulator and its device's kernels.
template <class Use>
void run(const Call& call, const Tensor& saved, Use use) {
  with_accumulator(call.dof, [&](auto zero) {
    using T = decltype(zero);
    const Checker check(call.features);
    Problem<T> p = problem_of<T>(call, check);
    attach_saved(p, saved, call.numbers, check);
    TorchRuntime runtime(call.features);
    const auto with = [&](Kernels<T>&& kernels) {
      use(p, check, Pipeline<T>(p, kernels, runtime, call.numbers.scratch));
    };
#ifdef STUDENT_WITH_CUDA
    if (call.features.is_cuda()) {
      const int device = call.features.get_device_index();
      const torch::stable::accelerator::DeviceGuard guard(device);
      void* stream = reinterpret_cast<void*>(call.stream);
      if constexpr (sizeof(T) == 4) {
        if (cuda::FusedStep::serves(p, device)) {
          return use(p, check, cuda::FusedStep(p, device, stream, runtime, call.numbers.scratch));
        }
      }
      return with(cuda::CudaKernels<T>(device, stream, runtime));
    }
#endif
    with(cpu::CpuKernels<T>());
  });
}

#define STUDENT_PARAMETERS                                                                  \
  Tensor features, Tensor means, Tensor dof, MaybeTensor labels, MaybeTensor weights,       \
      MaybeTensor class_weight, MaybeTensor uniforms, MaybeTensor prior, MaybeTensor tally, \
      Tensor numbers, int64_t stream
#define STUDENT_CALL                                                             \
  Call {                                                                         \
    features, means, dof, labels, weights, class_weight, uniforms, prior, tally, \
        numbers_in(numbers), stream                                              \
  }

void forward(STUDENT_PARAMETERS, Tensor loss, Tensor saved, int64_t stages, MaybeTensor peers) {
  run(STUDENT_CALL, saved, [&](auto& p, auto& check, auto pipeline) {
    p.loss = like_loss("loss", loss, p, check);
    if (peers) {
      void* messages = check.template array<uint8_t>("peers", peers, {kAnySize, kAnySize});
      require(peers->size(0) > 0, "peers", "is empty");
      attach_peers(p, messages, int(peers->size(0)), peers->size(1));
    }
    pipeline.forward(int(stages));
  });
}

void best(STUDENT_PARAMETERS, Tensor log_sum, Tensor saved, Tensor temperature, Tensor z,
          Tensor classes) {
  run(STUDENT_CALL, saved, [&](auto& p, auto& check, auto pipeline) {
    using T = decltype(p.delta);
    p.loss = like_loss("log_sum", log_sum, p, check);
    p.best.temperature = check.template array<T>("temperature", temperature, {});
    p.best.z = check.template array<T>("z", z, {p.batch, kAnySize});
    p.best.count = int(z.size(1));
    p.best.classes = check.template array<int64_t>("classes", classes, {p.batch, p.best.count});
    pipeline.forward(kSweep | kWeigh | kClose);
  });
}

void backward(STUDENT_PARAMETERS, Tensor upstream, Tensor saved, MaybeTensor features_grad,
              MaybeTensor means_grad, MaybeTensor dof_grad) {
  run(STUDENT_CALL, saved, [&](auto& p, auto& check, auto pipeline) {
    using T = decltype(p.delta);
    pipeline.backward({like_loss("the gradient", upstream, p, check),
                       check.matrix("features_grad", features_grad, p.batch, p.dim),
                       check.matrix("means_grad", means_grad, p.classes, p.dim),
                       check.template array<T>("dof_grad", dof_grad, {p.classes})});
  });
}

void implement(torch::stable::detail::StableLibrary& m) {
  m.impl("forward", TORCH_BOX(&forward));
  m.impl("best", TORCH_BOX(&best));
  m.impl("backward", TORCH_BOX(&backward));
}

}  // namespace

#define STUDENT_INPUTS                                                                         \
  "Tensor features, Tensor means, Tensor dof, Tensor? labels, Tensor? weights, "               \
  "Tensor? class_weight, Tensor? uniforms, Tensor? prior, Tensor? tally, Tensor numbers, int " \
  "stream"
#define STUDENT_OUTPUTS "Tensor(a!) loss, Tensor(b!) saved"

STABLE_TORCH_LIBRARY(student_ext_native, m) {
  m.def("forward(" STUDENT_INPUTS ", " STUDENT_OUTPUTS ", int stages, Tensor? peers) -> ()");
  m.def("best(" STUDENT_INPUTS ", " STUDENT_OUTPUTS
        ", Tensor temperature, Tensor(c!) z, Tensor(d!) classes) -> ()");
  m.def("backward(" STUDENT_INPUTS
        ", Tensor upstream, Tensor saved, Tensor(a!)? features_grad, "
        "Tensor(b!)? means_grad, Tensor(c!)? dof_grad) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(student_ext_native, CPU, m) { implement(m); }

#ifdef STUDENT_WITH_CUDA
STABLE_TORCH_LIBRARY_IMPL(student_ext_native, CUDA, m) { implement(m); }
#endif

}  // namespace student
