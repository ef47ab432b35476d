// Included ahead of the extension's C++ files, so that they take a CPU tensor for a GPU's.
#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

namespace torch::stable::accelerator {

struct NoGuard {
  explicit NoGuard(int) {}
};

}  // namespace torch::stable::accelerator

#define DeviceGuard NoGuard
#define is_cuda is_cpu
