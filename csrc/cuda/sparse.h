// The two ends of a sampled step on a GPU: drawing its classes, and updating their rows.
#pragma once

#include "math/adam.h"
#include "math/draw.h"

namespace student::cuda {

template <class T>
void draw(const Draw<T>& d, int device, void* stream);

template <class T>
void adam(const RowAdam<T>& a, int device, void* stream);

}  // namespace student::cuda
