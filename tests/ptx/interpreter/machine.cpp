#include "machine.h"

#include <algorithm>

namespace ptx {

Settings settings;

namespace {

constexpr u64 kMostSteps = 1 << 27;  // of a warp between two barriers

u32 volume(Dim3 size) { return size[0] * size[1] * size[2]; }

u32 coordinate(u32 index, Dim3 size, int axis) {
  for (int lower = 0; lower < axis; ++lower) index /= size[lower];
  return index % size[axis];
}

u64 special(const std::string& name, const Block& block, u32 thread) {
  const Launch& launch = block.launch;
  const int axis = name.back() - 'x', lane = thread % kLanes;
  if (name.starts_with("%tid.")) return coordinate(thread, launch.block, axis);
  if (name.starts_with("%ntid.")) return launch.block.at(axis);
  if (name.starts_with("%ctaid.")) return coordinate(block.id, launch.grid, axis);
  if (name.starts_with("%nctaid.")) return launch.grid.at(axis);
  if (name == "%laneid") return lane;
  if (name == "%lanemask_lt") return low_bits(lane);
  if (name == "%dynamic_smem_size") return launch.dynamic_bytes;
  fail("unsupported: the register %s", name.c_str());
}

// Lanes that are behind go first, so that paths meet again where they can.
bool choose_path(Warp& w) {
  if (w.elsewhere.empty() && !w.here.parked) return w.here.lanes;
  auto& paths = w.elsewhere;
  if (w.here.lanes) paths.push_back(w.here);
  const auto first = std::ranges::min(paths, {}, [](Path p) { return std::pair(p.parked, p.pc); });
  if (first.parked) fail("deadlock: lanes %08x wait for lanes that never come", first.lanes);
  w.here = {first.pc, 0};
  for (const Path& path : paths) w.here.lanes |= path.pc == first.pc ? path.lanes : 0;
  std::erase_if(paths, [&](Path path) { return path.pc == first.pc; });
  return true;
}

bool lacks_members(const Warp& w, const Instruction& i) {
  if (i.members < 0 || w.here.lanes == w.live) return false;
  u32 members = 0;
  w.each_active([&](int lane) { members |= w[i.members][lane]; });
  return members & w.live & ~w.here.lanes;
}

// Compilers move accumulators about while wgmma runs, and ptxas undoes that.
void check_accumulators(Warp& w, const Instruction& i) {
  if (i.opcode == "wgmma" || i.operands.empty()) return;
  std::vector<u32>& group_of = w.products.group_of;
  u32 group = 0;
  for (size_t source = 1; source < i.operands.size(); ++source) {
    for (const int reg : i.operands[source].registers) group = std::max(group, group_of[reg]);
  }
  if (group > w.products.done && i.opcode != "mov") {
    fail("in flight: it reads an accumulator before the wait for its wgmma");
  }
  for (const int reg : i.operands[0].registers) group_of[reg] = group;
}

void run_until_barrier(Warp& w) {
  Launch& launch = w.block->launch;
  const std::vector<Instruction>& code = launch.kernel.code;
  for (u64 steps = 0; !w.waiting && choose_path(w); ++steps) {
    if (steps == kMostSteps) fail("deadlock: this loop does not end");
    if (w.here.pc == code.size()) {
      w.exit(w.here.lanes);
      continue;
    }
    const Instruction& i = code[w.pc = w.here.pc];
    w.active = w.here.lanes & (i.guard.registers.empty() ? kAllLanes : w.lanes_where(i.guard));
    if ((w.here.parked = lacks_members(w, i))) continue;
    ++launch.counts[w.here.pc++];
    if (!w.active) continue;
    if (!w.products.reads.empty()) check_accumulators(w, i);
    i.step(w);
  }
}

void run_warps(Block& block, std::vector<Warp>& warps) {
  const Launch& launch = block.launch;
  while (block.live_warps) {
    bool ran = false;
    for (size_t turn = 0; turn < warps.size(); ++turn) {
      Warp& w = warps[settings.reverse ? warps.size() - 1 - turn : turn];
      if (w.waiting || !w.live) continue;
      ran = true;
      try {
        run_until_barrier(w);
      } catch (const Fault& fault) {
        const std::string place = launch.module.place(launch.kernel.code[w.pc]);
        fail("%s; in %s, block %u, warp %d", fault.what(), place.c_str(), block.id, w.id);
      }
    }
    if (!ran) fail("deadlock: the warps of block %u wait at barriers that never fill", block.id);
  }
}

}  // namespace

void Launch::run() {
  const u32 threads = volume(block), warp_count = (threads + kLanes - 1) / kLanes;
  static std::vector<Lanes> registers;
  static std::vector<char> shared(kSharedEnd);
  counts.resize(kernel.code.size());
  Lanes unset;
  unset.fill(kUnset);
  registers.assign(warp_count * kernel.registers, unset);

  for (u32 turn = 0; turn < volume(grid); ++turn) {
    Block running{*this, settings.reverse ? volume(grid) - 1 - turn : turn, warp_count, shared};
    std::fill_n(reinterpret_cast<u64*>(shared.data()), kSharedEnd / sizeof(u64), kUnset);
    std::vector<Warp> warps;
    for (u32 id = 0; id < warp_count; ++id) {
      Lanes* own = &registers[id * kernel.registers];
      for (const auto& [value, reg] : kernel.constants) own[reg].fill(value);
      for (const auto& [name, reg] : kernel.specials) {
        for (int l = 0; l < kLanes; ++l) own[reg][l] = special(name, running, id * kLanes + l);
      }
      const u32 lanes = low_bits(std::min<u32>(threads - id * kLanes, kLanes));
      std::vector<char> local(kLanes * kernel.local_bytes, char(0xff));
      warps.push_back({&running, int(id), own, std::move(local), {0, lanes}, {}, lanes});
    }
    run_warps(running, warps);
  }
}

void Block::open_full_barriers() {
  for (Barrier& barrier : barriers) {
    if (!barrier.arrived || barrier.arrived < (barrier.expected ?: live_warps)) continue;
    for (Warp* w : barrier.waiting) {
      hear(w->known, barrier.known);
      if (w->on_open) w->on_open(barrier);
      w->waiting = false, w->on_open = nullptr;
    }
    barrier = {};
  }
}

u32 Warp::lanes_where(const Operand& predicate) const {
  const Lanes& values = registers[predicate.registers[0]];
  u32 lanes = 0;
  for (int lane = 0; lane < kLanes; ++lane) lanes |= u32(values[lane] & 1) << lane;
  return predicate.negated ? ~lanes : lanes;
}

void Warp::assign(int reg, const Lanes& values) {
  if (active == kAllLanes) {
    registers[reg] = values;
  } else {
    each_active([&](int lane) { registers[reg][lane] = values[lane]; });
  }
}

void Warp::jump(u32 lanes, u32 target) {
  if (lanes == here.lanes) {
    here.pc = target;
  } else {
    here.lanes &= ~lanes;
    elsewhere.push_back({target, lanes});
  }
}

void Warp::exit(u32 lanes) {
  here.lanes &= ~lanes, live &= ~lanes;
  for (Path& path : elsewhere) path.parked = false;
  if (live) return;
  --block->live_warps;
  block->open_full_barriers();
}

}  // namespace ptx
