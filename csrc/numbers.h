// The options of a call, as student_ext/backends/native.py passes them.
#pragma once

#include <stdexcept>
#include <vector>

#include "problem.h"

namespace student {

// Spec in student_ext/backends/interface.py, and what native.py adds, which checks the names.
// clang-format off
enum Integer {
  kTerm, kLink, kDofRule, kReduction, kIgnoreIndex, kHalf, kKeep, kWorkspace, kCentred,
  kScratch, kOffset, kTotal, kStream, kIntegers
};
enum Real {
  kA, kB, kScale, kMargin, kCenterWeight, kSmoothing, kOrder, kRobustness, kLeastDof, kShortest,
  kReals
};
constexpr char kNumberNames[] =
    "term link dof_rule reduction ignore_index half keep workspace centred "
    "scratch offset total stream "
    "a b scale margin center_weight smoothing order robustness least_dof shortest";
// clang-format on

// A problem with its spec and its place among the classes, and no tensors yet.
template <class T>
Problem<T> problem_from(const std::vector<int64_t>& n, const std::vector<double>& x) {
  if (n.size() != kIntegers || x.size() != kReals) {
    throw std::invalid_argument("the extension is out of date: install student-ext again");
  }
  Problem<T> p{};
  p.spec.term = Term(n[kTerm]);
  p.spec.link = Link(n[kLink]);
  p.spec.dof_rule = DofRule(n[kDofRule]);
  p.spec.reduction = Reduction(n[kReduction]);
  p.spec.ignore_index = n[kIgnoreIndex];
  p.spec.centred = n[kCentred];
  p.spec.a = T(x[kA]);
  p.spec.b = T(x[kB]);
  p.spec.scale = T(x[kScale]);
  p.spec.margin = T(x[kMargin]);
  p.spec.center_weight = T(x[kCenterWeight]);
  p.spec.smoothing = T(x[kSmoothing]);
  p.spec.order = T(x[kOrder]);
  p.spec.robustness = T(x[kRobustness]);
  p.spec.least_dof = T(x[kLeastDof]);
  p.spec.shortest = T(x[kShortest]);
  p.offset = n[kOffset];
  p.total = n[kTotal];
  return p;
}

}  // namespace student
