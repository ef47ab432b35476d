// libcuda.so.1, as far as Triton and runtime.cpp use it. A module is PTX text. A launch ends
// before its call returns, and a fault is that call's error, with its whole text.
#include <cxxabi.h>

#include <cstring>
#include <memory>
#include <optional>

#include "buffers.h"
#include "machine.h"
#include "tensor_map.h"

using namespace ptx;

namespace {

constexpr int kInvalidValue = 1, kNotFound = 500, kLaunchFailed = 719;
constexpr u32 kSharedWithoutAsking = 48 << 10;

struct Function {
  std::shared_ptr<const Module> module;
  std::string name;
  std::optional<Kernel> parsed;
  std::optional<u32> most_dynamic_bytes;

  const Kernel& kernel() { return parsed ? *parsed : parsed.emplace(module->parse(name)); }
};

struct LaunchConfig {
  Dim3 grid, block;
  u32 shared_bytes;
  u64 stream;  // only recorded
};

// device.py has the same fields.
struct Record {
  const char *name, *ptx;
  LaunchConfig config;
  u64 bytes_read, bytes_written, lines;
  u64* counts;  // for each line of the PTX
};

std::vector<Record> records;
std::string last_error;
const char* (*edit)(const char* ptx);  // if set, launches run what it returns

u32 most_shared_bytes() {
  return (settings.arch == 80 ? 163 : settings.arch == 90 || settings.arch == 100 ? 227 : 99) << 10;
}

std::string readable(const std::string& symbol) {
  char* name = abi::__cxa_demangle(symbol.c_str(), nullptr, nullptr, nullptr);
  const std::string text = name ? name : symbol;
  std::free(name);
  return text.substr(0, 120);
}

void check(const LaunchConfig& config, Function& function) {
  const Kernel& kernel = function.kernel();
  const auto [x, y, z] = config.grid;
  if (!x || !y || !z || x >> 31 || y >> 16 || z >> 16)
    fail("launch: a grid of %u x %u x %u", x, y, z);
  const u32 threads = config.block[0] * config.block[1] * config.block[2];
  if (!threads || threads > kernel.most_threads ||
      threads != (kernel.required_threads ?: threads)) {
    fail("launch: a block of %u threads", threads);
  }
  u32 fixed = 0;
  for (const Range& variable : kernel.static_shared) fixed += variable.bytes;
  if (config.shared_bytes > function.most_dynamic_bytes.value_or(kSharedWithoutAsking - fixed) ||
      config.shared_bytes + fixed > most_shared_bytes()) {
    fail("launch: %u bytes of dynamic shared memory are more than it may have",
         config.shared_bytes);
  }
  const std::string& target = function.module->target;
  const int arch = std::stoi(target.substr(3));
  if (target.ends_with('a') ? arch != settings.arch : arch > settings.arch) {
    fail("launch: code for %s on sm_%d", target.c_str(), settings.arch);
  }
}

void run(Record& record, Function& function, void** arguments) {
  const auto& [grid, block, shared_bytes, stream] = record.config;
  check(record.config, function);
  const Kernel& kernel = function.kernel();
  Launch launch{*function.module, kernel, grid, block, shared_bytes};
  launch.parameters.resize(kernel.parameter_bytes);
  for (const Range& parameter : kernel.parameters) {
    std::memcpy(&launch.parameters[parameter.start], *arguments++, parameter.bytes);
  }
  launch.run();
  std::tie(record.bytes_read, record.bytes_written) = launch.history.traffic();
  if (!settings.profile) return;
  record.counts = new u64[record.lines = kernel.code.back().line + 1]();
  for (size_t pc = 0; pc < kernel.code.size(); ++pc) {
    record.counts[kernel.code[pc].line] = launch.counts[pc];
  }
}

template <class Action>
int guarded(const std::string& name, Action action) {
  try {
    action();
    return 0;
  } catch (const std::exception& error) {
    last_error = error.what() + ("; kernel " + readable(name));
    return kLaunchFailed;
  }
}

}  // namespace

