// Opcodes for both integers and floats.
#include "arithmetic.h"

#include <cmath>

#include "approximate.h"

namespace ptx {
namespace {

bool is_real(const Instruction& i) { return i.types.at(0).real(); }

Step multiply_add(Instruction& i) {
  const Type type = i.types.at(0);
  if (!i.take("hi")) {
    i.ignore({"lo", "wide"});
    return on_integers(i, [](u64 a, u64 b, u64 c, u64) { return a * b + c; });
  }
  return on_integers(i, [type](u64 a, u64 b, u64 c, u64) {
    using Wide = unsigned __int128;
    const Wide product = type.is_signed() ? Wide(i64(a)) * Wide(i64(b)) : Wide(a) * b;
    return u64(product >> type.bits) + c;
  });
}

// Division by zero gives an unspecified value, and no fault.
Step divide(Instruction& i, bool remainder) {
  return on_integers(i, [=, is_signed = i.types.at(0).is_signed()](u64 a, u64 b, u64, u64) {
    if (b == 0) return kUnset;
    const u64 quotient = !is_signed ? a / b : i64(b) == -1 ? -a : u64(i64(a) / i64(b));
    return remainder ? a - quotient * b : quotient;
  });
}

Step extreme(Instruction& i, bool greatest) {
  if (i.operands.size() != 3) fail("three operands");
  if (is_real(i)) {
    return on_reals(i, [=, keeps_nan = i.take("NaN")](double a, double b, double) {
      if (a != a || b != b) return keeps_nan ? a + b : a != a ? b : a;
      return (a < b || (a == b && std::signbit(a))) == greatest ? b : a;
    });
  }
  const bool relu = i.take("relu"), is_signed = i.types[0].is_signed();
  return on_integers(i, [=](u64 a, u64 b, u64, u64) {
    const u64 chosen = (is_signed ? i64(a) < i64(b) : a < b) == greatest ? b : a;
    return relu && i64(chosen) < 0 ? 0 : chosen;
  });
}

}  // namespace

OPCODE(add) {
  if (is_real(i)) return on_reals(i, [](double a, double b, double) { return a + b; });
  return on_integers(i, [](u64 a, u64 b, u64, u64) { return a + b; });
}

OPCODE(sub) {
  if (is_real(i)) return on_reals(i, [](double a, double b, double) { return a - b; });
  return on_integers(i, [](u64 a, u64 b, u64, u64) { return a - b; });
}

OPCODE(mul) {
  if (is_real(i)) return on_reals(i, [](double a, double b, double) { return a * b; });
  return multiply_add(i);
}

OPCODE(fma) {
  return on_reals(i, [](double a, double b, double c) { return std::fma(a, b, c); });
}

OPCODE(mad) { return is_real(i) ? decode_fma(i) : multiply_add(i); }

OPCODE(div) {
  if (!is_real(i)) return divide(i, false);
  const double error = i.take("full") || i.take("approx") ? 0x1p-23 : 0;
  return on_reals(i, [=](double a, double b, double) { return roughly(a / b, error); });
}

OPCODE(rem) { return divide(i, true); }

OPCODE(neg) {
  if (is_real(i)) return on_reals(i, [](double a, double, double) { return -a; });
  return on_integers(i, [](u64 a, u64, u64, u64) { return -a; });
}

OPCODE(abs) {
  if (is_real(i)) return on_reals(i, [](double a, double, double) { return std::fabs(a); });
  return on_integers(i, [](u64 a, u64, u64, u64) { return i64(a) < 0 ? -a : a; });
}

OPCODE(min) { return extreme(i, false); }
OPCODE(max) { return extreme(i, true); }

OPCODE(setp) {
  enum { kLess = 1, kEqual = 2, kMore = 4, kUnordered = 8 };
  static const std::map<std::string, int> comparisons = {
      {"eq", kEqual}, {"ne", kLess | kMore},  {"lt", kLess},       {"le", kLess | kEqual},
      {"gt", kMore},  {"ge", kMore | kEqual}, {"lo", kLess},       {"ls", kLess | kEqual},
      {"hi", kMore},  {"hs", kMore | kEqual}, {"nan", kUnordered}, {"num", kLess | kEqual | kMore}};
  int wanted = 0;
  for (const auto& [name, outcomes] : comparisons) {
    if (i.take(name)) wanted = outcomes;
    if (i.take(name + "u")) wanted = outcomes | kUnordered;
  }
  const Type type = i.types.at(0);
  if (type.count > 1) fail("this type");
  const bool with_or = i.take("or"), with_xor = i.take("xor");
  const Operand other = with_or || with_xor || i.take("and") ? i.operands.at(3) : Operand{{kOnes}};
  const Rounding rounding(i, type);

  return [=, to = i.operands[0].registers, a = i.reg(1), b = i.reg(2)](Warp& w) {
    u32 holds = 0;
    const auto compare = [&](auto x, auto y, int lane) {
      const int outcome = x < y ? kLess : x == y ? kEqual : x > y ? kMore : kUnordered;
      holds |= u32((outcome & wanted) != 0) << lane;
    };
    if (type.real()) {
      const Reals x = rounding.read(w[a], type), y = rounding.read(w[b], type);
      for (int l = 0; l < kLanes; ++l) compare(x[l], y[l], l);
    } else {
      const u64 bias = u64(type.is_signed()) << 63;
      for (int l = 0; l < kLanes; ++l) {
        compare(type.extend(w[a][l]) ^ bias, type.extend(w[b][l]) ^ bias, l);
      }
    }
    const u32 with = w.lanes_where(other);
    for (const int reg : to) {
      const u64 result = with_or ? holds | with : with_xor ? holds ^ with : holds & with;
      w.set(reg, [&](int lane) { return result >> lane & 1; });
      holds = ~holds;
    }
  };
}

}  // namespace ptx
