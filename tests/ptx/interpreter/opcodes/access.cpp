// Loads, stores, atomics, fences and asynchronous copies.
#include <algorithm>
#include <cstring>

#include "../memory.h"

namespace ptx {
namespace {

// How an access takes part in the memory model.
struct Order {
  bool strong, acquires, releases;

  explicit Order(Instruction& i, bool atomic = false) {
    const bool both = i.take("acq_rel"), within_block = i.take("cta");
    acquires = i.take("acquire") || both, releases = i.take("release") || both;
    strong = i.take("volatile") || i.take("relaxed") || acquires || releases || atomic;
    if (within_block) acquires = releases = false;
    i.ignore({"gpu", "sys", "weak", "nc", "ca", "cg", "cs", "cv", "lu", "wb", "wt", "L1", "L2"});
    i.ignore({"v2", "v4", "v8"});
  }

  Stamp stamp(const Warp& w, int lane) const {
    Stamp by = w.stamp(lane);
    by.strong = strong;
    return by;
  }

  void after_read(Warp& w, int lane, u64 address) const {
    if (!strong || address >= kSharedWindow) return;
    if (acquires) {
      w.block->acquired.emplace_back(address, w.stamp(lane));
    } else {
      w.atomics.push_back(address);
    }
  }

  void after_write(Warp& w, int lane, u64 address) const {
    if (!strong || address >= kSharedWindow) return;
    const Release release = releases ? Release{w.stamp(lane), w.known} : w.last_fence;
    if (release.stamp) w.block->launch.releases[{address, w.block->id}].push_back(release);
    ++w.block->now;
  }
};

using Update = std::function<u64(u64 old, u64 b, u64 c)>;

Update update_of(Instruction& i) {
  const Type type = i.types.at(0);
  if (type.real()) {
    if (!i.take("add") || type.count > 1) fail("this atomic");
    return [=](u64 old, u64 b, u64) {
      Lanes sum{};
      const Reals terms = decode({old, b}, type);
      encode({terms[0] + terms[1]}, type, 0, sum);
      return sum[0];
    };
  }
  const auto less = [=](u64 a, u64 b) { return type.is_signed() ? i64(a) < i64(b) : a < b; };
  if (i.take("add")) return [](u64 old, u64 b, u64) { return old + b; };
  if (i.take("inc")) return [](u64 old, u64 b, u64) { return old >= b ? 0 : old + 1; };
  if (i.take("min")) return [=](u64 old, u64 b, u64) { return less(b, old) ? b : old; };
  if (i.take("max")) return [=](u64 old, u64 b, u64) { return less(old, b) ? b : old; };
  if (i.take("and")) return [](u64 old, u64 b, u64) { return old & b; };
  if (i.take("or")) return [](u64 old, u64 b, u64) { return old | b; };
  if (i.take("xor")) return [](u64 old, u64 b, u64) { return old ^ b; };
  if (i.take("exch")) return [](u64, u64 b, u64) { return b; };
  if (i.take("cas")) return [](u64 old, u64 b, u64 c) { return old == b ? c : old; };
  fail("this atomic");
}

Step atomic(Instruction& i, bool returns) {
  const Address address(i, returns);
  const Order order(i, true);
  const Update update = update_of(i);
  const Type type = i.types[0];
  return [=, to = i.reg(0), b = i.reg(returns + 1), c = i.reg(returns + 2)](Warp& w) {
    w.each_active([&](int lane) {
      const u64 at = address(w, lane);
      u64 old = 0;
      load(w, order.stamp(w, lane), at, &old, type.bytes());
      const u64 value = update(type.extend(old), type.extend(w[b][lane]), w[c][lane]);
      store(w, order.stamp(w, lane), at, &value, type.bytes());
      order.after_write(w, lane, at);
      if (!returns) return;
      order.after_read(w, lane, at);
      w.registers[to][lane] = old;
    });
  };
}

void commit_copies(Warp& w) {
  w.each_active([&](int lane) { ++w.copy_groups[lane]; });
}

void wait_for_copies(Warp& w, u32 pending) {
  std::erase_if(w.copies, [&](const Copy& copy) {
    const bool due = (w.active >> copy.lane & 1) && copy.group + pending < w.copy_groups[copy.lane];
    if (due) finish_copy(w, copy, w.id);
    return due;
  });
}

}  // namespace

OPCODE(ld) {
  const Address address(i, 1);
  const Order order(i);
  const Type type = i.types.at(0);
  return [=, to = i.operands[0].registers](Warp& w) {
    w.each_active([&](int lane) {
      const u64 at = address(w, lane);
      char data[32 + sizeof(u64)];
      load(w, order.stamp(w, lane), at, data, to.size() * type.bytes());
      order.after_read(w, lane, at);
      for (size_t part = 0; part < to.size(); ++part) {
        u64 value;
        std::memcpy(&value, data + part * type.bytes(), sizeof value);
        w.registers[to[part]][lane] = type.extend(value);
      }
    });
  };
}

OPCODE(st) {
  const Address address(i, 0);
  const Order order(i);
  return [=, bytes = i.types.at(0).bytes(), from = i.operands.at(1).registers](Warp& w) {
    w.each_active([&](int lane) {
      char data[32 + sizeof(u64)];
      for (size_t part = 0; part < from.size(); ++part) {
        std::memcpy(data + part * bytes, &w[from[part]][lane], sizeof(u64));
      }
      store(w, order.stamp(w, lane), address(w, lane), data, from.size() * bytes);
      order.after_write(w, lane, address(w, lane));
    });
  };
}

OPCODE(atom) { return atomic(i, true); }
OPCODE(red) { return atomic(i, false); }

OPCODE(cvta) {
  const bool from_generic = i.take("to"), shared = i.take("shared");
  i.ignore({"global", "const", "local", "param"});
  const u64 window = shared && !from_generic ? kSharedWindow : 0;
  return [=, d = i.reg(0), a = i.reg(1)](Warp& w) {
    w.set(d, [&](int lane) { return shared ? window + u32(w[a][lane]) : w[a][lane]; });
  };
}

OPCODE(fence) {
  if (i.take("proxy")) {
    i.ignore({"async", "shared"});
    return [](Warp& w) { w.block->proxy_fences[w.id] = ++w.block->now; };
  }
  i.ignore({"sc", "acq_rel", "gl", "gpu", "sys"});
  if (i.take("cta")) return [](Warp&) {};
  return [](Warp& w) {
    Stamp by = w.stamp(std::countr_zero(w.active));
    by.whole_warp = w.active == w.live;
    if (by.whole_warp) w.synchronise_lanes();
    w.last_fence = {by, w.known};
    for (const u64 address : w.atomics) w.block->acquired.emplace_back(address, by);
    w.atomics.clear();
    ++w.block->now;
  };
}

OPCODE(membar) { return decode_fence(i); }

OPCODE(prefetch) {
  i.ignore({"global", "L1", "L2"});
  return [](Warp&) {};
}

// Cache policies change nothing here.
OPCODE(createpolicy) {
  i.ignore({"fractional", "L2"});
  return [to = i.reg(0)](Warp& w) { w.set(to, [](int) { return 0; }); };
}

OPCODE(cp) {
  if (!i.take("async")) fail("this kind of copy");
  if (i.take("bulk")) return copy_tensor(i);
  if (i.take("mbarrier")) return arrive_after_copies(i);
  if (i.take("commit_group")) return commit_copies;
  if (i.take("wait_all")) return [](Warp& w) { commit_copies(w), wait_for_copies(w, 0); };
  if (i.take("wait_group")) return [n = i.reg(0)](Warp& w) { wait_for_copies(w, w[n][0]); };
  i.ignore({"ca", "cg", "shared", "global", "L2"});
  const Address to(i, 0, true), from(i, 1, false);
  const Operand last = i.operands.at(i.operands.size() > 3 ? 3 : 2);  // bytes to read, or "none"
  return [=, size = i.reg(2)](Warp& w) {
    w.each_active([&](int lane) {
      Copy copy{lane, w.copy_groups[lane], u32(to(w, lane)), u32(w[size][lane]), {}};
      const u32 given = w[last.registers[0]][lane];
      const bool reads_none = (given & 1) != last.negated;
      read_source(w, copy, from(w, lane), !last.predicate ? given : reads_none ? 0 : copy.bytes);
      begin_copy(w, copy);
      w.copies.push_back(copy);
    });
  };
}

}  // namespace ptx
