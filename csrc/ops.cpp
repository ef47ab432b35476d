// The ops, from tensors to a Problem. student_ext/backends/native.py is their only caller: it
// checks the inputs and allocates the outputs.
#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/library.h>

#include <optional>

#include "cpu/kernels.h"
#include "numbers.h"
#include "torch_runtime.h"
#ifdef STUDENT_WITH_CUDA
#include "cuda/kernels.h"
#endif

namespace student {
namespace {

using MaybeTensor = std::optional<Tensor>;

struct Call {
  const Tensor &features, &means, &dof;
  const MaybeTensor &labels, &weights, &class_weight, &uniforms;
  const std::vector<int64_t>& integers;
  const std::vector<double>& reals;
};

template <class Element>
Element* data_of(const MaybeTensor& tensor) {
  return tensor ? static_cast<Element*>(tensor->data_ptr()) : nullptr;
}

Matrix matrix_of(const MaybeTensor& tensor) {
  return tensor ? Matrix{tensor->data_ptr(), dtype_of(*tensor), tensor->size(1)} : Matrix{};
}

template <class T>
Problem<T> problem_of(const Call& call) {
  Problem<T> p = problem_from<T>(call.integers.data(), call.integers.size(), call.reals.data(),
                                 call.reals.size());
  p.batch = call.features.size(0);
  p.classes = call.means.size(0);
  p.dim = call.means.size(1);
  p.given = call.labels && call.weights ? int(call.labels->size(1)) : 1;

  p.features = matrix_of(call.features);
  p.means = matrix_of(call.means);
  p.dof = data_of<T>(call.dof);
  p.labels = data_of<int64_t>(call.labels);
  if (call.labels) {
    p.weights = data_of<T>(call.weights);
  } else {
    p.dense = matrix_of(call.weights);
  }
  p.class_weight = data_of<T>(call.class_weight);
  p.uniforms = data_of<float>(call.uniforms);
  return p;
}

// The buffers that Python saves between the two passes.
struct Saved {
  const Tensor &state, &units, &cosines;

  template <class T>
  void attach(Problem<T>& p) const {
    p.unit_features = matrix_of(units);
    p.operand_means = units.size(0) > p.batch ? p.unit_features.from_row(p.batch) : p.means;
    p.product = dtype_of(cosines);
    p.kept = cosines.data_ptr();
    p.kept_classes = p.batch ? cosines.numel() / p.batch : 0;
    lay_out(p, Carver(state.data_ptr(), state.numel()), state.is_cuda() ? kCudaSpareRows : 0);
  }
};

// Calls use(problem, pipeline) with the call's accumulator type and the kernels of its device.
template <class Use>
void run(const Call& call, const Saved& saved, Use use) {
  const auto run_as = [&](auto zero) {
    using T = decltype(zero);
    Problem<T> p = problem_of<T>(call);
    saved.attach(p);
    TorchRuntime runtime(call.features);
    const auto with = [&](Kernels<T>&& kernels) {
      use(p, Pipeline<T>(p, kernels, runtime, call.integers[kScratch]));
    };
#ifdef STUDENT_WITH_CUDA
    if (call.features.is_cuda()) {
      const int device = call.features.get_device_index();
      const torch::stable::accelerator::DeviceGuard guard(device);
      return with(
          cuda::CudaKernels<T>(device, reinterpret_cast<void*>(call.integers[kStream]), runtime));
    }
#endif
    with(cpu::CpuKernels<T>());
  };
  dtype_of(call.dof) == Dtype::kF64 ? run_as(0.0) : run_as(0.0f);
}

void forward(Tensor features, Tensor means, Tensor dof, MaybeTensor labels, MaybeTensor weights,
             MaybeTensor class_weight, MaybeTensor uniforms, Tensor loss, Tensor state,
             Tensor units, Tensor cosines, std::vector<int64_t> integers, std::vector<double> reals,
             int64_t stages, MaybeTensor peers) {
  const Call call{features, means, dof, labels, weights, class_weight, uniforms, integers, reals};
  run(call, Saved{state, units, cosines}, [&](auto& p, auto pipeline) {
    p.loss = static_cast<decltype(p.loss)>(loss.data_ptr());
    if (peers) attach_peers(p, peers->data_ptr(), int(peers->size(0)), peers->size(1));
    pipeline.forward(int(stages));
  });
}

void backward(Tensor features, Tensor means, Tensor dof, MaybeTensor labels, MaybeTensor weights,
              MaybeTensor class_weight, MaybeTensor uniforms, Tensor upstream, Tensor state,
              Tensor units, Tensor cosines, std::vector<int64_t> integers,
              std::vector<double> reals, MaybeTensor features_grad, MaybeTensor means_grad,
              MaybeTensor dof_grad) {
  const Call call{features, means, dof, labels, weights, class_weight, uniforms, integers, reals};
  run(call, Saved{state, units, cosines}, [&](auto& p, auto pipeline) {
    using T = decltype(p.delta);
    pipeline.backward({data_of<T>(upstream), matrix_of(features_grad), matrix_of(means_grad),
                       data_of<T>(dof_grad)});
  });
}

void implement(torch::stable::detail::StableLibrary& m) {
  m.impl("forward", TORCH_BOX(&forward));
  m.impl("backward", TORCH_BOX(&backward));
}

}  // namespace

#define STUDENT_INPUTS                                                           \
  "Tensor features, Tensor means, Tensor dof, Tensor? labels, Tensor? weights, " \
  "Tensor? class_weight, Tensor? uniforms, "

STABLE_TORCH_LIBRARY(student_ext_native, m) {
  m.def("forward(" STUDENT_INPUTS
        "Tensor(a!) loss, Tensor(b!) state, Tensor(c!) units, Tensor(d!) cosines, "
        "int[] integers, float[] reals, int stages, Tensor? peers) -> ()");
  m.def("backward(" STUDENT_INPUTS
        "Tensor upstream, Tensor state, Tensor units, Tensor cosines, int[] integers, "
        "float[] reals, Tensor(a!)? features_grad, Tensor(b!)? means_grad, "
        "Tensor(c!)? dof_grad) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(student_ext_native, CPU, m) { implement(m); }

#ifdef STUDENT_WITH_CUDA
STABLE_TORCH_LIBRARY_IMPL(student_ext_native, CUDA, m) { implement(m); }
#endif

}  // namespace student
