// Memory and matrix products from libtorch, through its stable ABI.
#pragma once

#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <array>
#include <new>
#include <vector>

#include "cpu/small_products.h"
#include "pipeline.h"

namespace student {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;

constexpr ScalarType kScalarTypes[] = {ScalarType::Double, ScalarType::Float, ScalarType::Half,
                                       ScalarType::BFloat16};  // in the order of Dtype

inline Dtype dtype_of(const Tensor& tensor) {
  const auto found = std::find(kScalarTypes, std::end(kScalarTypes), tensor.scalar_type());
  if (found == std::end(kScalarTypes)) throw std::invalid_argument("expected a float tensor");
  return Dtype(found - kScalarTypes);
}

// The stable ABI forgets why a call failed. native.py turns bad_alloc into OutOfMemoryError.
inline Tensor blank(torch::headeronly::IntHeaderOnlyArrayRef sizes, ScalarType dtype,
                    torch::stable::Device device) {
  try {
    return torch::stable::empty(sizes, dtype, std::nullopt, device);
  } catch (const std::runtime_error&) {
    throw std::bad_alloc();
  }
}

class TorchRuntime final : public Runtime {
 public:
  explicit TorchRuntime(const Tensor& like) : device_(like.device()) {}

  // On a GPU, torch hands freed memory only to later work on the same stream, so kernels that are
  // still queued when the runtime ends keep theirs.
  void* allocate(int64_t bytes) override {
    owned_.push_back(blank({bytes}, ScalarType::Byte, device_));
    return owned_.back().data_ptr();
  }

  void multiply(const Operand& out, const Operand& a, const Operand& b) override {
    using torch::stable::detail::from;
    if (out.rows == 0 || (device_.is_cpu() && cpu::multiply_if_small(out, a, b))) return;
    const bool widens = out.matrix.dtype != a.matrix.dtype;  // CUDA only
    const Tensor left = view(a), right = view(b), result = view(out);
    std::array<StableIValue, 4> stack{from(left), from(right)};
    if (widens) stack[2] = from(kScalarTypes[int(out.matrix.dtype)]);
    stack[2 + widens] = from(result);
    TORCH_ERROR_CODE_CHECK(torch_call_dispatcher("aten::mm", widens ? "dtype_out" : "out",
                                                 stack.data(), TORCH_ABI_VERSION));
    torch::stable::detail::to<Tensor>(stack[0]);  // releases the returned reference
  }

 private:
  Tensor view(const Operand& x) const {
    std::array<int64_t, 2> sizes{x.rows, x.columns}, strides{x.matrix.pitch, 1};
    if (x.transposed) {
      std::swap(sizes[0], sizes[1]);
      std::swap(strides[0], strides[1]);
    }
    return torch::stable::from_blob(x.matrix.data, sizes, strides, device_,
                                    kScalarTypes[int(x.matrix.dtype)]);
  }

  torch::stable::Device device_;
  std::vector<Tensor> owned_;
};

}  // namespace student
