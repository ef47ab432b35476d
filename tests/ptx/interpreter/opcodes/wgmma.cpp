// Hopper's product for four warps. Each warp makes 16 of its 64 rows.
#include <algorithm>
#include <cstring>

#include "../memory.h"
#include "fragments.h"

namespace ptx {
namespace {

// Where an operand lies in shared memory: "Matrix Descriptor Format" in the PTX manual.
class Descriptor {
 public:
  Descriptor(const Lanes& lanes, bool transposed) : transposed_(transposed) {
    const u64 bits = lanes[0];
    if (std::ranges::count(lanes, bits) != kLanes) fail("race: lanes disagree on a descriptor");
    if (bits >> 49 & 7) fail("unsupported: a descriptor's base offset");
    start_ = (bits & 0x3fff) << 4;
    leading_ = (bits >> 16 & 0x3fff) << 4;
    stride_ = (bits >> 32 & 0x3fff) << 4;
    width_ = bits >> 62 ? 256 >> (bits >> 62) : 16;
  }

  // Calls set(row, k, value) for `rows` rows from `first` on. B's rows are its columns.
  template <class Set>
  void read(Warp& w, Type type, int first, int rows, Set set) const {
    const int in_pack = 16 / type.bytes(), packs = kLanes / in_pack, depth = 2 * in_pack;
    for (int done = 0; done < 2 * rows; done += packs) {
      Lanes bits{};
      int row[8], k[8];
      for (int p = 0; p < packs; ++p) {
        const int pack = done + p;
        row[p] = transposed_ ? pack / depth * in_pack : pack / 2;
        k[p] = transposed_ ? pack % depth : pack % 2 * in_pack;
        char data[16 + sizeof(u64)];
        const u32 at = address(first + row[p], transposed_ ? k[p] : k[p] / in_pack);
        begin_async_load(w, at, data);
        w.products.reads.back().packs.push_back(at);
        for (int e = 0; e < in_pack; ++e) {
          std::memcpy(&bits[p * in_pack + e], data + e * type.bytes(), sizeof(u64));
        }
      }
      const Reals values = decode(bits, type);
      for (int p = 0; p < packs; ++p) {
        for (int e = 0; e < in_pack; ++e) {
          set(row[p] + e * transposed_, k[p] + e * !transposed_, values[p * in_pack + e]);
        }
      }
    }
  }

 private:
  // Of the 16 bytes that start at this row, and at this k or, along a row, at this pack.
  u32 address(u32 row, u32 k) const {
    const bool swizzled = width_ > 16;
    u32 at = start_;
    if (!transposed_) {
      at += row / 8 * stride_ + row % 8 * width_ + k * (swizzled ? 16 : leading_);
    } else {
      const u32 across = swizzled ? leading_ : stride_, along = swizzled ? stride_ : leading_;
      at += 2 * row / width_ * across + 2 * row % width_ + k / 8 * along + k % 8 * width_;
    }
    return at ^ (at >> 7 & (width_ / 16 - 1)) << 4;
  }

  bool transposed_;
  u32 start_, leading_, stride_, width_;  // bytes; the width is the swizzle's
};

void wait_for_products(Warp& w, u32 pending) {
  Products& products = w.products;
  products.done = std::max(products.done + pending, products.committed) - pending;
  for (; !products.reads.empty() && products.reads[0].group <= products.done;) {
    finish_async_loads(w, products.reads[0]);
    products.reads.pop_front();
  }
}

void mark_in_flight(Warp& w, const std::vector<int>& accumulators) {
  Products& products = w.products;
  if (!products.fenced) fail("race: no wgmma.fence comes before it");
  products.reads.push_back({products.committed + 1, w.pc, ++w.block->now});
  products.group_of.resize(w.block->launch.kernel.registers);
  for (const int reg : accumulators) products.group_of[reg] = products.committed + 1;
}

// d, a, b, whether to add d, the signs of a and b, and whether a (unless in registers) and b are
// transposed.
Step multiply(Instruction& i) {
  const Shape shape = take_shape(i);
  const Type sum = i.types.at(0), type = i.types.at(1);
  if (sum.bits != 32 || !type.real()) fail("this product");
  const Operand d = i.operands.at(0), a = i.operands.at(1), adds = i.operands.at(3);
  const int b = i.reg(2), sign_a = i.reg(4), sign_b = i.reg(5);
  const int turn_a = i.reg(6), turn_b = i.reg(a.list ? 6 : 7);
  return [=](Warp& w) {
    Product& p = begin_product(w, shape);
    mark_in_flight(w, d.registers);
    if (a.list) {
      p.read_a(w, a.registers, type);
    } else {
      Descriptor(w[a.registers[0]], w[turn_a][0])
          .read(w, type, w.id % 4 * 16, 16, [&](int row, int k, double x) { p.a[row][k] = x; });
    }
    const double sign = int(w[sign_a][0]) * int(w[sign_b][0]);
    Descriptor(w[b], w[turn_b][0]).read(w, type, 0, p.columns, [&](int column, int k, double x) {
      p.b[k][column] = sign * x;
    });
    p.read_c(w, w.lanes_where(adds) ? d.registers : std::vector(d.registers.size(), kZero), sum);
    p.add_up();
    p.write_c(w, d.registers, sum);
  };
}

}  // namespace

OPCODE(wgmma) {
  if (i.take("mma_async")) return multiply(i);
  i.members = kOnes;
  i.ignore({"sync", "aligned"});
  if (i.take("fence")) return [](Warp& w) { w.products.fenced = true; };
  if (i.take("commit_group")) return [](Warp& w) { ++w.products.committed; };
  i.ignore({"wait_group"});
  return [pending = i.reg(0)](Warp& w) { wait_for_products(w, w[pending][0]); };
}

}  // namespace ptx
