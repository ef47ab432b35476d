// Float products of a small head. At these sizes a BLAS spends as long on the call and on packing
// its operands as on the arithmetic, so these read the operands where they lie.
#pragma once

#include "pipeline.h"

namespace student::cpu {

// Computes out = a b and returns true, or returns false and leaves the product to the library.
bool multiply_if_small(const Operand& out, const Operand& a, const Operand& b);

}  // namespace student::cpu
