// Barriers in shared memory, and the copies that report to them.
//
// A copy stays in flight until a warp has seen its phase end. A wait blocks the warp, and never
// gives false.
#include <cstring>

#include "../memory.h"
#include "../tensor_map.h"

namespace ptx {
namespace {

// Copies that have reported to a barrier count as writes of this warp, which no block here has.
constexpr int kCopyingWarp = 31;

SharedBarrier& barrier_at(Warp& w, int lane, u64 address) {
  u64 bits;
  Stamp by = w.stamp(lane);
  by.strong = true;
  load(w, by, address, &bits, sizeof bits);  // which must follow its `init`
  const auto found = w.block->shared_barriers.find(u32(address));
  if (found == w.block->shared_barriers.end()) fail("unset: this is no mbarrier");
  return found->second;
}

void end_phase_if_due(SharedBarrier& barrier) {
  if (barrier.arrived < barrier.expected || barrier.bytes_due != 0) return;
  barrier.arrived = 0, ++barrier.phase;
  hear(barrier.known, barrier.arriving);
  barrier.landed.insert(barrier.landed.end(), barrier.copies.begin(), barrier.copies.end());
  barrier.copies.clear();
  for (Warp* w : barrier.waiting) w->waiting = false;
  barrier.waiting.clear();
}

void arrive(Warp& w, SharedBarrier& barrier) {
  if (++barrier.arrived > barrier.expected) fail("race: an arrival too many at an mbarrier");
  hear(barrier.arriving, w.known);
  end_phase_if_due(barrier);
}

Step wait(Instruction& i) {
  if (!i.take("parity")) fail("a wait for a state");
  return [address = Address(i, 1), ended = i.reg(0), parity = i.reg(2)](Warp& w) {
    const int lane = std::countr_zero(w.active);
    SharedBarrier& barrier = barrier_at(w, lane, address(w, lane));
    if (barrier.phase % 2 == (w[parity][lane] & 1)) {
      --w.here.pc, w.waiting = true;
      return barrier.waiting.push_back(&w);
    }
    for (const Copy& copy : barrier.landed) finish_copy(w, copy, kCopyingWarp);
    if (!barrier.landed.empty()) barrier.known[kCopyingWarp] = ++w.block->now;
    barrier.landed.clear();
    hear(w.known, barrier.known);
    w.set(ended, [](int) { return 1; });
  };
}

void copy_box(Warp& w, int lane, const TensorMap& map, const i64 (&at)[3], u32 to,
              SharedBarrier& barrier) {
  if (to % 1024) fail("alignment: a swizzled box at %#x", to);
  for (u32 line = 0; line < map.lines; ++line) {
    const u64 row = at[1] + line, plane = at[2];
    for (u32 pack = 0; pack < TensorMap::kLineBytes / 16; ++pack) {
      Copy copy{lane, 0, to + line * TensorMap::kLineBytes + (pack ^ line % 8) * 16, 16, {}, true};
      const i64 column = at[0] + 8 * pack, left = i64(map.sizes[0]) - column;
      if (row < map.sizes[1] && plane < map.sizes[2] && left > 0) {
        const u64 from = map.address + 2 * column + row * map.strides[0] + plane * map.strides[1];
        read_source(w, copy, from, u32(2 * std::min<i64>(left, 8)));
      }
      begin_copy(w, copy);
      barrier.copies.push_back(copy);
    }
  }
  barrier.bytes_due -= map.lines * TensorMap::kLineBytes;
  end_phase_if_due(barrier);
}

}  // namespace

OPCODE(mbarrier) {
  if (i.take("try_wait") || i.take("test_wait")) return wait(i);
  if (i.take("init")) {
    return [address = Address(i, 0), count = i.reg(1)](Warp& w) {
      w.each_active([&](int lane) {
        store(w, w.stamp(lane), address(w, lane), &w[count][lane], sizeof(u64));
        w.block->shared_barriers[u32(address(w, lane))] = {u32(w[count][lane])};
      });
    };
  }
  if (!i.take("arrive")) fail("this use of an mbarrier");
  const int bytes = i.take("expect_tx") ? i.reg(2) : kZero;
  return [=, address = Address(i, 1)](Warp& w) {
    w.each_active([&](int lane) {
      SharedBarrier& barrier = barrier_at(w, lane, address(w, lane));
      barrier.bytes_due += u32(w[bytes][lane]);
      // A lane releases its own accesses, so all the lanes together release the warp's.
      if (w.active == w.live) barrier.arriving[w.id] = ++w.block->now;
      arrive(w, barrier);
    });
  };
}

OPCODE(nanosleep) {
  return [](Warp&) {};
}

Step arrive_after_copies(Instruction& i) {
  if (!i.take("arrive") || !i.take("noinc")) fail("this kind of arrival");
  return [address = Address(i, 0)](Warp& w) {
    SharedBarrier& barrier = barrier_at(w, 0, address(w, 0));
    if (w.active != kAllLanes) fail("unsupported: only some lanes arrive");
    barrier.copies.insert(barrier.copies.end(), w.copies.begin(), w.copies.end());
    w.copies.clear();
    w.each_active([&](int) { arrive(w, barrier); });
  };
}

// [destination], [map, {coordinates}], [barrier]
Step copy_tensor(Instruction& i) {
  if (!i.take("tensor") || !i.take("3d")) fail("this kind of bulk copy");
  i.ignore({"shared", "global", "mbarrier", "L2"});
  const Address to(i, 0, true), barrier(i, 2, true);
  return [=, source = i.operands.at(1).registers](Warp& w) {
    w.each_active([&](int lane) {
      const u64 address = w[source[0]][lane];
      if (address % 64) fail("alignment: a tensor map");
      TensorMap map;
      for (u32 at = 0; at < sizeof map; at += 4) {
        load(w, w.stamp(lane), address + at, reinterpret_cast<char*>(&map) + at, 4);
      }
      const auto coordinate = [&](int axis) { return i64(int(w[source.at(1 + axis)][lane])); };
      copy_box(w, lane, map, {coordinate(0), coordinate(1), coordinate(2)}, u32(to(w, lane)),
               barrier_at(w, lane, barrier(w, lane)));
    });
  };
}

}  // namespace ptx
