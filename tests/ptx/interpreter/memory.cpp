#include "memory.h"

#include <algorithm>
#include <cstring>

#include "buffers.h"

namespace ptx {
namespace {

struct Place {
  char* data;
  std::span<Cell> cells;  // none for memory that threads do not share
  bool shared = false;
};

[[noreturn]] void out_of_bounds(const Stamp& by, u64 address, u32 bytes, Range r, const char* of) {
  fail("bounds: thread %d touches %u bytes at offset %lld of %s of %llu bytes", by.thread, bytes,
       (long long)(address - r.start), of, (unsigned long long)r.bytes);
}

Range shared_range(const Launch& launch, u64 offset) {
  for (const Range& variable : launch.kernel.static_shared) {
    if (offset + 128 >= variable.start) return variable;
  }
  return {launch.kernel.dynamic_start, launch.dynamic_bytes};
}

Place locate(Warp& w, const Stamp& by, u64 address, u32 bytes) {
  if (address & (bytes - 1)) {
    fail("alignment: thread %d touches %u bytes at %#llx", by.thread, bytes, (long long)address);
  }
  Block& block = *w.block;
  Launch& launch = block.launch;
  const u64 window = address & ~low_bits(56), offset = address - window;
  const auto check = [&](u64 at, Range range, const char* name) {
    if (!range.holds(at, bytes)) out_of_bounds(by, at, bytes, range, name);
  };
  if (window == kSharedWindow) {
    check(offset, shared_range(launch, offset), "shared memory");
    return {&block.shared[offset], block.history.cells(offset, bytes), true};
  }
  if (window == kLocalWindow) {
    check(offset, {0, launch.kernel.local_bytes}, "local memory");
    return {&w.local[by.thread % kLanes * launch.kernel.local_bytes + offset]};
  }
  if (window == kParamWindow) {
    check(offset, {0, launch.parameters.size()}, "parameters");
    return {&launch.parameters[offset]};
  }
  if (!launch.last_buffer.holds(address, bytes)) launch.last_buffer = buffer_near(address);
  check(address, launch.last_buffer, "a buffer");
  return {reinterpret_cast<char*>(address), launch.history.cells(address, bytes)};
}

// Whether `earlier`, of another block, was released through an atomic that `by` has acquired.
bool handed_over(const Warp& w, const Stamp& by, const Stamp& earlier) {
  const auto& releases = w.block->launch.releases;
  for (const auto& [address, acquisition] : w.block->acquired) {
    const auto found = releases.find({address, earlier.block});
    if (found == releases.end() || !follows(by, w.known, acquisition)) continue;
    if (earlier.strong) return true;  // the atomic itself, as when a ticket is set back
    for (const Release& release : found->second) {
      if (follows(release.stamp, release.known, earlier)) return true;
    }
  }
  return false;
}

std::string place_of(const Warp& w, const Stamp& stamp) {
  const Launch& launch = w.block->launch;
  return launch.module.place(launch.kernel.code[stamp.pc]);
}

void report_unless_handed_over(const Warp& w, const Stamp& by, const Stamp& earlier) {
  if (earlier.block != by.block && handed_over(w, by, earlier)) return;
  if (earlier.time == Stamp::kInFlight) {
    fail("in flight: nobody has waited for the copy %s", place_of(w, earlier).c_str());
  }
  fail("race: nothing orders thread %d after thread %d of block %u in %s", by.thread,
       earlier.thread, earlier.block, place_of(w, earlier).c_str());
}

inline void expect_order(const Warp& w, const Stamp& by, const Stamp& earlier) {
  if (!earlier || follows(by, w.known, earlier) || (by.strong && earlier.strong)) return;
  report_unless_handed_over(w, by, earlier);
}

void note_read(const Warp& w, const Stamp& by, Cell& cell) {
  // Of the readers that `by` has not heard of, keep the one that is hardest to hear of.
  const auto distance = [&](const Stamp& reader) {
    if (!reader || follows(by, w.known, reader)) return 0;
    return reader.block != by.block ? 3 : reader.warp() != w.id ? 2 : 1;
  };
  if (distance(cell.read) > distance(cell.other_read)) cell.other_read = cell.read;
  cell.read = by;
}

// torch writes to global memory unseen, so there only the bits can tell.
bool is_unset(const Place& place, u32 bytes) {
  if (place.shared) return std::ranges::any_of(place.cells, [](Cell& cell) { return !cell.write; });
  if (place.cells.empty() || bytes == 1) return false;
  if (bytes == 2) return !std::memcmp(place.data, &kUnset, 2);
  for (u32 at = 0; at < bytes; at += 4) {
    if (!std::memcmp(place.data + at, &kUnset, 4)) return true;
  }
  return false;
}

Place read(Warp& w, const Stamp& by, u64 address, void* to, u32 bytes) {
  const Place place = locate(w, by, address, bytes);
  for (Cell& cell : place.cells) {
    expect_order(w, by, cell.write);
    note_read(w, by, cell);
  }
  if (!settings.allow_unset && is_unset(place, bytes)) {
    fail("unset: thread %d reads %s memory that nothing has written", by.thread,
         place.shared ? "shared" : "global");
  }
  std::memcpy(to, place.data, bytes);
  return place;
}

void note_write(const Warp& w, const Stamp& by, const Place& place, bool changes) {
  for (Cell& cell : place.cells) {
    // Triton lets several threads store one value to one place.
    if (changes || cell.write.time == Stamp::kInFlight) expect_order(w, by, cell.write);
    expect_order(w, by, cell.read);
    expect_order(w, by, cell.other_read);
    cell.write = by;
  }
}

Stamp by_whole_warp(const Warp& w, u32 pc) {
  Stamp by = w.stamp(0);
  by.pc = pc, by.whole_warp = true;
  return by;
}

}  // namespace

void load(Warp& w, const Stamp& by, u64 address, void* to, u32 bytes) {
  read(w, by, address, to, bytes);
}

void store(Warp& w, const Stamp& by, u64 address, const void* from, u32 bytes) {
  const Place place = locate(w, by, address, bytes);
  note_write(w, by, place, std::memcmp(place.data, from, bytes));
  std::memcpy(place.data, from, bytes);
}

void begin_copy(Warp& w, const Copy& copy) {
  const Stamp by = w.stamp(copy.lane);
  const Place place = locate(w, by, kSharedWindow + copy.address, copy.bytes);
  note_write(w, by, place, true);
  for (Cell& cell : place.cells) cell.write.time = Stamp::kInFlight;
}

void finish_copy(Warp& w, const Copy& copy, int as_warp) {
  const Place place = locate(w, w.stamp(copy.lane), kSharedWindow + copy.address, copy.bytes);
  for (Cell& cell : place.cells) {
    cell.write.time = w.block->now, cell.write.thread = as_warp * kLanes + copy.lane;
    cell.write.copy = true, cell.write.bulk = copy.bulk;
  }
  std::memcpy(place.data, copy.data, copy.bytes);
}

void read_source(Warp& w, Copy& copy, u64 source, u32 given) {
  if (given > copy.bytes) fail("bounds: a copy of %u bytes reads %u", copy.bytes, given);
  if (given && source % copy.bytes) fail("alignment: the source of a copy of %u bytes", copy.bytes);
  for (u32 done = 0, piece; done < given; done += piece) {
    piece = std::bit_floor(given - done);
    load(w, w.stamp(copy.lane), source + done, copy.data + done, piece);
  }
}

void begin_async_load(Warp& w, u32 address, void* to) {
  const Clock& fences = w.block->proxy_fences;
  for (const Cell& cell : read(w, by_whole_warp(w, w.pc), kSharedWindow + address, to, 16).cells) {
    if (cell.write.bulk || (cell.write.copy && settings.allow_unfenced_copies)) continue;
    if (cell.write && cell.write.time >= std::max(fences[cell.write.warp()], fences[w.id])) {
      fail("race: no fence.proxy.async follows %s", place_of(w, cell.write).c_str());
    }
  }
}

void finish_async_loads(Warp& w, const Products::Reads& reads) {
  const Stamp by = by_whole_warp(w, reads.pc);
  for (const u32 address : reads.packs) {
    for (Cell& cell : w.block->history.cells(address, 16)) {
      if (cell.write && cell.write.time >= reads.time) {
        fail("in flight: wgmma's operand is overwritten by %s", place_of(w, cell.write).c_str());
      }
      note_read(w, by, cell);
    }
  }
}

Address::Address(Instruction& i, int operand) : Address(i, operand, i.take("shared")) {
  i.ignore({"global", "const", "local", "param"});  // their addresses are generic already
}

}  // namespace ptx
