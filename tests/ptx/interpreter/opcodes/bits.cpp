// Opcodes that move and combine bits.
#include <algorithm>

#include "arithmetic.h"

namespace ptx {

OPCODE(mov) {
  const std::vector<int> to = i.operands.at(0).registers, from = i.operands.at(1).registers;
  if (to.size() == from.size()) {
    if (to.size() > 1) fail("a move of vectors");
    return [d = to[0], a = from[0]](Warp& w) { w.assign(d, w[a]); };
  }
  const int bits = i.types.at(0).bits / int(to.size() * from.size());
  return [=](Warp& w) {
    Lanes whole = to.size() > 1 ? w[from[0]] : Lanes{};
    for (size_t part = 0; to.size() == 1 && part < from.size(); ++part) {
      for (int l = 0; l < kLanes; ++l)
        whole[l] |= (w[from[part]][l] & low_bits(bits)) << part * bits;
    }
    for (size_t part = 0; part < to.size(); ++part) {
      w.set(to[part], [&](int lane) { return whole[lane] >> part * bits; });
    }
  };
}

OPCODE(selp) {
  return [d = i.reg(0), a = i.reg(1), b = i.reg(2), c = i.reg(3)](Warp& w) {
    w.set(d, [&](int l) { return w[b][l] ^ ((w[a][l] ^ w[b][l]) & -(w[c][l] & 1)); });
  };
}

OPCODE(and) {
  return on_integers(i, [](u64 a, u64 b, u64, u64) { return a & b; });
}

OPCODE(or) {
  return on_integers(i, [](u64 a, u64 b, u64, u64) { return a | b; });
}

OPCODE(xor) {
  return on_integers(i, [](u64 a, u64 b, u64, u64) { return a ^ b; });
}

OPCODE(not) {
  return on_integers(i, [](u64 a, u64, u64, u64) { return ~a; });
}

OPCODE(lop3) {
  return on_integers(i, [](u64 a, u64 b, u64 c, u64 table) {
    u64 result = 0;
    for (int row = 0; row < 8; ++row) {
      if (table >> row & 1) result |= (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
    }
    return result;
  });
}

OPCODE(shl) {
  return on_integers(i, [](u64 a, u32 by, u64, u64) { return by < 64 ? a << by : 0; });
}

OPCODE(shr) {
  if (i.types.at(0).is_signed()) {
    return on_integers(i, [](i64 a, u32 by, u64, u64) { return a >> std::min(by, 63u); });
  }
  return on_integers(i, [](u64 a, u32 by, u64, u64) { return by < 64 ? a >> by : 0; });
}

OPCODE(shf) {
  const bool left = i.take("l"), clamps = i.take("clamp");
  i.ignore({"r", "wrap"});
  return on_integers(i, [=](u64 low, u64 high, u32 by, u64) {
    by = clamps ? std::min(by, 32u) : by % 32;
    return (high << 32 | low) >> (left ? 32 - by : by);
  });
}

OPCODE(bfe) {
  return on_integers(i, [type = i.types.at(0)](u64 a, uint8_t first, uint8_t count, u64) -> u64 {
    const int by = std::min<int>(first, 63);
    const u64 shifted = type.is_signed() ? i64(a) >> by : first < 64 ? a >> by : 0;
    return count ? Type{type.kind, std::min<int>(count, 64)}.extend(shifted) : 0;
  });
}

OPCODE(bfi) {
  return on_integers(i, [](u64 field, u64 into, uint8_t first, uint8_t count) {
    if (first >= 64) return into;
    const u64 mask = low_bits(count) << first;
    return (into & ~mask) | (field << first & mask);
  });
}

OPCODE(prmt) {
  return on_integers(i, [](u64 low, u64 high, u64 choices, u64) {
    u64 result = 0;
    for (int at = 0; at < 4; ++at, choices >>= 4) {
      const uint8_t byte = (high << 32 | low) >> 8 * (choices & 7);
      result |= u64(choices & 8 ? (byte >> 7) * 0xff : byte) << 8 * at;
    }
    return result;
  });
}

OPCODE(popc) {
  return on_integers(i, [](u64 a, u64, u64, u64) { return std::popcount(a); });
}

OPCODE(clz) {
  const int bits = i.types.at(0).bits;
  return on_integers(i, [=](u64 a, u64, u64, u64) { return bits - int(std::bit_width(a)); });
}

OPCODE(bfind) {
  const Type type = i.types.at(0);
  return on_integers(i, [=, as_shift = i.take("shiftamt")](u64 a, u64, u64, u64) {
    const int width = std::bit_width(type.is_signed() && i64(a) < 0 ? ~a : a);
    return as_shift && width ? type.bits - width : width - 1;
  });
}

OPCODE(brev) {
  return on_integers(i, [bits = i.types.at(0).bits](u64 a, u64, u64, u64) {
    u64 result = 0;
    for (int bit = 0; bit < bits; ++bit) result = result << 1 | (a >> bit & 1);
    return result;
  });
}

}  // namespace ptx
