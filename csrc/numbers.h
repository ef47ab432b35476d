// The options of a call, as student_ext/backends/native.py packs them.
#pragma once

#include "problem.h"

namespace student {

struct Numbers {
  // Spec in student_ext/backends/interface.py.
  int64_t term, link, dof_rule, reduction, ignore_index, half, keep, workspace, centred;
  double a, b, scale, margin, center_weight, smoothing, order, robustness, least_dof, shortest;

  int64_t offset, total;  // as in Problem, or zeros if the classes are not sharded
};

// native.py checks these names, and packs by this format of Python's struct module.
constexpr char kNumbersNames[] =
    "term link dof_rule reduction ignore_index half keep workspace centred "
    "a b scale margin center_weight smoothing order robustness least_dof shortest offset total";
constexpr char kNumbersFormat[] = "9q10d2q";

// A problem with its spec and the dtypes of its products, and no tensors yet.
template <class T>
Problem<T> problem_from(const Numbers& n, bool on_gpu) {
  Problem<T> p{};
  // Unit vectors need fp16's digits more than bf16's range, but a CPU multiplies only bf16 quickly.
  // Its product cannot return a wider dtype either.
  p.unit_features.dtype = !n.half ? kDtype<T> : on_gpu ? Dtype::kF16 : Dtype::kBF16;
  p.product = on_gpu ? kDtype<T> : p.unit_features.dtype;
  p.spec.term = Term(n.term);
  p.spec.link = Link(n.link);
  p.spec.dof_rule = DofRule(n.dof_rule);
  p.spec.reduction = Reduction(n.reduction);
  p.spec.ignore_index = n.ignore_index;
  p.spec.centred = n.centred;
  p.spec.a = T(n.a);
  p.spec.b = T(n.b);
  p.spec.scale = T(n.scale);
  p.spec.margin = T(n.margin);
  p.spec.center_weight = T(n.center_weight);
  p.spec.smoothing = T(n.smoothing);
  p.spec.order = T(n.order);
  p.spec.robustness = T(n.robustness);
  p.spec.least_dof = T(n.least_dof);
  p.spec.shortest = T(n.shortest);
  return p;
}

}  // namespace student
