// The ops of the loss, which student_ext/backends/native.py calls.
#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/library.h>

#include "arguments.h"
#include "cpu/kernels.h"

namespace student {
namespace {

// Returns use(problem, checker, pipeline) with the call's accumulator and its device's kernels.
// It allocates `saved` if that is absent.
template <class Use>
auto run(const Call& call, MaybeTensor& saved, Use use) {
  return with_accumulator(call.dof, [&](auto zero) {
    using T = decltype(zero);
    const int index = call.features.get_device_index();
#ifdef STUDENT_WITH_CUDA
    std::optional<torch::stable::accelerator::DeviceGuard> guard;
    if (call.features.is_cuda()) guard.emplace(index);
#endif
    const Place place(call.features.is_cuda(), index);
    const Checker check(call.features);
    Problem<T> p = problem_of<T>(call, check, place);
    const Footprint footprint = footprint_of(p, call.numbers, place);
    const int64_t bytes = footprint.bytes(p.batch, p.classes, p.given);
    if (!saved) saved = blank({bytes}, aoti_torch_dtype_uint8(), call.features);
    attach_saved(p, footprint, saved_memory(*saved, bytes, check), place);

    TorchRuntime runtime(call.features);
    const int64_t scratch = scratch_bytes(call.numbers, place);
    const auto with = [&](Kernels<T>&& kernels) {
      return use(p, check, Pipeline<T>(p, kernels, runtime, scratch));
    };
#ifdef STUDENT_WITH_CUDA
    if (place.is_gpu) {
      void* stream = reinterpret_cast<void*>(call.stream);
      if constexpr (sizeof(T) == 4) {
        if (cuda::FusedStep::serves(p, *place.card)) {
          return use(p, check, cuda::FusedStep(p, *place.card, stream, runtime, scratch));
        }
      }
      return with(cuda::CudaKernels<T>(*place.card, stream, runtime));
    }
#endif
    return with(cpu::CpuKernels<T>());
  });
}

template <class T>
Tensor new_loss(Problem<T>& p, const Tensor& wide) {
  Tensor loss = p.spec.reduction == Reduction::kNone ? blank({p.batch}, wide) : blank({}, wide);
  p.loss = static_cast<T*>(loss.data_ptr());
  return loss;
}

// 0 follows the last stage.
int64_t stage_after(int64_t stage, bool weighs) {
  return stage == kClose ? 0 : stage == kSweep && weighs ? kWeigh : kClose;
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

// Returns the loss, the saved buffer, the stage that comes next or 0, and the bytes of the message.
// A shard stops after its first stage, and goes on through `resume`.
std::tuple<Tensor, Tensor, int64_t, int64_t> forward(STUDENT_PARAMETERS) {
  const Call call = STUDENT_CALL;
  MaybeTensor saved;
  return run(call, saved, [&](auto& p, auto&, auto pipeline) {
    const Tensor loss = new_loss(p, dof);
    const int64_t next = call.numbers.total ? stage_after(kSweep, p.weighs()) : 0;
    pipeline.forward(next ? kSweep : kSweep | kWeigh | kClose);
    return std::tuple(loss, *saved, next, message_bytes(p));
  });
}

// Runs one stage on all ranks' messages, and returns the next one or 0.
int64_t resume(STUDENT_PARAMETERS, Tensor loss, Tensor buffer, int64_t stage, Tensor peers) {
  require(stage == kWeigh || stage == kClose, "stage", "is not a later one");
  MaybeTensor saved = buffer;
  return run(STUDENT_CALL, saved, [&](auto& p, auto& check, auto pipeline) {
    p.loss = like_loss("loss", loss, p, check);
    void* messages = check.template array<uint8_t>("peers", peers, {kAnySize, message_bytes(p)});
    require(peers.size(0) > 0, "peers", "is empty");
    attach_peers(p, messages, int(peers.size(0)), peers.size(1));
    pipeline.forward(int(stage));
    return stage_after(stage, p.weighs());
  });
}

// Returns the fields of Best in student_ext/loss/logits.py.
std::tuple<Tensor, Tensor, Tensor> best(STUDENT_PARAMETERS, Tensor temperature, int64_t k) {
  MaybeTensor saved;
  return run(STUDENT_CALL, saved, [&](auto& p, auto& check, auto pipeline) {
    using T = decltype(p.delta);
    const Tensor log_sum = new_loss(p, dof), z = blank({p.batch, k}, dof);
    const Tensor classes = blank({p.batch, k}, aoti_torch_dtype_int64(), dof);
    p.best = {int(k), check.template array<T>("temperature", temperature, {}),
              static_cast<T*>(z.data_ptr()), static_cast<int64_t*>(classes.data_ptr())};
    pipeline.forward(kSweep | kWeigh | kClose);
    return std::tuple(z, classes, log_sum);
  });
}

// Returns the gradients that are needed.
std::tuple<MaybeTensor, MaybeTensor, MaybeTensor> backward(STUDENT_PARAMETERS, Tensor upstream,
                                                           Tensor buffer, bool of_features,
                                                           bool of_means, bool of_dof) {
  MaybeTensor saved = buffer;
  return run(STUDENT_CALL, saved, [&](auto& p, auto& check, auto pipeline) {
    using T = decltype(p.delta);
    MaybeTensor grads[3];
    const auto make = [&](int which, Shape shape, const Tensor& like) {
      Tensor& grad = grads[which].emplace(blank(shape, like));
      if (p.batch == 0) torch::stable::zero_(grad);
      return Matrix{grad.data_ptr(), dtype_of(like), p.dim};
    };
    Gradients<T> g{like_loss("the gradient", upstream, p, check)};
    if (of_features) g.features = make(0, {p.batch, p.dim}, features);
    if (of_means) g.means = make(1, {p.classes, p.dim}, means);
    if (of_dof) g.dof = static_cast<T*>(make(2, {p.classes}, dof).data);
    if (p.batch > 0) pipeline.backward(g);
    return std::tuple(grads[0], grads[1], grads[2]);
  });
}

void implement(torch::stable::detail::StableLibrary& m) {
  m.impl("forward", TORCH_BOX(&forward));
  m.impl("resume", TORCH_BOX(&resume));
  m.impl("best", TORCH_BOX(&best));
  m.impl("backward", TORCH_BOX(&backward));
}

}  // namespace

#define STUDENT_INPUTS                                                                         \
  "Tensor features, Tensor means, Tensor dof, Tensor? labels, Tensor? weights, "               \
  "Tensor? class_weight, Tensor? uniforms, Tensor? prior, Tensor? tally, Tensor numbers, int " \
  "stream"

STABLE_TORCH_LIBRARY(student_ext_native, m) {
  m.def("forward(" STUDENT_INPUTS ") -> (Tensor, Tensor, int, int)");
  m.def("resume(" STUDENT_INPUTS
        ", Tensor(a!) loss, Tensor(b!) saved, int stage, Tensor peers) -> int");
  m.def("best(" STUDENT_INPUTS ", Tensor temperature, int k) -> (Tensor, Tensor, Tensor)");
  m.def("backward(" STUDENT_INPUTS
        ", Tensor upstream, Tensor saved, bool of_features, bool of_means, bool of_dof) -> "
        "(Tensor?, Tensor?, Tensor?)");
}

STABLE_TORCH_LIBRARY_IMPL(student_ext_native, CPU, m) { implement(m); }

#ifdef STUDENT_WITH_CUDA
STABLE_TORCH_LIBRARY_IMPL(student_ext_native, CUDA, m) { implement(m); }
#endif

}  // namespace student
