#pragma once

#include "problem.h"

namespace student::cpu {

// Both passes of a small float head in one call, for a reduced loss and an upstream gradient of 1.
// `p` has its inputs and its loss, and `g` its outputs. B K D is at most kSmallWork.
void step(const Problem<float>& p, Gradients<float> g, int64_t scratch);

}  // namespace student::cpu
