#include "buffers.h"

#include <algorithm>
#include <cstdlib>
#include <mutex>

namespace ptx {
namespace {

constexpr u64 kAlignment = 256;  // cudaMalloc's

// Never destroyed: tensors are still freed while the process exits.
auto& buffers = *new std::map<u64, u64>;
std::mutex lock;

// On both sides, so that a stray access does not land in a neighbour.
u64 gap(u64 bytes) { return (std::min<u64>(bytes, 1 << 16) / kAlignment + 1) * kAlignment; }

}  // namespace

void* allocate(u64 bytes, bool mark_unset) {
  void* memory;
  if (posix_memalign(&memory, kAlignment, bytes + 2 * gap(bytes))) throw std::bad_alloc();
  u64* start = static_cast<u64*>(memory) + gap(bytes) / sizeof(u64);
  if (mark_unset) std::fill_n(start, bytes / sizeof(u64) + 1, kUnset);
  const std::lock_guard guard(lock);
  buffers[u64(start)] = bytes;
  return start;
}

void release(void* buffer) {
  if (!buffer) return;
  const std::lock_guard guard(lock);
  std::free(static_cast<char*>(buffer) - gap(buffers.extract(u64(buffer)).mapped()));
}

Range buffer_near(u64 address) {
  const std::lock_guard guard(lock);
  const auto above = buffers.upper_bound(address);
  const Range after = above == buffers.end() ? Range{~0ull, 0} : Range{above->first, above->second};
  if (above == buffers.begin()) return after;
  const Range before{std::prev(above)->first, std::prev(above)->second};
  const u64 end = before.start + before.bytes;
  return address < end || address - end < after.start - address ? before : after;
}

}  // namespace ptx
