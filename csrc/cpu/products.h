// Float products, at the sizes and on the processors where torch's library is slower.
#pragma once

#include "pipeline.h"

namespace student::cpu {

// Computes out = a b and returns true, or returns false and leaves the product to the library.
bool multiply_if_faster(const Operand& out, const Operand& a, const Operand& b);

}  // namespace student::cpu
