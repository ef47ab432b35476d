// The options of a call, as student_ext/backends/native.py passes them.
#pragma once

#include <stdexcept>

#include "problem.h"

namespace student {

// The integers of Spec in student_ext/backends/interface.py, then those that native.py adds.
enum Integer {
  kTerm,
  kBounded,
  kDofRule,
  kReduction,
  kIgnoreIndex,
  kHalf,
  kKeep,
  kWorkspace,
  kScratch,
  kOffset,
  kTotal,
  kStream,
  kIntegers
};

// A problem with its spec and its place among the classes, and no tensors yet.
template <class T>
Problem<T> problem_from(const int64_t* n, size_t integers, const double* x, size_t reals) {
  if (integers != kIntegers || reals != 6) {
    throw std::invalid_argument("the extension is out of date: install student-ext again");
  }
  Problem<T> p{};
  p.spec = {Term(n[kTerm]),
            n[kBounded] != 0,
            DofRule(n[kDofRule]),
            Reduction(n[kReduction]),
            n[kIgnoreIndex],
            T(x[0]),
            T(x[1]),
            T(x[2]),
            T(x[3]),
            T(x[4]),
            T(x[5])};
  p.offset = n[kOffset];
  p.total = n[kTotal];
  return p;
}

}  // namespace student
