// The tensor cores' instructions for one warp: mma, wmma, ldmatrix and stmatrix.
#include <cmath>

#include "../memory.h"
#include "fragments.h"

namespace ptx {
namespace {

// Calls use(register, part, row, k, parts) for each value that lane 0 holds of an operand. Those
// of lane 4g + t lie g rows further down, and t * parts further along k.
template <class Use>
void each_element(std::span<const int> registers, Type type, int rows, Use use) {
  const int parts = type.bits == 16 ? 2 : 1, down = rows / 8;
  for (int at = 0; at < int(registers.size()); ++at) {
    for (int part = 0; part < parts; ++part) {
      use(registers[at], part, at % down * 8, at / down * 4 * parts + part, parts);
    }
  }
}

int accumulator_row(int at, int lane) { return lane / 4 + at / 2 % 2 * 8; }
int accumulator_column(int at, int lane) { return at / 4 * 8 + lane % 4 * 2 + at % 2; }

// The tensor cores cut a float32 sum off, where other instructions round it.
double truncated(double x) { return std::bit_cast<double>(std::bit_cast<u64>(x) & ~low_bits(29)); }

Stamp in_step(const Warp& w, int lane) {
  Stamp by = w.stamp(lane);
  by.whole_warp = true;
  return by;
}

Step move_matrices(Instruction& i, bool loads) {
  const Shape shape = take_shape(i);
  if (shape.rows != 8 || i.types.at(0).bits != 16) fail("this shape");
  i.ignore({"x1", "x2", "x4"});
  const Address address(i, loads);
  return [=, registers = i.operands.at(!loads).registers, transposes = i.take("trans")](Warp& w) {
    begin_product(w, shape);
    Lanes rows;  // read first: the address's register may be among the results
    for (int lane = 0; lane < kLanes; ++lane) rows[lane] = address(w, lane);
    for (size_t at = 0; at < registers.size(); ++at) {
      uint16_t m[8][8];
      const auto element = [&](int lane, int part) -> uint16_t& {
        return transposes ? m[lane % 4 * 2 + part][lane / 4] : m[lane / 4][lane % 4 * 2 + part];
      };
      for (int lane = 0; !loads && lane < kLanes; ++lane) {
        element(lane, 0) = w[registers[at]][lane], element(lane, 1) = w[registers[at]][lane] >> 16;
      }
      for (int row = 0, lane = 8 * at; row < 8; ++row, ++lane) {
        loads ? load(w, in_step(w, lane), rows[lane], m[row], 16)
              : store(w, in_step(w, lane), rows[lane], m[row], 16);
      }
      if (loads)
        w.set(registers[at], [&](int l) { return element(l, 0) | u32(element(l, 1)) << 16; });
    }
  };
}

// wmma's fragments are opaque. Here they are those of two m16n8k16.
Step move_fragment(Instruction& i, bool loads) {
  const bool is_b = i.take("b"), is_operand = is_b || i.take("a");
  const bool by_rows = i.take("row") != is_b;  // B's fragment is its transpose's
  i.ignore({"c", "d", "col"});
  const int bytes = i.types.at(0).bytes();
  if (bytes != (is_operand ? 2 : 4) || i.operands.size() != 3) fail("this fragment");
  const Address address(i, loads);
  return [=, registers = i.operands[!loads].registers, stride = i.reg(2)](Warp& w) {
    const u64 start = address(w, 0), pitch = u32(w[stride][0]);
    if (start % 32 || pitch * bytes % 16) fail("alignment: a fragment's start or stride");
    for (int at = 0; at < (is_operand ? 4 : 8); ++at) {
      for (int lane = 0; lane < kLanes; ++lane) {
        char* value = reinterpret_cast<char*>(&w.registers[registers.at(at)][lane]);
        for (int part = 0; part < 4 / bytes; ++part, value += bytes) {
          const int element = is_operand ? 2 * at + part : at;
          const int row = accumulator_row(element, lane),
                    column = accumulator_column(element, lane);
          const u64 place = start + bytes * (by_rows ? row * pitch + column : column * pitch + row);
          loads ? load(w, in_step(w, lane), place, value, bytes)
                : store(w, in_step(w, lane), place, value, bytes);
        }
      }
    }
  };
}

}  // namespace

Shape take_shape(Instruction& i) {
  i.members = kOnes;
  i.ignore({"sync", "aligned"});
  for (const std::string& word : i.modifiers) {
    Shape shape{};
    if (std::sscanf(word.c_str(), "m%dn%dk%d", &shape.rows, &shape.columns, &shape.depth) < 2)
      continue;
    if (shape.depth > 16) fail("this shape");
    i.take(std::string(word));
    return shape;
  }
  fail("no shape");
}

Product& begin_product(const Warp& w, Shape shape) {
  if (w.active != kAllLanes) fail("deadlock: only lanes %08x run it", w.active);
  static Product product;
  product.rows = std::min(shape.rows, 16), product.columns = shape.columns;
  product.depth = shape.depth;
  return product;
}

void Product::read_a(const Warp& w, std::span<const int> registers, Type type) {
  each_element(registers, type, rows, [&](int reg, int part, int row, int k, int parts) {
    const Reals x = decode(w[reg], type, part);
    for (int lane = 0; lane < kLanes; ++lane) a[row + lane / 4][k + lane % 4 * parts] = x[lane];
  });
}

void Product::read_b(const Warp& w, std::span<const int> registers, Type type) {
  each_element(registers, type, columns, [&](int reg, int part, int column, int k, int parts) {
    const Reals x = decode(w[reg], type, part);
    for (int lane = 0; lane < kLanes; ++lane) b[k + lane % 4 * parts][column + lane / 4] = x[lane];
  });
}

void Product::read_c(const Warp& w, std::span<const int> registers, Type type) {
  for (size_t at = 0; at < registers.size(); ++at) {
    const Reals x = decode(w[registers[at]], type);
    for (int l = 0; l < kLanes; ++l) c[accumulator_row(at, l)][accumulator_column(at, l)] = x[l];
  }
}

void Product::add_up() {
  for (int row = 0; row < rows; ++row) {
    for (int first = 0; first < columns; first += 8) {
      double sums[8] = {};
      for (int k = 0; k < depth; ++k) {
#pragma omp simd
        for (int j = 0; j < 8; ++j) sums[j] += a[row][k] * b[k][first + j];
      }
      for (int j = 0; j < 8; ++j) c[row][first + j] += sums[j];
    }
  }
}

void Product::write_c(Warp& w, std::span<const int> registers, Type type) const {
  for (size_t at = 0; at < registers.size(); ++at) {
    Reals x;
    for (int l = 0; l < kLanes; ++l) x[l] = c[accumulator_row(at, l)][accumulator_column(at, l)];
    for (double& value : x) value = type.bits == 32 ? truncated(value) : value;
    Lanes bits{};
    encode(x, type, 0, bits);
    w.assign(registers[at], bits);
  }
}

OPCODE(mma) {
  const Shape shape = take_shape(i);
  const Type sum = i.types.at(0), operand = i.types.at(1);
  if (!i.take("row") || !i.take("col") || !operand.real() || sum.bits < 32) fail("this product");
  i.ignore({"rn"});
  return [=, o = i.operands](Warp& w) {
    Product& product = begin_product(w, shape);
    product.read_a(w, o[1].registers, operand);
    product.read_b(w, o[2].registers, operand);
    product.read_c(w, o[3].registers, sum);
    product.add_up();
    product.write_c(w, o[0].registers, sum);
  };
}

OPCODE(wmma) {
  const Shape shape = take_shape(i);
  if (shape.rows != 16 || shape.columns != 16 || shape.depth != 16) fail("this shape");
  if (i.take("load")) return move_fragment(i, true);
  if (i.take("store")) return move_fragment(i, false);
  i.ignore({"mma", "row", "col"});
  const Type sum = i.types.at(0),
             operand = i.types.size() > 2 ? i.types[1] : Type{Type::kFloat, 16};
  if (sum.bits != 32) fail("this product");
  return [=, o = i.operands](Warp& w) {
    Product& product = begin_product(w, shape);
    product.read_a(w, std::span(o[1].registers).first(4), operand);
    product.read_b(w, std::span(o[2].registers).first(4), operand);
    product.read_c(w, o[3].registers, sum);
    product.add_up();
    product.write_c(w, o[0].registers, sum);
  };
}

OPCODE(ldmatrix) { return move_matrices(i, true); }
OPCODE(stmatrix) { return move_matrices(i, false); }

}  // namespace ptx
