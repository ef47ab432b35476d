// Stands in for the tensor cores' warp-level interface. Lane 0 holds the whole of each fragment.
#pragma once

#include <assert.h>
#include <cuda_runtime.h>

#include <type_traits>

namespace nvcuda::wmma {

struct matrix_a;
struct matrix_b;
struct accumulator;
struct row_major;
struct col_major;
enum layout_t { mem_row_major };

constexpr unsigned kSide = 16;

template <class Use, int, int, int, class Element, class Layout = void>
struct fragment {
  float values[kSide * kSide];  // row-major
};

// Waits for the warp, as these instructions do.
inline bool is_holder() { return __shfl_xor_sync(~0u, threadIdx.x, 0) % emulator::kWarp == 0; }

template <class Element>
void check_address(const Element* corner, unsigned pitch) {
  assert(reinterpret_cast<uintptr_t>(corner) % 32 == 0 && pitch * sizeof(Element) % 16 == 0);
}

template <class Fragment>
void fill_fragment(Fragment& to, float value) {
  if (!is_holder()) return;
  for (float& element : to.values) element = value;
}

template <class Use, class Layout>
void load_matrix_sync(fragment<Use, 16, 16, 16, __half, Layout>& to, const __half* from,
                      unsigned pitch) {
  check_address(from, pitch);
  if (!is_holder()) return;
  for (unsigned at = 0; at < kSide * kSide; ++at) {
    const unsigned i = at / kSide, j = at % kSide;
    to.values[at] = from[std::is_same_v<Layout, row_major> ? i * pitch + j : j * pitch + i];
  }
}

template <class Fragment>
void store_matrix_sync(float* to, const Fragment& from, unsigned pitch, layout_t) {
  check_address(to, pitch);
  if (!is_holder()) return;
  for (unsigned at = 0; at < kSide * kSide; ++at)
    to[at / kSide * pitch + at % kSide] = from.values[at];
}

template <class Sum, class A, class B>
void mma_sync(Sum& out, const A& a, const B& b, const Sum& addend) {
  assert(&out == &addend);
  if (is_holder()) emulator::add_product(out.values, a.values, b.values, kSide, kSide, kSide);
}

}  // namespace nvcuda::wmma
