// Rows of a matrix of any dtype, read and written as vectors of the accumulator T.
#pragma once

#include <torch/headeronly/util/BFloat16.h>
#include <torch/headeronly/util/Half.h>

#include <memory>

#include "cpu/parallel.h"
#include "problem.h"

namespace student::cpu {

// Sums run in this many independent lanes, so their order is the same for every vector width.
constexpr int kLanes = 16;

template <class Use>
inline void with_elements(void* data, Dtype dtype, Use use) {
  switch (dtype) {
    case Dtype::kF64:
      return use(static_cast<double*>(data));
    case Dtype::kF32:
      return use(static_cast<float*>(data));
    case Dtype::kF16:
      return use(static_cast<torch::headeronly::Half*>(data));
    case Dtype::kBF16:
      return use(static_cast<torch::headeronly::BFloat16*>(data));
  }
}

template <class T>
inline void copy_from(const Matrix& matrix, int64_t row, int64_t column, int64_t count, T* out) {
  with_elements(matrix.at(row, column), matrix.dtype, [&](const auto* in) {
    STUDENT_SIMD for (int64_t c = 0; c < count; ++c) out[c] = T(in[c]);
  });
}

template <class Element, class T>
STUDENT_INLINE void store(Element& out, T value) {
  out = value;
}

// A loop that assigns the whole struct stays scalar.
STUDENT_INLINE void store(torch::headeronly::BFloat16& out, float value) {
  out.x = torch::headeronly::BFloat16(value).x;
}

template <class T>
inline void copy_to(const Matrix& matrix, int64_t row, int64_t column, int64_t count, const T* in) {
  with_elements(matrix.at(row, column), matrix.dtype, [&](auto* out) {
    STUDENT_SIMD for (int64_t c = 0; c < count; ++c) store(out[c], in[c]);
  });
}

inline void clear(const Matrix& matrix, int64_t row, int64_t column, int64_t count) {
  memset(matrix.at(row, column), 0, count * size_of(matrix.dtype));
}

// Up to `height` adjacent rows at a time of one matrix: in place if it holds T, else in a buffer.
template <class T>
class RowBuffer {
 public:
  RowBuffer(const Matrix& matrix, int64_t width, int64_t height = 1)
      : matrix_(matrix),
        width_(width),
        height_(height),
        buffer_(matrix.data && matrix.dtype != kDtype<T> ? new T[height * width] : nullptr) {}

  T* blank(int64_t row) {
    if (buffer_) return &buffer_[height_ == 1 ? 0 : row % height_ * width_];
    return static_cast<T*>(matrix_.data) + row * matrix_.pitch;
  }

  T* read(int64_t row) {
    if (buffer_) copy_from(matrix_, row, 0, width_, blank(row));
    return blank(row);
  }

  // Stores what was written to blank(row).
  void commit(int64_t row) {
    if (buffer_) copy_to(matrix_, row, 0, width_, blank(row));
  }

