// Branches, barriers, and exchanges between the lanes of a warp.
#include <algorithm>

#include "../memory.h"

namespace ptx {
namespace {

void arrive(Warp& w, u32 id, u32 threads, bool waits) {
  Barrier& barrier = w.block->barriers.at(id);
  if (barrier.arrived && barrier.expected != threads / kLanes) {
    fail("deadlock: warps disagree on the size of barrier %u", id);
  }
  w.synchronise_lanes();
  hear(barrier.known, w.known);
  barrier.expected = threads / kLanes, ++barrier.arrived;
  if ((w.waiting = waits)) barrier.waiting.push_back(&w);
  w.block->open_full_barriers();
}

Step barrier_with_votes(Instruction& i) {
  const bool counts = i.take("popc"), all = i.take("and");
  i.ignore({"or"});
  const int size = i.operands.size() > 3 ? i.reg(2) : kZero;
  return [=, to = i.reg(0), id = i.reg(1), vote = i.operands.back()](Warp& w) {
    Barrier& barrier = w.block->barriers.at(u32(w[id][0]));
    barrier.votes += std::popcount(w.lanes_where(vote) & w.active);
    barrier.voters += std::popcount(w.active);
    w.on_open = [=, &w](const Barrier& b) {
      w.set(to, [&](int) { return counts ? b.votes : all ? b.votes == b.voters : b.votes > 0; });
    };
    arrive(w, w[id][0], w[size][0], true);
  };
}

// The last operand names the lanes that take part.
int with_members(Instruction& i) {
  i.ignore({"sync"});
  return i.members = i.reg(i.operands.size() - 1);
}

}  // namespace

OPCODE(bra) {
  i.ignore({"uni"});
  return [target = i.targets.at(0)](Warp& w) { w.jump(w.active, target); };
}

OPCODE(brx) {
  i.ignore({"idx", "uni"});
  return [targets = i.targets, index = i.reg(0)](Warp& w) {
    w.each_active([&](int lane) { w.jump(1u << lane, targets.at(u32(w[index][lane]))); });
  };
}

OPCODE(ret) {
  i.ignore({"uni"});
  return [](Warp& w) { w.exit(w.active); };
}

OPCODE(exit) { return decode_ret(i); }

OPCODE(trap) {
  return [](Warp&) { fail("assert: a trap"); };
}

// The parser knows the name of no function but __assertfail.
OPCODE(call) {
  i.ignore({"uni"});
  return [argument = i.operands.at(1).registers.at(0)](Warp& w) {
    const char* message;
    load(w, w.stamp(std::countr_zero(w.active)), w[argument][0], &message, sizeof message);
    fail("assert: %.200s", message);
  };
}

OPCODE(bar) {
  if (i.take("warp")) {
    with_members(i);
    return [](Warp& w) { w.synchronise_lanes(); };
  }
  i.members = kOnes;
  i.ignore({"cta", "sync", "aligned"});
  if (i.take("red")) return barrier_with_votes(i);
  return [waits = !i.take("arrive"), id = i.reg(0), size = i.reg(1)](Warp& w) {
    const int lane = std::countr_zero(w.active);
    arrive(w, w[id][lane], w[size][lane], waits);
  };
}

OPCODE(barrier) { return decode_bar(i); }

OPCODE(setmaxnreg) {
  i.ignore({"inc", "dec", "sync", "aligned"});
  return [](Warp&) {};
}

OPCODE(activemask) {
  return [to = i.reg(0)](Warp& w) { w.set(to, [&](int) { return w.active; }); };
}

OPCODE(shfl) {
  const bool up = i.take("up"), down = i.take("down"), butterfly = i.take("bfly");
  i.ignore({"idx"});
  with_members(i);
  return [=, to = i.operands[0].registers, a = i.reg(1), b = i.reg(2), c = i.reg(3)](Warp& w) {
    Lanes values, in_range;
    for (int lane = 0; lane < kLanes; ++lane) {
      const int by = w[b][lane] & 31, segment = w[c][lane] >> 8 & 31;
      const int first = lane & segment, limit = first | (w[c][lane] & 31 & ~segment);
      const int from = up          ? lane - by
                       : down      ? lane + by
                       : butterfly ? lane ^ by
                                   : first | (by & ~segment);
      in_range[lane] = up ? from >= limit : from <= limit;
      const int source = in_range[lane] ? from : lane;
      values[lane] = w.active >> source & 1 ? w[a][source] : kUnset;
    }
    w.assign(to[0], values);
    if (to.size() > 1) w.assign(to[1], in_range);
  };
}

OPCODE(vote) {
  const bool ballot = i.take("ballot"), all = i.take("all"), any = i.take("any");
  i.ignore({"uni"});
  return [=, members = with_members(i), to = i.reg(0), vote = i.operands.at(1)](Warp& w) {
    const u32 ayes = w.lanes_where(vote);
    w.set(to, [&](int lane) -> u32 {
      const u32 voters = w[members][lane] & w.active, votes = ayes & voters;
      return ballot ? votes : any ? votes != 0 : votes == voters || (!all && votes == 0);
    });
  };
}

OPCODE(redux) {
  const Type type = i.types.at(0);
  if (type.real()) fail("this type");
  using Combine = i64 (*)(i64, i64);
  const Combine combine = i.take("add")   ? +[](i64 a, i64 b) { return a + b; }
                          : i.take("min") ? +[](i64 a, i64 b) { return std::min(a, b); }
                          : i.take("max") ? +[](i64 a, i64 b) { return std::max(a, b); }
                          : i.take("and") ? +[](i64 a, i64 b) { return a & b; }
                          : i.take("or")  ? +[](i64 a, i64 b) { return a | b; }
                                          : +[](i64 a, i64 b) { return a ^ b; };
  i.ignore({"xor"});
  return [=, members = with_members(i), to = i.reg(0), a = i.reg(1)](Warp& w) {
    w.set(to, [&](int lane) {
      i64 result = type.extend(w[a][lane]);
      w.each_active([&](int other) {
        if (other == lane || !(w[members][lane] >> other & 1)) return;
        result = combine(result, type.extend(w[a][other]));
      });
      return result;
    });
  };
}

OPCODE(elect) {
  with_members(i);
  return [to = i.operands[0].registers](Warp& w) {
    const int leader = std::countr_zero(w.active);
    w.set(to.at(0), [&](int) { return leader; });
    w.set(to.at(1), [&](int lane) { return lane == leader; });
  };
}

}  // namespace ptx
