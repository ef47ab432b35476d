// The two ends of a sampled step on the CPU: drawing its classes, and updating their rows.
#pragma once

#include "math/adam.h"
#include "math/draw.h"

namespace student::cpu {

template <class T>
void draw(const Draw<T>& d);

template <class T>
void adam(const RowAdam<T>& a);

}  // namespace student::cpu
