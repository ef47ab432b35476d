#include "numbers.h"

#include <algorithm>
#include <cmath>

namespace ptx {
namespace {

float as_float(u32 bits) { return std::bit_cast<float>(bits); }
u32 bits_of(float x) { return std::bit_cast<u32>(x); }

float from_half(u32 h) {
  const u32 magnitude = (h & 0x7fff) << 13;
  const u32 finite = bits_of(as_float(magnitude) * 0x1p112f);
  return as_float((h & 0x8000) << 16 | ((h & 0x7c00) == 0x7c00 ? magnitude | 0x7f800000 : finite));
}

// A 16-bit float with `fraction` bits after the point.
u64 to_half(double x, int fraction) {
  if (x != x) return 0x7fff;
  const int bias = (1 << (14 - fraction)) - 1;
  const int exponent = std::clamp(std::ilogb(x), 1 - bias, bias + 1);
  const double units = std::fabs(std::nearbyint(std::ldexp(x, fraction - exponent)));
  const double infinity = (2 * bias + 1) << fraction;
  const double magnitude = std::min(((exponent + bias - 1) << fraction) + units, infinity);
  return u64(std::signbit(x)) << 15 | u64(magnitude);
}

}  // namespace

Reals decode(const Lanes& x, Type type, int part) {
  Reals out;
  const auto each = [&, shift = part * type.bits](auto value) {
    for (int lane = 0; lane < kLanes; ++lane) out[lane] = value(x[lane] >> shift);
  };
  if (type.kind == Type::kBFloat) {
    each([](u32 bits) { return as_float(bits << 16); });
  } else if (type.kind == Type::kTf32) {
    each([](u32 bits) { return as_float(bits & ~0x1fffu); });
  } else if (type.bits == 16) {
    each([](u32 bits) { return from_half(bits); });
  } else if (type.bits == 32) {
    each([](u32 bits) { return as_float(bits); });
  } else {
    each([](u64 bits) { return std::bit_cast<double>(bits); });
  }
  return out;
}

void encode(const Reals& x, Type type, int part, Lanes& out) {
  const auto each = [&, shift = part * type.bits](auto bits) {
    for (int lane = 0; lane < kLanes; ++lane) out[lane] |= u64(bits(x[lane])) << shift;
  };
  if (type.bits == 16) {
    each([&](double value) { return to_half(value, type.kind == Type::kBFloat ? 7 : 10); });
  } else if (type.bits == 32) {
    each([](float value) { return value != value ? 0x7fffffff : bits_of(value); });
  } else {
    each([](double value) { return std::bit_cast<u64>(value); });
  }
}

}  // namespace ptx
