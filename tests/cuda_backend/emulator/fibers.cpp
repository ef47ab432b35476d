// Compiled without sanitizers. The thread sanitizer is told that each fiber is a thread, and that
// only barriers and the ends of a block order them.
#include "fibers.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

extern "C" {
__attribute__((weak)) void* __tsan_get_current_fiber();
__attribute__((weak)) void* __tsan_create_fiber(unsigned flags);
__attribute__((weak)) void __tsan_switch_to_fiber(void* fiber, unsigned flags);
__attribute__((weak)) void __tsan_acquire(void* address);
__attribute__((weak)) void __tsan_release(void* address);
}

namespace emulator {
namespace {

constexpr size_t kStackBytes = 128 << 10;
constexpr unsigned kNoSync = 1;

struct Fiber {
  void* jump[5];
  void* sanitizer;
  unsigned shuffles;
  char offered[2][8];  // a lane may offer its next value before its partner has read this one
};

struct Barrier {
  unsigned count, round;
  Fiber* waiting[kBlock];
  char clocks[2];  // likewise one for odd rounds and one for even
};

Fiber scheduler, fibers[kBlock], *current = &scheduler, *ready[kBlock];
Barrier block_barrier, warp_barriers[kBlock / kWarp];
unsigned ready_count, running;
char block_start, block_end;
void (*body)(void*);
void* body_context;

void acquire(void* clock) {
  if (__tsan_acquire) __tsan_acquire(clock);
}

void release(void* clock) {
  if (__tsan_release) __tsan_release(clock);
}

__attribute__((noinline)) void resume(Fiber* fiber) {
  current = fiber;
  if (__tsan_switch_to_fiber) __tsan_switch_to_fiber(fiber->sanitizer, kNoSync);
  __builtin_longjmp(fiber->jump, 1);
}

// Unlike swapcontext, this makes no system call.
__attribute__((noinline)) void yield() {
  if (!__builtin_setjmp(current->jump)) resume(ready_count ? ready[--ready_count] : &scheduler);
}

void fiber_main() {
  for (;;) {
    yield();
    acquire(&block_start);
    body(body_context);
    release(&block_end);
    --running;
  }
}

__attribute__((noinline)) void start(Fiber* fiber) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {};
  context.uc_stack.ss_sp = malloc(kStackBytes);
  context.uc_stack.ss_size = kStackBytes;
  makecontext(&context, fiber_main, 0);
  if (__tsan_create_fiber) fiber->sanitizer = __tsan_create_fiber(0);
  current = fiber;
  if (!__builtin_setjmp(scheduler.jump)) setcontext(&context);
}

void arrive(Barrier& barrier, unsigned threads, bool orders_memory) {
  char* clock = &barrier.clocks[barrier.round % 2];
  if (orders_memory) release(clock);
  barrier.waiting[barrier.count++] = current;
  if (barrier.count == threads) {
    while (barrier.count) ready[ready_count++] = barrier.waiting[--barrier.count];
    barrier.round += orders_memory;
  }
  yield();
  if (orders_memory) acquire(clock);
}

template <class T>
void accumulate(T* __restrict out, const T* a, const T* b, size_t rows, size_t depth,
                size_t columns) {
  for (size_t i = 0; i < rows; ++i) {
    for (size_t k = 0; k < depth; ++k) {
      for (size_t j = 0; j < columns; ++j)
        out[i * columns + j] += a[i * depth + k] * b[k * columns + j];
    }
  }
}

}  // namespace

void run_grid(unsigned blocks, bool backwards, void (*thread)(void*), void* context) {
  if (!body) {
    if (__tsan_get_current_fiber) scheduler.sanitizer = __tsan_get_current_fiber();
    for (Fiber& fiber : fibers) start(&fiber);
  }
  body = thread;
  body_context = context;
  gridDim.x = blocks;
  for (unsigned b = 0; b < blocks; ++b) {
    blockIdx.x = backwards ? blocks - 1 - b : b;
    for (unsigned t = 0; t < kBlock; ++t) ready[t] = &fibers[backwards ? t : kBlock - 1 - t];
    ready_count = running = kBlock;
    release(&block_start);
    yield();
    acquire(&block_end);
    if (running) {
      fprintf(stderr, "%u threads wait at a barrier that others missed\n", running);
      abort();
    }
  }
}

Index thread_index() { return {unsigned(current - fibers)}; }
Index blockIdx, gridDim;

void sync_block() { arrive(block_barrier, kBlock, true); }
void sync_warp() { arrive(warp_barriers[thread_index().x / kWarp], kWarp, true); }

void shuffle_xor(void* value, size_t bytes, unsigned mask) {
  const unsigned thread = thread_index().x, turn = current->shuffles++ % 2;
  const auto copy = [bytes](void* to, const void* from) {
    bytes == 4 ? __builtin_memcpy(to, from, 4) : __builtin_memcpy(to, from, 8);
  };
  copy(current->offered[turn], value);
  arrive(warp_barriers[thread / kWarp], kWarp, false);
  copy(value, fibers[thread ^ mask].offered[turn]);
}

void add_product(float* out, const float* a, const float* b, size_t rows, size_t depth,
                 size_t columns) {
  accumulate(out, a, b, rows, depth, columns);
}

void add_product(double* out, const double* a, const double* b, size_t rows, size_t depth,
                 size_t columns) {
  accumulate(out, a, b, rows, depth, columns);
}

}  // namespace emulator
