// Memory and matrix products from libtorch, through its stable ABI.
#pragma once

#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <array>
#include <new>
#include <numeric>
#include <string>
#include <vector>

#include "cpu/products.h"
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

// The stable ABI forgets why a call failed. native.py turns this into torch's OutOfMemoryError.
struct NoMemory : std::bad_alloc {
  explicit NoMemory(int64_t bytes)
      : text("The head asked for " + std::to_string(bytes) + " bytes") {}
  const char* what() const noexcept override { return text.c_str(); }
  std::string text;
};

// With up to two dimensions. torch::stable::empty would look its op up by name in every call.
inline Tensor blank(std::initializer_list<int64_t> sizes, int32_t dtype, const Tensor& like) {
  const int64_t strides[] = {sizes.size() == 2 ? sizes.begin()[1] : 1, 1};
  int32_t device_type;
  AtenTensorHandle handle;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(like.get(), &device_type));
  if (aoti_torch_empty_strided(sizes.size(), sizes.begin(), strides, dtype, device_type,
                               like.get_device_index(), &handle) != AOTI_TORCH_SUCCESS) {
    const int64_t size = aoti_torch_dtype_element_size(dtype);
    throw NoMemory(std::accumulate(sizes.begin(), sizes.end(), size, std::multiplies<>()));
  }
  return Tensor(handle);
}

// In the dtype of `like`.
inline Tensor blank(std::initializer_list<int64_t> sizes, const Tensor& like) {
  int32_t dtype;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(like.get(), &dtype));
  return blank(sizes, dtype, like);
}

class TorchRuntime final : public Runtime {
 public:
  explicit TorchRuntime(const Tensor& like) : like_(like), device_(like.device()) {}

  // On a GPU, torch hands freed memory only to later work on the same stream, so kernels that are
  // still queued when the runtime ends keep theirs.
  void* allocate(int64_t bytes) override {
    owned_.push_back(blank({bytes}, aoti_torch_dtype_uint8(), like_));
    return owned_.back().data_ptr();
  }

  void multiply(const Operand& out, const Operand& a, const Operand& b) override {
    using torch::stable::detail::from;
    if (out.rows == 0 || (device_.is_cpu() && cpu::multiply_if_faster(out, a, b))) return;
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

  Tensor like_;
  torch::stable::Device device_;
  std::vector<Tensor> owned_;
};

}  // namespace student
