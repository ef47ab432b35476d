// The CUDA runtime over the mock driver, for host code that nvcc has compiled. It is linked into
// that code and hidden there, as cudart_static would be.
#include <cstdint>
#include <cstring>
#include <map>

namespace {

struct Dim3 {
  unsigned x, y, z;
};

struct Config {  // how cudaLaunchConfig_t starts
  Dim3 grid, block;
  size_t shared_bytes;
  void* stream;
};

struct Attributes {  // how cudaFuncAttributes starts
  size_t bytes[3];
  int most_threads;
};

struct DriverConfig {
  Dim3 grid, block;
  unsigned shared_bytes;
  void* stream;
};

// By the address of its stub on the host. Kernels register before this file's statics are made.
void*& function_of(const void* stub) {
  static std::map<const void*, void*> functions;
  return functions[stub];
}

Config pushed;
int last_error;

int noted(int error) { return error ? last_error = error : 0; }

}  // namespace

extern "C" {

int cuModuleLoadData(void** module, const char* text);
int cuModuleGetFunction(void** function, void* module, const char* name);
int cuFuncSetAttribute(void* function, int attribute, int value);
int cuFuncGetAttribute(int* value, int attribute, void* function);
int cuTensorMapEncodeTiled();
int cuLaunchKernelEx(const DriverConfig*, void* function, void** arguments, void**);
int cuDeviceGetAttribute(int* value, int attribute, int device);
int cuGetErrorString(int error, const char** text);

#pragma GCC visibility push(hidden)

// nvcc.py asks for a fat binary that holds nothing but plain PTX.
void* __cudaRegisterFatBinary(const char* const* wrapper) {
  const char* text = wrapper[1];
  while (std::strncmp(text, ".version", 8)) ++text;
  void* module = nullptr;
  noted(cuModuleLoadData(&module, text));
  return module;
}

void __cudaRegisterFunction(void* module, const void* stub, const char* name) {
  noted(cuModuleGetFunction(&function_of(stub), module, name));
}

void __cudaRegisterFatBinaryEnd() {}
void __cudaUnregisterFatBinary() {}
void __cudaRegisterVar() {}
char __cudaInitModule() { return 1; }

int cudaLaunchKernelExC(const Config* config, const void* stub, void** arguments) {
  const DriverConfig same{config->grid, config->block, unsigned(config->shared_bytes),
                          config->stream};
  return noted(cuLaunchKernelEx(&same, function_of(stub), arguments, nullptr));
}

int cudaLaunchKernel(const void* stub, Dim3 grid, Dim3 block, void** arguments, size_t bytes,
                     void* stream) {
  const Config config{grid, block, bytes, stream};
  return cudaLaunchKernelExC(&config, stub, arguments);
}

// What kernel<<<...>>>() turns into.
int __cudaPushCallConfiguration(Dim3 grid, Dim3 block, size_t bytes, void* stream) {
  return pushed = {grid, block, bytes, stream}, 0;
}

int __cudaPopCallConfiguration(Dim3* grid, Dim3* block, size_t* bytes, void** stream) {
  *grid = pushed.grid, *block = pushed.block, *bytes = pushed.shared_bytes, *stream = pushed.stream;
  return 0;
}

int __cudaGetKernel(const void** kernel, const void* stub) { return *kernel = stub, 0; }

int __cudaLaunchKernel(const void* stub, Dim3 grid, Dim3 block, void** arguments, size_t bytes,
                       void* stream) {
  return cudaLaunchKernel(stub, grid, block, arguments, bytes, stream);
}

int cudaFuncSetAttribute(const void* stub, int attribute, int value) {
  return noted(cuFuncSetAttribute(function_of(stub), attribute, value));
}

int cudaFuncGetAttributes(Attributes* attributes, const void* stub) {
  return noted(cuFuncGetAttribute(&attributes->most_threads, 0, function_of(stub)));
}

int cudaGetDriverEntryPointByVersion(const char* name, void** function) {
  const bool known = !std::strcmp(name, "cuTensorMapEncodeTiled");
  return *function = known ? reinterpret_cast<void*>(cuTensorMapEncodeTiled) : nullptr, 0;
}

int cudaGetDriverEntryPoint(const char* name, void** function) {
  return cudaGetDriverEntryPointByVersion(name, function);
}

int cudaGetDeviceCount(int* count) { return *count = 1, 0; }
int cudaGetDevice(int* device) { return *device = 0; }
int cudaSetDevice(int) { return 0; }

int cudaDeviceGetAttribute(int* value, int attribute, int device) {
  return cuDeviceGetAttribute(value, attribute, device);
}

int cudaMemsetAsync(void* to, int value, size_t bytes) { return std::memset(to, value, bytes), 0; }

int cudaGetLastError() {
  const int error = last_error;
  return last_error = 0, error;
}

const char* cudaGetErrorString(int error) {
  const char* text;
  return cuGetErrorString(error, &text), text;
}

#pragma GCC visibility pop
}
