// The ops. student_ext/backends/native.py calls them, and allocates what outlives a call.
#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/library.h>

#include <tuple>

#include "arguments.h"
#include "cpu/kernels.h"
#include "cpu/step.h"
#include "cpu/vectors.h"
#ifdef STUDENT_WITH_CUDA
#include "cuda/kernels.h"
#endif

namespace student {
namespace {

// Calls use(problem, checker, pipeline) with the call's accumulator and its device's kernels.
template <class Use>
void run(const Call& call, const Saved& saved, Use use) {
  const auto run_as = [&](auto zero) {
    using T = decltype(zero);
    const Checker check(call.features);
    Problem<T> p = problem_of<T>(call, check);
    saved.attach(p, check);
    TorchRuntime runtime(call.features);
    const auto with = [&](Kernels<T>&& kernels) {
      use(p, check, Pipeline<T>(p, kernels, runtime, call.integers[kScratch]));
    };
#ifdef STUDENT_WITH_CUDA
    if (call.features.is_cuda()) {
      const int device = call.features.get_device_index();
      const torch::stable::accelerator::DeviceGuard guard(device);
      void* stream = reinterpret_cast<void*>(call.integers[kStream]);
      if constexpr (sizeof(T) == 4) {
        if (cuda::FusedKernels::serve(p, device)) {
          return with(cuda::FusedKernels(device, stream, runtime, call.integers[kScratch]));
        }
      }
      return with(cuda::CudaKernels<T>(device, stream, runtime));
    }
#endif
    with(cpu::CpuKernels<T>());
  };
  dtype_of(call.dof) == Dtype::kF64 ? run_as(0.0) : run_as(0.0f);
}

#define STUDENT_PARAMETERS                                                            \
  Tensor features, Tensor means, Tensor dof, MaybeTensor labels, MaybeTensor weights, \
      MaybeTensor class_weight, MaybeTensor uniforms, MaybeTensor prior,              \
      std::vector<int64_t> integers, std::vector<double> reals
#define STUDENT_CALL \
  Call { features, means, dof, labels, weights, class_weight, uniforms, prior, integers, reals }

void forward(STUDENT_PARAMETERS, Tensor loss, Tensor state, Tensor units, Tensor cosines,
             int64_t stages, MaybeTensor peers) {
  run(STUDENT_CALL, Saved{state, units, cosines}, [&](auto& p, auto& check, auto pipeline) {
    p.loss = like_loss("loss", loss, p, check);
    if (peers) {
      void* messages = check.template array<uint8_t>("peers", peers, {kAnySize, kAnySize});
      require(peers->size(0) > 0, "peers", "is empty");
      attach_peers(p, messages, int(peers->size(0)), peers->size(1));
    }
    pipeline.forward(int(stages));
  });
}

void best(STUDENT_PARAMETERS, Tensor log_sum, Tensor state, Tensor units, Tensor cosines,
          Tensor temperature, Tensor z, Tensor classes) {
  run(STUDENT_CALL, Saved{state, units, cosines}, [&](auto& p, auto& check, auto pipeline) {
    using T = decltype(p.delta);
    p.loss = like_loss("log_sum", log_sum, p, check);
    p.best.temperature = check.template array<T>("temperature", temperature, {});
    p.best.z = check.template array<T>("z", z, {p.batch, kAnySize});
    p.best.count = int(z.size(1));
    p.best.classes = check.template array<int64_t>("classes", classes, {p.batch, p.best.count});
    pipeline.forward(kSweep | kWeigh | kClose);
  });
}

void backward(STUDENT_PARAMETERS, Tensor upstream, Tensor state, Tensor units, Tensor cosines,
              MaybeTensor features_grad, MaybeTensor means_grad, MaybeTensor dof_grad,
              MaybeTensor tally) {
  run(STUDENT_CALL, Saved{state, units, cosines}, [&](auto& p, auto& check, auto pipeline) {
    using T = decltype(p.delta);
    require(!tally || (labels && !weights && p.classes == p.total), "counts", "needs plain labels");
    pipeline.backward({like_loss("the gradient", upstream, p, check),
                       check.matrix("features_grad", features_grad, p.batch, p.dim),
                       check.matrix("means_grad", means_grad, p.classes, p.dim),
                       check.template array<T>("dof_grad", dof_grad, {p.classes}),
                       check.template array<int64_t>("counts", tally, {p.classes + 1})});
  });
}

// The loss of a small float head, and its three gradients under an upstream gradient of 1.
std::tuple<Tensor, Tensor, Tensor, Tensor> step(STUDENT_PARAMETERS) {
  const Checker check(features);
  Problem<float> p = problem_of<float>(STUDENT_CALL, check);
  const bool small = p.batch > 0 && p.batch * p.classes * p.dim <= cpu::kSmallWork;
  require(small && p.spec.reduction != Reduction::kNone, "the head", "is not small");
  require(p.features.dtype == Dtype::kF32 && p.means.dtype == Dtype::kF32, "the head",
          "is not float32");
  const int32_t float32 = aoti_torch_dtype_float32();
  const Tensor loss = blank({}, float32, features);
  const Tensor of_features = blank({p.batch, p.dim}, float32, features);
  const Tensor of_means = blank({p.classes, p.dim}, float32, features);
  const Tensor of_dof = blank({p.classes}, float32, features);
  p.loss = static_cast<float*>(loss.data_ptr());
  cpu::step(p,
            {nullptr,
             {of_features.data_ptr(), Dtype::kF32, p.dim},
             {of_means.data_ptr(), Dtype::kF32, p.dim},
             static_cast<float*>(of_dof.data_ptr())},
            integers[kScratch]);
  return {loss, of_features, of_means, of_dof};
}

// What is left of the backward pass after `step`.
void finish_step(Tensor upstream, Tensor of_features, Tensor of_means, Tensor of_dof,
                 MaybeTensor labels, MaybeTensor weights, MaybeTensor tally, int64_t ignore_index) {
  const Checker check(upstream);
  const float factor = *check.array<float>("the gradient", upstream, {});
  const auto scale = [&](const Tensor& gradient, Shape shape) {
    float* data = check.array<float>("a gradient", gradient, shape);
    for (int64_t at = 0, count = gradient.numel(); at < count; ++at) data[at] *= factor;
  };
  if (factor != 1) {
    scale(of_features, {kAnySize, kAnySize});
    scale(of_means, {kAnySize, kAnySize});
    scale(of_dof, {kAnySize});
  }
  if (!tally) return;
  const int64_t classes = of_dof.numel();
  int64_t* counts = check.array<int64_t>("counts", tally, {classes + 1});
  if (!weights) {
    require(labels.has_value(), "target", "is missing");
    const int64_t* plain = check.array<int64_t>("target", labels, {kAnySize});
    return cpu::count_labels(plain, labels->numel(), classes, ignore_index, counts);
  }
  const float* t = check.array<float>("target", weights, {kAnySize, labels ? kAnySize : classes});
  const int64_t batch = weights->size(0), width = weights->size(1);
  const int64_t* mixed = check.array<int64_t>("target", labels, {batch, width});
  for (int64_t at = 0; at < batch * width; at += width) {
    const int64_t y = mixed ? cpu::strongest(mixed + at, t + at, width, ignore_index)
                            : cpu::argmax(t + at, width);
    cpu::count_labels(&y, 1, classes, ignore_index, counts);
  }
}

void implement(torch::stable::detail::StableLibrary& m) {
  m.impl("forward", TORCH_BOX(&forward));
  m.impl("best", TORCH_BOX(&best));
  m.impl("backward", TORCH_BOX(&backward));
}

}  // namespace

#define STUDENT_INPUTS                                                           \
  "Tensor features, Tensor means, Tensor dof, Tensor? labels, Tensor? weights, " \
  "Tensor? class_weight, Tensor? uniforms, Tensor? prior, int[] integers, float[] reals"
#define STUDENT_OUTPUTS "Tensor(a!) loss, Tensor(b!) state, Tensor(c!) units, Tensor(d!) cosines"

STABLE_TORCH_LIBRARY(student_ext_native, m) {
  m.def("forward(" STUDENT_INPUTS ", " STUDENT_OUTPUTS ", int stages, Tensor? peers) -> ()");
  m.def("best(" STUDENT_INPUTS ", " STUDENT_OUTPUTS
        ", Tensor temperature, Tensor(e!) z, Tensor(f!) classes) -> ()");
  m.def("backward(" STUDENT_INPUTS
        ", Tensor upstream, Tensor state, Tensor units, Tensor cosines, Tensor(a!)? features_grad, "
        "Tensor(b!)? means_grad, Tensor(c!)? dof_grad, Tensor(d!)? tally) -> ()");
  m.def("step(" STUDENT_INPUTS ") -> (Tensor, Tensor, Tensor, Tensor)");
  m.def(
      "finish_step(Tensor upstream, Tensor(a!) of_features, Tensor(b!) of_means, "
      "Tensor(c!) of_dof, Tensor? labels, Tensor? weights, Tensor(d!)? tally, int ignore_index) -> "
      "()");
}

STABLE_TORCH_LIBRARY_IMPL(student_ext_native, CPU, m) {
  implement(m);
  m.impl("step", TORCH_BOX(&step));
  m.impl("finish_step", TORCH_BOX(&finish_step));
}

#ifdef STUDENT_WITH_CUDA
STABLE_TORCH_LIBRARY_IMPL(student_ext_native, CUDA, m) { implement(m); }
#endif

}  // namespace student
