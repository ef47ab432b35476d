// From tensors to a Problem. No address leaves a tensor before its shape, dtype and device are
// seen.
#pragma once

#include <initializer_list>
#include <optional>
#include <string>

#include "footprint.h"
#include "torch_runtime.h"

namespace student {

using MaybeTensor = std::optional<Tensor>;
using Shape = std::initializer_list<int64_t>;

constexpr int64_t kAnySize = -1;

inline void require(bool holds, const char* name, const char* what) {
  if (!holds) throw std::invalid_argument(std::string(name) + " " + what);
}

template <class Element>
constexpr ScalarType kScalarType = std::is_same_v<Element, int64_t>   ? ScalarType::Long
                                   : std::is_same_v<Element, int32_t> ? ScalarType::Int
                                   : std::is_same_v<Element, uint8_t> ? ScalarType::Byte
                                   : std::is_same_v<Element, float>   ? ScalarType::Float
                                                                      : ScalarType::Double;

// Hands out the memory of tensors that lie on one device.
class Checker {
 public:
  explicit Checker(const Tensor& first) : device_(first.device()) {}

  template <class Element>
  Element* array(const char* name, const Tensor& tensor, Shape shape) const {
    require(tensor.scalar_type() == kScalarType<Element>, name, "has the wrong dtype");
    return static_cast<Element*>(address(name, tensor, shape));
  }

  template <class Element>
  Element* array(const char* name, const MaybeTensor& tensor, Shape shape) const {
    return tensor ? array<Element>(name, *tensor, shape) : nullptr;
  }

  // Of any shape.
  template <class Element>
  Element* flat(const char* name, const Tensor& tensor, int64_t count) const {
    require(tensor.scalar_type() == kScalarType<Element>, name, "has the wrong dtype");
    require(tensor.numel() == count, name, "has a size that does not match the other tensors");
    return static_cast<Element*>(memory(name, tensor));
  }

  // Of any float dtype.
  Matrix matrix(const char* name, const Tensor& tensor, int64_t rows, int64_t columns) const {
    void* data = address(name, tensor, {rows, columns});
    return {data, dtype_of(tensor), tensor.size(1)};
  }

  Matrix matrix(const char* name, const MaybeTensor& tensor, int64_t rows, int64_t columns) const {
    return tensor ? matrix(name, *tensor, rows, columns) : Matrix{};
  }

  void* address(const char* name, const Tensor& tensor, Shape shape) const {
    const auto sizes = tensor.sizes();
    const auto fits = [](int64_t want, int64_t has) { return want == kAnySize || want == has; };
    require(std::equal(shape.begin(), shape.end(), sizes.begin(), sizes.end(), fits), name,
            "has a shape that does not match the other tensors");
    return memory(name, tensor);
  }

 private:
  void* memory(const char* name, const Tensor& tensor) const {
    require(tensor.device() == device_, name, "is on another device than the other tensors");
    require(tensor.is_contiguous(), name, "is not contiguous");
    int64_t bytes;  // sharding libraries free a parameter by shrinking its storage
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_storage_size(tensor.get(), &bytes));
    const int64_t count = tensor.numel(), end = tensor.storage_offset() + count;
    require(count == 0 || end * int64_t(tensor.element_size()) <= bytes, name, "has no memory");
    return tensor.data_ptr();
  }

  torch::stable::Device device_;
};

// Calls `use` with a zero of the type that sums are kept in, for a tensor of that type.
template <class Use>
auto with_accumulator(const Tensor& wide, Use use) {
  return dtype_of(wide) == Dtype::kF64 ? use(0.0) : use(0.0f);
}

// Inputs in student_ext/backends/interface.py, and the numbers.
struct Call {
  const Tensor &features, &means, &dof;
  const MaybeTensor &labels, &weights, &class_weight, &uniforms, &prior, &tally;
  Numbers numbers;
  int64_t stream;
};

inline Numbers numbers_in(const Tensor& packed) {
  require(packed.is_cpu(), "numbers", "is not on the CPU");
  Numbers numbers;
  memcpy(&numbers, Checker(packed).array<uint8_t>("numbers", packed, {sizeof numbers}),
         sizeof numbers);
  return numbers;
}

template <class T>
Problem<T> problem_of(const Call& call, const Checker& check, Place place) {
  Problem<T> p = problem_from<T>(call.numbers, place.is_gpu);
  p.features = check.matrix("features", call.features, kAnySize, kAnySize);
  p.means = check.matrix("means", call.means, kAnySize, p.features.pitch);
  p.batch = call.features.size(0);
  p.classes = call.means.size(0);
  p.dim = p.means.pitch;
  p.offset = call.numbers.offset;
  p.total = call.numbers.total ? call.numbers.total : p.classes;
  require(p.classes > 0 && p.dim > 0, "means", "is empty");
  require(p.offset >= 0 && p.offset + p.classes <= p.total, "means", "has too many rows");
  p.dof = check.array<T>("dof", call.dof, {p.classes});

  p.given = 1;
  if (call.labels && call.weights) {
    p.labels = check.array<int64_t>("target", call.labels, {p.batch, kAnySize});
    p.given = int(call.labels->size(1));
    p.weights = check.array<T>("target.weights", call.weights, {p.batch, p.given});
  } else if (call.labels) {
    p.labels = check.array<int64_t>("target", call.labels, {p.batch});
  } else {
    require(call.weights && p.classes == p.total, "target", "is missing");
    p.dense = check.matrix("target", call.weights, p.batch, p.classes);
  }
  p.class_weight = check.array<T>("weight", call.class_weight, {p.classes});
  if (p.spec.term == Term::kJNPL) require(call.uniforms.has_value(), "uniforms", "is missing");
  p.uniforms = check.array<float>("uniforms", call.uniforms, {p.batch, 2});
  p.prior = check.array<T>("prior", call.prior, {p.classes});
  p.tally = check.array<double>("tally", call.tally, {p.classes + 1});
  return p;
}

// A tensor shaped as the loss.
template <class T>
T* like_loss(const char* name, const Tensor& tensor, const Problem<T>& p, const Checker& check) {
  if (p.spec.reduction == Reduction::kNone) return check.array<T>(name, tensor, {p.batch});
  return check.array<T>(name, tensor, {});
}

// The memory of the buffer that Python saves between the two passes.
inline void* saved_memory(const Tensor& saved, int64_t bytes, const Checker& check) {
  uint8_t* data = check.array<uint8_t>("the saved buffer", saved, {bytes});
  // A hook on saved tensors could move it, and a GPU reads it in packs of 16 bytes.
  const bool aligned = reinterpret_cast<uintptr_t>(data) % 16 == 0;
  require(aligned || !saved.is_cuda(), "a saved tensor", "is not aligned to 16 bytes");
  return data;
}

}  // namespace student