extern "C" {

Settings* mock_settings() { return &settings; }
void mock_edit(decltype(edit) function) { edit = function; }
size_t mock_launches() { return records.size(); }
const Record* mock_launch(size_t index) { return &records.at(index); }
void* mock_allocate(u64 bytes) { return allocate(bytes, settings.execute); }
void mock_release(void* buffer) { release(buffer); }

int cuModuleLoadData(std::shared_ptr<const Module>** module, const char* text) {
  return guarded("unknown", [&] { *module = new auto(std::make_shared<const Module>(text)); });
}

int cuModuleUnload(std::shared_ptr<const Module>* module) { return delete module, 0; }

int cuModuleGetFunction(Function** function, std::shared_ptr<const Module>* module,
                        const char* name) {
  if (!(*module)->entries.count(name)) return last_error = "no such kernel", kNotFound;
  return *function = new Function{*module, name}, 0;
}

int cuFuncGetParamInfo(Function* function, size_t index, size_t* offset, size_t* bytes) {
  const std::vector<Range>& parameters = function->kernel().parameters;
  if (index >= parameters.size()) return kInvalidValue;
  return *offset = parameters[index].start, *bytes = parameters[index].bytes, 0;
}

int cuFuncGetAttribute(int* value, int attribute, Function* function) {
  constexpr int kMostThreads = 0;
  return *value = attribute == kMostThreads ? function->kernel().most_threads : 0, 0;
}

int cuFuncSetAttribute(Function* function, int attribute, int value) {
  constexpr int kMostDynamicBytes = 8, kCarveOut = 9;
  if (attribute == kCarveOut) return 0;
  last_error = "launch: a function's attribute is out of range";
  if (attribute != kMostDynamicBytes || u32(value) > most_shared_bytes()) return kInvalidValue;
  return function->most_dynamic_bytes = value, 0;
}

int cuLaunchKernelEx(const LaunchConfig* config, Function* function, void** arguments, void**) {
  Record& record =
      records.emplace_back(function->name.c_str(), function->module->text.c_str(), *config);
  if (!settings.execute) return 0;
  return guarded(function->name, [&] {
    if (!edit) return run(record, *function, arguments);
    const auto module = std::make_shared<const Module>(edit(function->module->text.c_str()));
    Function edited{module, function->name, {}, function->most_dynamic_bytes};
    run(record, edited, arguments);
  });
}

// It refuses what the real one does, and what TensorMap cannot describe.
int cuTensorMapEncodeTiled(TensorMap* map, int type, u32 rank, u64 address, const u64* sizes,
                           const u64* strides, const u32* box, const u32* steps, int interleave,
                           int swizzle, int, int fill) {
  constexpr int kTwoBytes = 1, kSwizzle128 = 3;
  bool valid = settings.arch >= 90 && type == kTwoBytes && rank == 3 && swizzle == kSwizzle128 &&
               !interleave && !fill && 2 * box[0] == TensorMap::kLineBytes && box[2] == 1;
  valid &= u64(map) % 64 == 0 && address && address % 16 == 0 && box[1] <= 256;
  for (int axis = 0; valid && axis < 3; ++axis) {
    valid = sizes[axis] > 0 && sizes[axis] <= 1ull << 32 && steps[axis] == 1;
    if (axis < 2) valid &= strides[axis] % 16 == 0 && strides[axis] < 1ull << 40;
  }
  if (!valid) return kInvalidValue;
  return *map = {address, {sizes[0], sizes[1], sizes[2]}, {strides[0], strides[1]}, box[1]}, 0;
}

int cuDeviceGetAttribute(int* value, int attribute, int) {
  const std::map<int, int> attributes = {{1, 1024},                         // threads in a block
                                         {10, kLanes},                      //
                                         {12, 1 << 16},                     // registers of a block
                                         {16, settings.processors},         //
                                         {75, settings.arch / 10},          //
                                         {76, settings.arch % 10},          //
                                         {81, most_shared_bytes() + 1024},  // of a processor
                                         {97, most_shared_bytes()}};        // of a block
  return *value = attributes.count(attribute) ? attributes.at(attribute) : 0, 0;
}

int cuGetErrorString(int, const char** text) { return *text = last_error.c_str(), 0; }
int cuCtxGetCurrent(void** context) { return *context = &settings, 0; }
int cuDeviceGet(int* device, int) { return *device = 0; }
int cuPointerGetAttribute(u64* value, int, u64 pointer) { return *value = pointer, 0; }

// Triton links against these, and they have nothing to do.
int cuCtxGetDevice() { return 0; }
int cuCtxGetLimit() { return 0; }
int cuCtxSetCurrent() { return 0; }
int cuCtxSetLimit() { return 0; }
int cuDevicePrimaryCtxRetain() { return 0; }
int cuDriverGetVersion() { return 0; }
int cuFuncSetCacheConfig() { return 0; }
int cuPointerGetAttributes() { return 0; }
}
