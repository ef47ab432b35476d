// Rounding, conversions, and the opcodes for floats alone.
#include <algorithm>
#include <cfenv>
#include <cfloat>

#include "approximate.h"
#include "arithmetic.h"

namespace ptx {
namespace {

void flush_subnormals(Reals& x) {
  for (double& value : x) value = std::fabs(value) < FLT_MIN ? std::copysign(0.0, value) : value;
}

Step special_function(Instruction& i, double (*f)(double), double relative, double absolute = 0) {
  const bool rough = i.take("approx");
  if (rough && i.types.at(0).bits == 64 && i.take("ftz")) {  // gives the upper word only
    return on_reals(i, [=](double a, double, double) {
      return std::bit_cast<double>(std::bit_cast<u64>(f(a)) & ~low_bits(32));
    });
  }
  if (!rough || i.types[0].bits == 64) relative = absolute = 0;
  return on_reals(i, [=](double a, double, double) { return roughly(f(a), relative, absolute); });
}

u64 saturated(long double x, Type type) {
  const long double most = low_bits(type.bits - type.is_signed());
  x = x != x ? 0 : std::clamp(x, type.is_signed() ? -most - 1 : 0, most);
  return x < 0 ? u64(i64(x)) : u64(x);
}

long double integer_value(u64 x, Type type) {
  return type.is_signed() ? (long double)i64(type.extend(x)) : type.extend(x);
}

Step convert_integer(Instruction& i, Type to, Type from) {
  const int d = i.reg(0), a = i.reg(1);
  if (to.real()) {
    const Rounding rounding(i, to);
    return rounding.applied_to([=](Warp& w) {
      Reals x;
      Lanes out{};
      for (int l = 0; l < kLanes; ++l) x[l] = integer_value(w[a][l], from);
      rounding.write(x, 0, out);
      w.assign(d, out);
    });
  }
  if (i.take("sat")) {
    return [=](Warp& w) {
      w.set(d, [&](int l) { return saturated(integer_value(w[a][l], from), to); });
    };
  }
  return [=](Warp& w) { w.set(d, [&](int l) { return to.extend(from.extend(w[a][l])); }); };
}

Step convert_to_tf32(Instruction& i) {
  if (!i.take("rna")) fail("this rounding");
  return [d = i.reg(0), a = i.reg(1)](Warp& w) {
    w.set(d, [&](int lane) {
      const u32 x = w[a][lane];
      return std::isfinite(std::bit_cast<float>(x)) ? (x + 0x1000) & ~0x1fffu : x;
    });
  };
}

}  // namespace

Rounding::Rounding(Instruction& i, Type type)
    : type_(type),
      mode_(i.take("rz")   ? FE_TOWARDZERO
            : i.take("rm") ? FE_DOWNWARD
            : i.take("rp") ? FE_UPWARD
                           : FE_TONEAREST),
      flush_(i.take("ftz")),
      saturate_(i.take("sat")),
      relu_(i.take("relu")),
      finite_(type.bits == 16 && i.take("satfinite")) {
  i.ignore({"rn"});
}

Reals Rounding::read(const Lanes& x, Type type, int part) const {
  Reals values = decode(x, type, part);
  if (flush_ && type.bits == 32) flush_subnormals(values);
  return values;
}

void Rounding::write(Reals x, int part, Lanes& out) const {
  if (flush_ && type_.bits == 32) flush_subnormals(x);
  if (saturate_ || relu_ || finite_) {
    const double largest = type_.kind == Type::kBFloat ? 0x1.fep127 : 65504;
    for (double& value : x) {
      if (saturate_) value = value > 0 ? std::min(value, 1.0) : 0;
      if (relu_ && value < 0) value = 0;
      if (finite_) value = std::clamp(value, -largest, largest);
    }
  }
  encode(x, type_, part, out);
}

Step Rounding::applied_to(Step step) const {
  if (mode_ == FE_TONEAREST) return step;
  return [step, mode = mode_](Warp& w) {
    std::fesetround(mode);
    step(w);
    std::fesetround(FE_TONEAREST);
  };
}

Step on_all_reals(Instruction& i, std::function<void(Reals&, const Reals&, const Reals&)> compute) {
  const Type type = i.types.at(0);
  if (i.types.size() > 1) fail("mixed precision");
  const Rounding rounding(i, type);
  return rounding.applied_to([=, d = i.reg(0), a = i.reg(1), b = i.reg(2), c = i.reg(3)](Warp& w) {
    Lanes out{};
    for (int part = 0; part < type.count; ++part) {
      const auto read = [&](int r) {
        return r == kZero ? Reals{} : rounding.read(w[r], type, part);
      };
      Reals x = read(a);
      compute(x, read(b), read(c));
      rounding.write(x, part, out);
    }
    w.assign(d, out);
  });
}

OPCODE(cvt) {
  const Type to = i.types.at(0), from = i.types.at(1);
  if (!from.real()) return convert_integer(i, to, from);
  if (to.kind == Type::kTf32) return convert_to_tf32(i);
  using Round = double (*)(double);
  const Round whole = i.take("rzi")   ? Round(std::trunc)
                      : i.take("rni") ? Round(std::nearbyint)
                      : i.take("rmi") ? Round(std::floor)
                      : i.take("rpi") ? Round(std::ceil)
                                      : nullptr;
  const Rounding rounding(i, to);
  const std::array sources{i.reg(to.count), i.reg(1)};  // the first operand is the upper half
  return rounding.applied_to([=, d = i.reg(0)](Warp& w) {
    Lanes out{};
    for (int part = 0; part < to.count; ++part) {
      Reals x = rounding.read(w[sources[part]], from);
      if (whole) std::ranges::transform(x, x.begin(), whole);
      if (to.real()) {
        rounding.write(x, part, out);
      } else {
        for (int lane = 0; lane < kLanes; ++lane) out[lane] = saturated(x[lane], to);
      }
    }
    w.assign(d, out);
  });
}

OPCODE(copysign) {
  return on_reals(i, [](double a, double b, double) { return std::copysign(b, a); });
}

OPCODE(ex2) { return special_function(i, std::exp2, 0x1p-23); }
OPCODE(lg2) { return special_function(i, std::log2, 0x1p-23, 0x1.5p-23); }
OPCODE(sqrt) { return special_function(i, std::sqrt, 0x1p-24); }
OPCODE(tanh) { return special_function(i, std::tanh, 0x1p-11); }

OPCODE(rcp) {
  return special_function(i, [](double x) { return 1 / x; }, 0x1p-24);
}

OPCODE(rsqrt) {
  return special_function(i, [](double x) { return 1 / std::sqrt(x); }, 0x1p-24);
}

}  // namespace ptx
