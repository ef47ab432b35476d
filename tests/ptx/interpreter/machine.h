// The state of a launch. Blocks run one after another, and each warp until it has to wait.
#pragma once

#include <deque>

#include "history.h"
#include "program.h"

namespace ptx {

// device.py has the same fields.
struct Settings {
  int arch = 90, processors = 132;
  int execute = 1;                // else launches are only counted
  int reverse = 0;                // the order of blocks, and of warps
  int allow_unset = 0;            // reads of unset memory then give NaN, and no fault
  int allow_unfenced_copies = 0;  // wgmma may read what cp.async wrote, with no proxy fence
  int profile = 0;                // keeps each launch's counts
};
extern Settings settings;

using Dim3 = std::array<u32, 3>;

struct Launch {
  const Module& module;
  const Kernel& kernel;
  Dim3 grid, block;
  u32 dynamic_bytes;
  std::vector<char> parameters;

  History history;
  Range last_buffer{};
  std::map<std::pair<u64, u32>, std::vector<Release>> releases;  // by address and block
  std::vector<u64> counts;  // how often a warp has come to each instruction

  void run();
};

struct Barrier {
  std::vector<Warp*> waiting;
  u32 arrived = 0, expected = 0;  // warps. None expected: all that are left
  u32 votes = 0, voters = 0;
  Clock known{};
};

struct Copy {
  int lane;
  u32 group, address, bytes;
  char data[16];
  bool bulk = false;
};

// An mbarrier.
struct SharedBarrier {
  u32 expected, arrived = 0, phase = 0;
  i64 bytes_due = 0;
  Clock arriving{}, known{};         // in this phase, and when the last one ended
  std::vector<Copy> copies, landed;  // likewise
  std::vector<Warp*> waiting;
};

struct Block {
  Launch& launch;
  u32 id, live_warps;
  std::vector<char>& shared;

  History history;
  u32 now = 1;
  std::array<Barrier, 16> barriers;
  std::map<u32, SharedBarrier> shared_barriers;  // by address
  Clock proxy_fences{};                          // when each warp last made one
  std::vector<std::pair<u64, Stamp>> acquired;   // atomics that order this block after others

  void open_full_barriers();
};

// The lanes of a warp that are at one instruction.
struct Path {
  u32 pc, lanes;
  bool parked = false;  // until other lanes join it
};

// What wgmma has started. Its results are there at once, but may not be used before the wait.
struct Products {
  struct Reads {
    u32 group, pc, time;
    std::vector<u32> packs;  // addresses in shared memory
  };
  std::deque<Reads> reads;
  std::vector<u32> group_of;    // for each register, the last that writes it
  u32 committed = 0, done = 0;  // groups count from 1
  bool fenced = false;
};

struct Warp {
  Block* block;
  int id;
  Lanes* registers;
  std::vector<char> local;

  Path here;
  std::vector<Path> elsewhere;
  u32 live;
  u32 pc = 0, active = 0;  // of the instruction that is running
  bool waiting = false;
  std::function<void(const Barrier&)> on_open;

  Clock known{};
  Release last_fence{};
  std::vector<u64> atomics;  // addresses that the next fence acquires
  std::vector<Copy> copies;
  std::array<u32, kLanes> copy_groups{};
  Products products;

  const Lanes& operator[](int reg) const { return registers[reg]; }
  u32 lanes_where(const Operand& predicate) const;
  void assign(int reg, const Lanes& values);  // in the active lanes

  template <class Value>
  void set(int reg, Value value) {
    Lanes values;
    for (int lane = 0; lane < kLanes; ++lane) values[lane] = value(lane);
    assign(reg, values);
  }

  template <class Action>
  void each_active(Action action) const {
    for (u32 left = active; left; left &= left - 1) action(std::countr_zero(left));
  }

  Stamp stamp(int lane) const { return {block->id, block->now, pc, uint16_t(id * kLanes + lane)}; }
  void synchronise_lanes() { known[id] = ++block->now; }
  void jump(u32 lanes, u32 target);
  void exit(u32 lanes);
};

}  // namespace ptx
