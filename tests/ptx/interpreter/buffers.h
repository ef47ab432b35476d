// Global memory: host memory whose exact bounds are known.
#pragma once

#include "program.h"

namespace ptx {

void* allocate(u64 bytes, bool mark_unset);
void release(void* buffer);

// The buffer that holds `address`, or else the nearest one.
Range buffer_near(u64 address);

}  // namespace ptx
