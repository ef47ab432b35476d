#include "cpu/small_products.h"

#include "cpu/vectors.h"

namespace student::cpu {

#if defined(__GNUC__)
namespace {

constexpr int kRows = 4;

struct View {
  float* data;
  int64_t row_step, column_step;

  explicit View(const Operand& x)
      : data(static_cast<float*>(x.matrix.data)),
        row_step(x.transposed ? 1 : x.matrix.pitch),
        column_step(x.transposed ? x.matrix.pitch : 1) {}
  float* at(int64_t row, int64_t column) const {
    return data + row * row_step + column * column_step;
  }
};

template <int kWidth>
class Product {
  // The accumulators leave 4 of AVX2's 16 registers, and half of AVX-512's 32.
  static constexpr int kAcross = kWidth == 16 ? 4 : 3;
  typedef float Vector __attribute__((vector_size(4 * kWidth)));
  // Clang forgets a typedef's lowered alignment in a reference, but not a packed struct's.
  struct __attribute__((packed, may_alias)) Unaligned {
    Vector value;
  };

 public:
  Product(const Operand& out, const Operand& a, const Operand& b)
      : out_(out),
        a_(a),
        b_(b),
        rows_(out.rows),
        columns_(out.columns),
        depth_(a.transposed ? a.rows : a.columns) {}

  // Rows of a, times rows of a transposed b: vectors run along the depth.
  void dots(int64_t begin, int64_t end) const {
    for (int64_t n = 0; n < columns_; n += kAcross) {
      for (int64_t m = begin; m < end; m += kRows) dots_block(m, n);
    }
  }

  // Rows of b, weighted by a row of a: vectors run along the columns.
  void blends(int64_t begin, int64_t end) const {
    int64_t n = 0;
    for (; n + kAcross * kWidth <= columns_; n += kAcross * kWidth) {
      for (int64_t m = begin; m < end; m += kRows) blends_block<kAcross>(m, n);
    }
    for (; n + kWidth <= columns_; n += kWidth) {
      for (int64_t m = begin; m < end; m += kRows) blends_block<1>(m, n);
    }
    for (; n < columns_; ++n) {
      for (int64_t m = begin; m < end; ++m) *out_.at(m, n) = one_at_a_time(m, n, 0);
    }
  }

 private:
  static Unaligned& vector_at(float* data) { return *reinterpret_cast<Unaligned*>(data); }

  float one_at_a_time(int64_t m, int64_t n, int64_t k) const {
    float sum = 0;
    for (; k < depth_; ++k) sum += *a_.at(m, k) * *b_.at(k, n);
    return sum;
  }

  // Past an edge, a block repeats the last row or column and stores nothing.
  void dots_block(int64_t m, int64_t n) const {
    float *a[kRows], *b[kAcross];
    for (int r = 0; r < kRows; ++r) a[r] = a_.at(std::min(m + r, rows_ - 1), 0);
    for (int c = 0; c < kAcross; ++c) b[c] = b_.at(0, std::min(n + c, columns_ - 1));
    Vector sums[kRows][kAcross];
    unrolled<kRows, kAcross>([&](int r, int c) { sums[r][c] = Vector{}; });
    int64_t k = 0;
    for (; k + kWidth <= depth_; k += kWidth) {
      unrolled<kRows, kAcross>([&](int r, int c) {
        sums[r][c] += vector_at(a[r] + k).value * vector_at(b[c] + k).value;
      });
    }
    unrolled<kRows, kAcross>([&](int r, int c) {
      if (m + r >= rows_ || n + c >= columns_) return;
      float lanes[kWidth];
      vector_at(lanes).value = sums[r][c];
      *out_.at(m + r, n + c) = add_lanes<kWidth>(lanes) + one_at_a_time(m + r, n + c, k);
    });
  }

  template <int kVectors>
  void blends_block(int64_t m, int64_t n) const {
    const float* a[kRows];
    for (int r = 0; r < kRows; ++r) a[r] = a_.at(std::min(m + r, rows_ - 1), 0);
    Vector sums[kRows][kVectors];
    unrolled<kRows, kVectors>([&](int r, int c) { sums[r][c] = Vector{}; });
    for (int64_t k = 0; k < depth_; ++k) {
      float* b = b_.data + k * b_.row_step + n;
      unrolled<kRows, kVectors>([&](int r, int c) {
        sums[r][c] += a[r][k * a_.column_step] * vector_at(b + c * kWidth).value;
      });
    }
    unrolled<kRows, kVectors>([&](int r, int c) {
      if (m + r < rows_) vector_at(out_.at(m + r, n + c * kWidth)).value = sums[r][c];
    });
  }

  // Constant indices keep the accumulators in registers.
  template <int kHigh, int kWide, class Each>
  static void unrolled(Each each) {
#pragma GCC unroll 16
    for (int i = 0; i < kHigh * kWide; ++i) each(i / kWide, i % kWide);
  }

  View out_, a_, b_;
  int64_t rows_, columns_, depth_;
};

}  // namespace

bool multiply_if_small(const Operand& out, const Operand& a, const Operand& b) {
  constexpr int64_t kSmallWork = 4 << 20;  // multiply-adds
  const int64_t per_row = b.rows * b.columns;
  if (a.matrix.dtype != Dtype::kF32 || out.rows * per_row > kSmallWork) return false;
  const int64_t blocks = ceil_div(out.rows, kRows);
  parallel_by_width(blocks, kRows * per_row / 32, [&](int64_t begin, int64_t end, auto width) {
    const Product<width> product(out, a, b);
    begin *= kRows;
    end = std::min(end * kRows, out.rows);
    b.transposed ? product.dots(begin, end) : product.blends(begin, end);
  });
  return true;
}
#else
bool multiply_if_small(const Operand&, const Operand&, const Operand&) { return false; }
#endif

}  // namespace student::cpu
