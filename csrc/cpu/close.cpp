// From the sweeps' sums to the loss.
#include <tuple>

#include "cpu/kernels.h"
#include "cpu/turns.h"
#include "math/rows.h"

namespace student::cpu {
namespace {

// What close_row reads of a row with one slot, unless the term is JNPL.
using Inputs = TurnFields<float, 19>;
STUDENT_INLINE auto inputs(Sums<float>& rest, DenseSums<float>& dense, Found<float>& found,
                           Slot<float>& slot) {
  auto& [m0, m1, m2, m3, m4, m5] = rest.moment;
  return std::tie(rest.top, rest.ties, rest.z_sum, m0, m1, m2, m3, m4, m5, dense.loss, dense.spread,
                  dense.grad, dense.grad_v, dense.lead_grad, found.distance, found.z,
                  found.class_weight, found.lift, slot.target);
}

// What later steps read of its results. A second sweep needs more, which `settle` has left.
using Outputs = TurnFields<float, 15>;
STUDENT_INLINE auto outputs(Row<float>& row, Slot<float>& slot) {
  auto& [c0, c1, c2, c3, c4, c5, c6] = row.coefficient;
  return std::tie(row.top, row.lead_above, row.loss, row.share, row.lead_grad, c0, c1, c2, c3, c4,
                  c5, c6, slot.weight, slot.distance, slot.grad);
}

// close_row for place r of a turn, as a problem of one row. With these constants no loop or switch
// is left in it, so a loop over the places vectorises.
template <bool kBounded, Term kTerm>
STUDENT_INLINE void close_place(Problem<float> p, const Inputs& in, Outputs& out, int r) {
  Sums<float> rest{};
  DenseSums<float> dense{};
  Found<float> found{};
  Slot<float> slot{};
  Row<float> row{};
  in.get(r, inputs(rest, dense, found, slot));
  p.spec.link = kBounded ? Link::kBounded : Link::kTempered;  // which at robustness 0 is softmax
  if (kBounded) p.spec.robustness = 0;
  p.spec.term = kTerm;
  p.slots = p.ranks = 1;
  p.slot = &slot;
  p.peers.found = &found;
  close_row(p, 0, rest, dense, row);
  out.set(r, outputs(row, slot));
}

// Tries the terms from kTerm on, until it is the problem's.
template <bool kBounded, Term kTerm = Term::kCE>
STUDENT_INLINE void close_places(const Problem<float>& p, const Inputs& in, Outputs& out) {
  if constexpr (kTerm < Term::kJNPL) {
    if (p.spec.term != kTerm) return close_places<kBounded, Term{int(kTerm) + 1}>(p, in, out);
    STUDENT_VECTOR for (int r = 0; r < kTurn; ++r) close_place<kBounded, kTerm>(p, in, out, r);
  }
}

STUDENT_WIDE void close_in_turns(const Problem<float> p, int64_t begin, int64_t end) {
  Inputs in;
  Outputs out;
  for_each_turn(p, begin, end, 1, [&](const Turn& turn) {
    turn.each([&](int64_t i, int r) {
      in.set(r, inputs(p.peers.sums[i], p.peers.dense[i], p.peers.found[i], p.slot[i]));
    });
    p.bounded() ? close_places<true>(p, in, out) : close_places<false>(p, in, out);
    turn.each([&](int64_t i, int r) {
      out.get(r, outputs(p.row[i], p.slot[i]));
      p.row[i].boost_class = -1;
    });
  });
}

template <class T>
void close_rows(const Problem<T>& p) {
  if constexpr (sizeof(T) == 4) {
    if (p.slots == 1 && p.ranks == 1 && p.spec.term < Term::kJNPL) {
      return parallel<T>(p.batch, 15,
                         [&](int64_t begin, int64_t end) { close_in_turns(p, begin, end); });
    }
  }
  parallel<T>(p.batch, 50, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      if (!p.row[i].counted) continue;
      close_row(p, i, merged(p, p.peers.sums, i), merged(p, p.peers.dense, i), p.row[i]);
    }
  });
}

}  // namespace

template <class T>
void CpuKernels<T>::settle(const Problem<T>& p) {
  parallel<T>(p.batch, 50, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      if (p.row[i].counted) settle_row(p, i, merged(p, p.peers.sums, i), p.row[i]);
    }
  });
}

template <class T>
void CpuKernels<T>::close(const Problem<T>& p) {
  close_rows(p);
  double losses = 0, shares = 0;
  for (int64_t i = 0; i < p.batch; ++i) {
    if (p.spec.reduction == Reduction::kNone) p.loss[i] = p.row[i].loss;
    losses += p.row[i].loss;
    shares += p.row[i].share;
  }
  *p.totals = {reduction_factor(p.spec.reduction, T(shares)), 0, 0};
  if (p.spec.reduction != Reduction::kNone) *p.loss = T(losses * p.totals->factor);
}

#define STUDENT_INSTANTIATE(T)                            \
  template void CpuKernels<T>::settle(const Problem<T>&); \
  template void CpuKernels<T>::close(const Problem<T>&);
STUDENT_INSTANTIATE(float)
STUDENT_INSTANTIATE(double)

}  // namespace student::cpu
