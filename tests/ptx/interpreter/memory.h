// Every access of memory, with its checks. Addresses are generic.
#pragma once

#include "machine.h"

namespace ptx {

void load(Warp& w, const Stamp& by, u64 address, void* to, u32 bytes);
void store(Warp& w, const Stamp& by, u64 address, const void* from, u32 bytes);

// Between the two, any access of the destination is a fault.
void begin_copy(Warp& w, const Copy& copy);
void finish_copy(Warp& w, const Copy& copy, int as_warp);

// Fills `copy` from global memory. The source is aligned to the whole size, even where only its
// first `given` bytes are read.
void read_source(Warp& w, Copy& copy, u64 source, u32 given);

// The forms of `cp` that are in opcodes/mbarrier.cpp.
Step arrive_after_copies(Instruction& i);
Step copy_tensor(Instruction& i);

// wgmma's read of 16 bytes. Between the two, a write to them is a fault.
void begin_async_load(Warp& w, u32 address, void* to);
void finish_async_loads(Warp& w, const Products::Reads& reads);

// The address that an operand gives in each lane, in the instruction's state space.
class Address {
 public:
  Address(Instruction& i, int operand);
  Address(const Instruction& i, int operand, bool shared)
      : reg_(i.reg(operand)), offset_(i.operands.at(operand).offset), shared_(shared) {}

  u64 operator()(const Warp& w, int lane) const {
    const u64 address = w[reg_][lane] + offset_;
    return shared_ ? kSharedWindow + u32(address) : address;
  }

 private:
  int reg_;
  i64 offset_;
  bool shared_;
};

}  // namespace ptx
