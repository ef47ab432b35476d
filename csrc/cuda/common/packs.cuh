// A thread reads and writes a pack of neighbouring elements, in 16-byte accesses where it can.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "cuda/common/launch.cuh"

#define STUDENT_EACH(T, e) _Pragma("unroll") for (int e = 0; e < kPack<T>; ++e)

namespace student::cuda {

template <class T>
constexpr int kPack = 32 / sizeof(T);

// kPack<T> elements, as they lie in memory.
template <class T, class Element = T>
struct alignas(kPack<T> * sizeof(Element) < 16 ? 8 : 16) Pack {
  Element at[kPack<T>];

  STUDENT_DEVICE Element& operator[](int e) { return at[e]; }
  STUDENT_DEVICE const Element& operator[](int e) const { return at[e]; }
};

template <class T>
STUDENT_DEVICE Pack<T> filled(T value) {
  Pack<T> pack;
  STUDENT_EACH(T, e) pack[e] = value;
  return pack;
}

template <class T>
STUDENT_DEVICE T dot(const Pack<T>& a, const Pack<T>& b) {
  T sum = 0;
  STUDENT_EACH(T, e) sum += a[e] * b[e];
  return sum;
}

// A double that the float kernels read without an fp64 instruction.
struct DoubleBits {
  uint64_t bits;
};

STUDENT_DEVICE float value_of(float x) { return x; }
STUDENT_DEVICE double value_of(double x) { return x; }
STUDENT_DEVICE float value_of(__half x) { return __half2float(x); }
STUDENT_DEVICE float value_of(__nv_bfloat16 x) { return __bfloat162float(x); }
STUDENT_DEVICE float value_of(DoubleBits x) {
  const uint64_t size = x.bits << 1 >> 1;
  const int64_t rounded = int64_t((size + (1 << 28)) >> 29) - (int64_t{1023 - 127} << 23);
  const bool nan = size > uint64_t{0x7ff} << 52;
  const int64_t bits =
      nan ? 0x7fc00000 : at_most<int64_t>(at_least<int64_t>(rounded, 0), 0x7f800000);
  return bit_cast<float>(uint32_t(bits) | uint32_t(x.bits >> 63) << 31);
}

template <class Element, class T>
STUDENT_DEVICE Element rounded_to(T x) {
  if constexpr (std::is_same_v<Element, __half>) {
    return __float2half_rn(float(x));
  } else if constexpr (std::is_same_v<Element, __nv_bfloat16>) {
    return __float2bfloat16_rn(float(x));
  } else {
    return Element(x);
  }
}

template <class T, class Element>
STUDENT_DEVICE Pack<T> read_whole(const Element* from) {
  const Pack<T, Element> raw = *reinterpret_cast<const Pack<T, Element>*>(from);
  Pack<T> pack;
  STUDENT_EACH(T, e) pack[e] = value_of(raw[e]);
  return pack;
}

template <class T, class Element>
STUDENT_DEVICE void write_whole(Element* to, const Pack<T>& pack) {
  Pack<T, Element> raw;
  STUDENT_EACH(T, e) raw[e] = rounded_to<Element>(pack[e]);
  *reinterpret_cast<Pack<T, Element>*>(to) = raw;
}

// Zeros stand in for what lies beyond the `left` elements that the row still has.
template <class T, class Element>
STUDENT_DEVICE Pack<T> read_singly(const Element* from, int left) {
  Pack<T> pack;
  STUDENT_EACH(T, e) pack[e] = e < left ? T(value_of(from[e])) : T(0);
  return pack;
}

// For our own buffers, where a pack always starts on 16 bytes.
template <class T>
STUDENT_DEVICE Pack<T> read_aligned(const T* from, int left) {
  return left >= kPack<T> ? read_whole<T>(from) : read_singly<T>(from, left);
}

template <class T, class Element>
STUDENT_DEVICE bool is_whole(const Element* at, int left) {
  return left >= kPack<T> && reinterpret_cast<uintptr_t>(at) % alignof(Pack<T, Element>) == 0;
}

template <class T, class Element>
STUDENT_DEVICE Pack<T> read(const Element* from, int left) {
  return is_whole<T>(from, left) ? read_whole<T>(from) : read_singly<T>(from, left);
}

template <class T, class Element>
STUDENT_DEVICE void write(Element* to, int left, const Pack<T>& pack) {
  if (is_whole<T>(to, left)) return write_whole(to, pack);
  STUDENT_EACH(T, e) {
    if (e < left) to[e] = rounded_to<Element>(pack[e]);
  }
}

// Calls `use` with a typed pointer into a matrix whose dtype is no wider than T.
template <class T, class Use>
STUDENT_DEVICE auto with_element(const Matrix& matrix, int64_t row, int64_t column, Use use) {
  const int64_t at = row * matrix.pitch + column;
  if (matrix.dtype == Dtype::kF16) return use(static_cast<__half*>(matrix.data) + at);
  if (matrix.dtype == Dtype::kBF16) return use(static_cast<__nv_bfloat16*>(matrix.data) + at);
  if constexpr (sizeof(T) == 8) {
    if (matrix.dtype == Dtype::kF32) return use(static_cast<float*>(matrix.data) + at);
  }
  return use(static_cast<T*>(matrix.data) + at);
}

template <class T>
STUDENT_DEVICE T* wide_at(const Matrix& matrix, int64_t row, int64_t column) {
  return static_cast<T*>(matrix.data) + row * matrix.pitch + column;
}

template <class T>
STUDENT_DEVICE Pack<T> load(const Matrix& matrix, int64_t row, int64_t column, int left) {
  return with_element<T>(matrix, row, column, [=](auto* at) { return read<T>(at, left); });
}

template <class T>
STUDENT_DEVICE Pack<T> load_unit(const Matrix& rows, int64_t i, int64_t column, int left,
                                 T inv_norm) {
  Pack<T> x = load<T>(rows, i, column, left);
  STUDENT_EACH(T, e) x[e] *= inv_norm;
  return x;
}

// The same for a row of features, which loses `centre` first.
template <class T>
STUDENT_DEVICE Pack<T> load_centred(const Matrix& rows, int64_t i, int64_t column, int left,
                                    T centre, T inv_norm) {
  Pack<T> x = load<T>(rows, i, column, left);
  STUDENT_EACH(T, e) x[e] = e < left ? (x[e] - centre) * inv_norm : T(0);
  return x;
}

template <class T>
STUDENT_DEVICE void store(const Matrix& matrix, int64_t row, int64_t column, int left,
                          const Pack<T>& pack) {
  with_element<T>(matrix, row, column, [&](auto* at) { write(at, left, pack); });
}

// Global accesses without a branch, which stay in the order of the source. The caches are told that
// the data are not needed again soon.
STUDENT_DEVICE uint2 load_if(bool wanted, const uint2* from) {
  uint2 bits{0, 0};
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %3, 0; @p ld.global.cs.v2.b32 {%0, %1}, [%2]; }"
               : "+r"(bits.x), "+r"(bits.y)
               : "l"(__cvta_generic_to_global(from)), "r"(int(wanted)));
  return bits;
}

STUDENT_DEVICE void store_if(bool wanted, void* to, uint4 bits) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %5, 0; @p st.global.cs.v4.b32 [%0], {%1, %2, %3, %4}; }"
      :
      : "l"(__cvta_generic_to_global(to)), "r"(bits.x), "r"(bits.y), "r"(bits.z), "r"(bits.w),
        "r"(int(wanted)));
}

STUDENT_DEVICE void store_if(bool wanted, void* to, uint2 bits) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %3, 0; @p st.global.cs.v2.b32 [%0], {%1, %2}; }"
               :
               : "l"(__cvta_generic_to_global(to)), "r"(bits.x), "r"(bits.y), "r"(int(wanted)));
}

// A dense target is the one input that may be wider than the accumulator.
template <class T>
STUDENT_DEVICE Pack<T> load_target(const Matrix& dense, int64_t row, int64_t column, int left) {
  if (sizeof(T) == 4 && dense.dtype == Dtype::kF64) {
    return read<T>(wide_at<DoubleBits>(dense, row, column), left);
  }
  return load<T>(dense, row, column, left);
}

}  // namespace student::cuda
