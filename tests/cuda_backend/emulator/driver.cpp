// Serves the extension's two ops over standard input and output, with the real CUDA kernels on
// fibers and without torch. tests/cuda_backend/machine.py is the other end.
#include <stdio.h>

#include <memory>
#include <vector>

#include "cuda/collect.cu"
#include "cuda/forward.cu"
#include "cuda/prepare.cu"
#include "cuda/product.cu"
#include "cuda/pulls.cu"
#include "cuda/tile.cu"

using namespace student;

cuda::Stream::Stream(int, void* handle) : handle_(handle) {}

namespace {

template <class Record>
Record receive() {
  Record record;
  if (fread(&record, sizeof(Record), 1, stdin) != 1) exit(0);
  return record;
}

using Memory = std::unique_ptr<char, decltype(&free)>;

// Of exactly this size, and full of NaN.
Memory poisoned(int64_t bytes) {
  void* memory = nullptr;
  if (posix_memalign(&memory, 256, bytes)) abort();
  return {static_cast<char*>(memset(memory, 0xff, bytes)), free};
}

struct Shape {
  int64_t bytes;  // -1 for None
  int64_t misalignment, dtype, rows, columns;
};

struct Tensor : Shape {
  Memory memory{nullptr, free};
  char* data = nullptr;

  Tensor() : Shape(receive<Shape>()) {
    if (bytes <= 0) return;
    memory = poisoned(misalignment + bytes);
    data = memory.get() + misalignment;
    if (fread(data, bytes, 1, stdin) != 1) abort();
  }

  Matrix matrix() const { return {data, Dtype(dtype), columns}; }

  template <class Element>
  Element* as() const {
    return reinterpret_cast<Element*>(data);
  }
};

// In the order in which they arrive. The numbers are those that csrc/ops.cpp takes.
struct Call {
  struct Numbers {
    int64_t backwards, runs, stages;  // no stages: the backward pass
    int64_t term, bounded, dof_rule, reduction, ignore_index, half, keep, workspace;
    int64_t scratch, offset, total, stream;
    double a, b, scale, margin, center_weight, smoothing;
  } n = receive<Numbers>();
  Tensor features, means, dof, labels, weights, class_weight, uniforms;
  Tensor loss_or_upstream, state, units, cosines, peers, features_grad, means_grad, dof_grad;
};

struct Work {
  int64_t launches, library_products, scratch_bytes;
};

template <class T>
class PlainRuntime final : public Runtime {
 public:
  Work work{};

  void* allocate(int64_t bytes) override {
    work.scratch_bytes += bytes;
    return owned_.emplace_back(poisoned(bytes)).get();
  }

  void multiply(const Operand& out, const Operand& a, const Operand& b) override {
    assert(a.matrix.dtype == b.matrix.dtype && out.matrix.dtype == kDtype<T>);
    ++work.library_products;
    if (!emulator::device.runs || out.rows == 0) return;
    std::vector<T> sums(out.rows * out.columns);
    emulator::add_product(sums.data(), contiguous(a).data(), contiguous(b).data(), out.rows,
                          a.transposed ? a.rows : a.columns, out.columns);
    for (int64_t i = 0; i < out.rows; ++i) {
      memcpy(out.matrix.at(i), &sums[i * out.columns], out.columns * sizeof(T));
    }
  }

 private:
  static std::vector<T> contiguous(const Operand& x) {
    std::vector<T> values(x.rows * x.columns);
    for (int64_t i = 0; i < x.rows; ++i) {
      for (int64_t j = 0; j < x.columns; ++j) {
        values[x.transposed ? j * x.rows + i : i * x.columns + j] =
            cuda::with_element<T>(x.matrix, i, j, [](auto* at) { return T(cuda::value_of(*at)); });
      }
    }
    return values;
  }

  std::vector<Memory> owned_;
};

template <class T>
Problem<T> problem_of(const Call& c) {
  const Call::Numbers& n = c.n;
  const bool dense = c.labels.bytes < 0, mixed = !dense && c.weights.bytes >= 0;
  Problem<T> p{{Term(n.term), n.bounded != 0, DofRule(n.dof_rule), Reduction(n.reduction),
                n.ignore_index, T(n.a), T(n.b), T(n.scale), T(n.margin), T(n.center_weight),
                T(n.smoothing)}};
  p.batch = c.features.rows, p.classes = c.means.rows, p.dim = c.means.columns;
  p.offset = n.offset, p.total = n.total, p.given = mixed ? int(c.labels.columns) : 1;
  p.features = c.features.matrix(), p.means = c.means.matrix(), p.dof = c.dof.as<T>();
  p.labels = c.labels.as<int64_t>();
  if (mixed) p.weights = c.weights.as<T>();
  if (dense) p.dense = c.weights.matrix();
  p.class_weight = c.class_weight.as<T>(), p.uniforms = c.uniforms.as<float>();
  p.unit_features = c.units.matrix();
  p.operand_means = c.units.rows > p.batch ? p.unit_features.from_row(p.batch) : p.means;
  p.product = Dtype(c.cosines.dtype), p.kept = c.cosines.data;
  p.kept_classes = p.batch ? c.cosines.rows / p.batch : 0;
  lay_out(p, Carver(c.state.data, c.state.bytes), kCudaSpareRows);
  if (c.peers.data) attach_peers(p, c.peers.data, int(c.peers.rows), c.peers.columns);
  return p;
}

template <class T>
Work serve(const Call& c) {
  emulator::device = {c.n.backwards != 0, c.n.runs != 0, 0};
  Problem<T> p = problem_of<T>(c);
  PlainRuntime<T> runtime;
  cuda::CudaKernels<T> kernels(0, reinterpret_cast<void*>(c.n.stream), runtime);
  Pipeline<T> pipeline(p, kernels, runtime, c.n.scratch);
  if (c.n.stages) {
    p.loss = c.loss_or_upstream.as<T>();
    pipeline.forward(int(c.n.stages));
  } else {
    pipeline.backward({c.loss_or_upstream.as<T>(), c.features_grad.matrix(), c.means_grad.matrix(),
                       c.dof_grad.as<T>()});
  }
  runtime.work.launches = emulator::device.launches;
  return runtime.work;
}

}  // namespace

int main() {
  for (;;) {
    const Call c;
    const Work work = Dtype(c.dof.dtype) == Dtype::kF64 ? serve<double>(c) : serve<float>(c);
    fwrite(&work, sizeof(work), 1, stdout);
    for (const Tensor* t : {&c.features, &c.means, &c.dof, &c.labels, &c.weights, &c.class_weight,
                            &c.uniforms, &c.loss_or_upstream, &c.state, &c.units, &c.cosines,
                            &c.peers, &c.features_grad, &c.means_grad, &c.dof_grad}) {
      if (t->data) fwrite(t->data, t->bytes, 1, stdout);
    }
    fflush(stdout);
  }
}
