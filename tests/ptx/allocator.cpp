// Makes every new CPU tensor of this process a buffer of the mock GPU.
#include <c10/core/CPUAllocator.h>

extern "C" void* mock_allocate(uint64_t bytes);
extern "C" void mock_release(void* buffer);

namespace {

void release(void* buffer) {
  if (buffer) c10::profiledCPUMemoryReporter().Delete(buffer);
  mock_release(buffer);
}

struct Allocator final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    void* buffer = bytes ? mock_allocate(bytes) : nullptr;
    c10::profiledCPUMemoryReporter().New(buffer, bytes);  // for torch's profiler
    return {buffer, buffer, release, c10::Device(c10::DeviceType::CPU)};
  }

  c10::DeleterFnPtr raw_deleter() const override { return release; }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
};

}  // namespace

extern "C" void mock_adopt_torch() { c10::SetAllocator(c10::DeviceType::CPU, new Allocator, 1); }