 private:
  const Matrix matrix_;
  const int64_t width_, height_;
  const std::unique_ptr<T[]> buffer_;
};

// Joins neighbours again and again, until kCount values have become kLeft.
template <int kCount, int kLeft, class T, class Join>
STUDENT_INLINE void fold_pairs(const T* values, T* out, Join join) {
  if constexpr (kCount == kLeft) {
    STUDENT_SIMD for (int j = 0; j < kLeft; ++j) out[j] = values[j];
  } else {
    alignas(64) T half[kCount / 2];
    STUDENT_SIMD for (int j = 0; j < kCount / 2; ++j) {
      half[j] = join(values[2 * j], values[2 * j + 1]);
    }
    fold_pairs<kCount / 2, kLeft>(half, out, join);
  }
}

template <int kCount, class T>
STUDENT_INLINE T add_lanes(const T* lanes) {
  if constexpr (kCount == 1) {
    return lanes[0];
  } else {
    T half[kCount / 2];
    STUDENT_SIMD for (int l = 0; l < kCount / 2; ++l) half[l] = lanes[l] + lanes[l + kCount / 2];
    return add_lanes<kCount / 2>(half);
  }
}

template <int kCount, class T>
STUDENT_INLINE T max_lanes(const T* lanes) {
  if constexpr (kCount == 1) {
    return lanes[0];
  } else {
    T half[kCount / 2];
    STUDENT_SIMD for (int l = 0; l < kCount / 2; ++l) {
      half[l] = at_least(lanes[l], lanes[l + kCount / 2]);
    }
    return max_lanes<kCount / 2>(half);
  }
}

// Leaves kLanes numbers that add up to the sum of term(c) over [0, count).
template <class T, class Of>
STUDENT_WIDE void sum_in_lanes(int64_t count, T* lanes, Of term) {
  int64_t c = 0;
  if (count < 2 * kLanes) {
    STUDENT_VECTOR for (int l = 0; l < kLanes; ++l) lanes[l] = 0;
  } else {
    // Two chains hide the latency. They stay in registers only if no path skips their loop.
    T even[kLanes], odd[kLanes];
    STUDENT_VECTOR for (int l = 0; l < kLanes; ++l) even[l] = odd[l] = 0;
    do {
      STUDENT_VECTOR for (int l = 0; l < kLanes; ++l) even[l] += term(c + l);
      STUDENT_VECTOR for (int l = 0; l < kLanes; ++l) odd[l] += term(c + kLanes + l);
      c += 2 * kLanes;
    } while (c + 2 * kLanes <= count);
    STUDENT_VECTOR for (int l = 0; l < kLanes; ++l) lanes[l] = even[l] + odd[l];
  }
  if (c + kLanes <= count) {
    STUDENT_VECTOR for (int l = 0; l < kLanes; ++l) lanes[l] += term(c + l);
    c += kLanes;
  }
  if (const int left = int(count - c)) {
    STUDENT_VECTOR for (int l = 0; l < kLanes; ++l) lanes[l] += l < left ? term(c + l) : T(0);
  }
}

template <class T, class Of>
inline T sum(int64_t count, Of term) {
  T lanes[kLanes];
  sum_in_lanes(count, lanes, term);
  return add_lanes<kLanes>(lanes);
}

template <class T>
inline T dot(const T* a, const T* b, int64_t count) {
  return sum<T>(count, [=](int64_t c) { return a[c] * b[c]; });
}

// The sum and the maximum of term(c) over [0, padded), a multiple of kLanes.
template <class T, class Of>
T sum_padded(int padded, Of term) {
  T lanes[kLanes];
  STUDENT_SIMD for (int l = 0; l < kLanes; ++l) lanes[l] = term(l);
  for (int c = kLanes; c < padded; c += kLanes) {
    STUDENT_SIMD for (int l = 0; l < kLanes; ++l) lanes[l] += term(c + l);
  }
  return add_lanes<kLanes>(lanes);
}

template <class T, class Of>
T largest(int padded, Of term) {
  T lanes[kLanes];
  STUDENT_SIMD for (int l = 0; l < kLanes; ++l) lanes[l] = term(l);
  for (int c = kLanes; c < padded; c += kLanes) {
    STUDENT_SIMD for (int l = 0; l < kLanes; ++l) lanes[l] = at_least(lanes[l], term(c + l));
  }
  return max_lanes<kLanes>(lanes);
}

// `value` or 0. A plain select is free to become a branch, and then the loop stays scalar.
template <class T>
STUDENT_INLINE T mask(bool keep, T value) {
  using Bits = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;
  return bit_cast<T>(bit_cast<Bits>(value) & -Bits(keep));
}

// The lowest index of the largest value.
template <class T>
inline int64_t argmax(const T* values, int64_t count) {
  constexpr int64_t kBlock = 16 * kLanes;
  int64_t best = 0;
  for (int64_t first = 0; first < count; first += kBlock) {
    const int64_t end = std::min(first + kBlock, count);
    const T bar = values[best];
    int higher = 0;
    for (int64_t c = first; c < end; ++c) higher |= values[c] > bar;
    for (int64_t c = first; higher && c < end; ++c) best = values[c] > values[best] ? c : best;
  }
  return best;
}

}  // namespace student::cpu
