// PTX's types, and what a register's bits mean under each.
#pragma once

#include <array>
#include <bit>
#include <cstdint>

namespace ptx {

using u32 = uint32_t;
using u64 = uint64_t;
using i64 = int64_t;

constexpr int kLanes = 32;
constexpr u32 kAllLanes = ~0u;
using Lanes = std::array<u64, kLanes>;  // a register. Bits above its width may hold anything
using Reals = std::array<double, kLanes>;

// What unset memory and registers hold: NaN in every float type.
constexpr u64 kUnset = 0x7ff57ff57ff57ff5;

constexpr u64 low_bits(int count) { return count >= 64 ? ~0ull : (1ull << count) - 1; }

struct Type {
  enum Kind { kUnsigned, kSigned, kFloat, kBFloat, kTf32 } kind;
  int bits;       // 1 for a predicate
  int count = 1;  // 2 for f16x2 and its like

  bool real() const { return kind >= kFloat; }
  bool is_signed() const { return kind == kSigned; }
  int bytes() const { return bits * count / 8; }

  u64 extend(u64 x) const {
    const u64 sign = u64(is_signed()) << (bits - 1);
    return ((x & low_bits(bits * count)) ^ sign) - sign;
  }
};

// Element `part` of each lane. Doubles hold every type's values exactly.
Reals decode(const Lanes& x, Type type, int part = 0);

// Rounds as the host's rounding mode says, and adds element `part` to lanes that start as zero.
void encode(const Reals& x, Type type, int part, Lanes& out);

}  // namespace ptx
