// The module has its own copy of the CUDA runtime, which shares only the driver with torch's.
#include "cuda/common/launch.cuh"

namespace student::cuda {
namespace {

// Its bound tells the host which code the driver has taken.
__global__ void __launch_bounds__(STUDENT_HOPPER ? kWarp : kThreads) probe_kernel() {}

bool has_machine_code(int capability) {
  for (const int built : {__CUDA_ARCH_LIST__}) {
    if (built / 100 == capability / 10 && built / 10 <= capability) return true;
  }
  return false;
}

int ask(cudaDeviceAttr attribute, int device) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, attribute, device));
  return value;
}

// It fails if the driver cannot make do with the PTX. Asking takes a context on that device.
cudaError_t probe(int device, cudaFuncAttributes& attributes) {
  const OnDevice guard(device);
  return guard.error() ? guard.error() : cudaFuncGetAttributes(&attributes, probe_kernel);
}

bool runs_hopper_code(int device) {
  cudaFuncAttributes attributes;
  check(probe(device, attributes));
  return attributes.maxThreadsPerBlock == kWarp;
}

// The driver takes the newest code that is not too new for the card.
bool has_tensor_cores(int device) {
  const int capability = 10 * ask(cudaDevAttrComputeCapabilityMajor, device) +
                         ask(cudaDevAttrComputeCapabilityMinor, device);
  for (const int built : {__CUDA_ARCH_LIST__}) {
    if (built >= 800 && built / 10 <= capability) return true;
  }
  return false;
}

}  // namespace

Card::Card(int device)
    : device(device),
      processors(ask(cudaDevAttrMultiProcessorCount, device)),
      shared_bytes(ask(cudaDevAttrMaxSharedMemoryPerMultiprocessor, device)),
      tensor_cores(has_tensor_cores(device)),
      hopper(runs_hopper_code(device)) {}

Stream::Stream(int device, void* handle) : handle_(handle) {
  int current = 0;
  check(cudaGetDevice(&current));
  if (current != device) check(cudaSetDevice(device));
}

std::string why_unusable() {
  int count = 0;
  if (const cudaError_t error = cudaGetDeviceCount(&count)) {
    return "the kernels were built with CUDA " + std::to_string(CUDART_VERSION / 1000) + "." +
           std::to_string(CUDART_VERSION % 1000 / 10) + ": " + cudaGetErrorString(error);
  }
  for (int device = 0; device < count; ++device) {
    int major = 0, minor = 0;
    cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device);
    cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, device);
    if (has_machine_code(10 * major + minor)) continue;
    const std::string gpu = "GPU " + std::to_string(device);
    const std::string version = std::to_string(major) + "." + std::to_string(minor);
    if (10 * major + minor < 75) {  // setup.py builds nothing for it
      return "the CUDA kernels need compute capability 7.5, and " + gpu + " has " + version +
             "; hide it with CUDA_VISIBLE_DEVICES to use the others";
    }
    cudaFuncAttributes attributes;
    if (const cudaError_t error = probe(device, attributes)) {
      return gpu + ": " + cudaGetErrorString(error) +
             "; install again with TORCH_CUDA_ARCH_LIST=" + version;
    }
  }
  return "";
}

}  // namespace student::cuda
