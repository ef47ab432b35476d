// How arithmetic opcodes read their operands and write their result.
#pragma once

#include "../machine.h"

namespace ptx {

// f(a, b, c, d), where a and b are extended to 64 bits as the type says.
template <class F>
Step on_integers(Instruction& i, F f) {
  const Type type = i.types.at(0);
  if (type.real() || type.count > 1) fail("this type");
  return [=, to = i.reg(0), a = i.reg(1), b = i.reg(2), c = i.reg(3), d = i.reg(4)](Warp& w) {
    w.set(to, [&](int l) {
      return u64(f(type.extend(w[a][l]), type.extend(w[b][l]), w[c][l], w[d][l]));
    });
  };
}

// An instruction's modifiers that turn an exact result into bits.
class Rounding {
 public:
  Rounding(Instruction& i, Type type);
  Reals read(const Lanes& x, Type type, int part = 0) const;
  void write(Reals x, int part, Lanes& out) const;
  Step applied_to(Step step) const;

 private:
  Type type_;
  int mode_;
  bool flush_, saturate_, relu_, finite_;
};

// `compute` replaces its first argument by the result.
Step on_all_reals(Instruction& i, std::function<void(Reals&, const Reals&, const Reals&)> compute);

template <class F>
Step on_reals(Instruction& i, F f) {
  return on_all_reals(i, [f](Reals& a, const Reals& b, const Reals& c) {
    for (int lane = 0; lane < kLanes; ++lane) a[lane] = f(a[lane], b[lane], c[lane]);
  });
}

}  // namespace ptx
