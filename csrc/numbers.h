// The options of a call, as student_ext/backends/native.py packs them.
#pragma once

#include "problem.h"

namespace student {

struct Numbers {
  // Spec in student_ext/backends/interface.py.
  int64_t term, link, dof_rule, reduction, ignore_index, half, keep, workspace, centred;
  double a, b, scale, margin, center_weight, smoothing, order, robustness, least_dof, shortest;

  int64_t offset, total;     // as in Problem
  int64_t scratch;           // as in Pipeline
  int64_t operand, product;  // the Dtype of the products' operands, and of their results
  // The saved buffer starts with the state. These are the bytes at which its other parts start.
  int64_t units_at, kept_at, end;
};

// native.py checks these names, and packs by this format of Python's struct module.
constexpr char kSpecNames[] =
    "term link dof_rule reduction ignore_index half keep workspace centred "
    "a b scale margin center_weight smoothing order robustness least_dof shortest";
constexpr char kNumbersFormat[] = "9q10d8q";

// A problem with its spec and its place among the classes, and no tensors yet.
template <class T>
Problem<T> problem_from(const Numbers& n) {
  Problem<T> p{};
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
  p.offset = n.offset;
  p.total = n.total;
  return p;
}

}  // namespace student
