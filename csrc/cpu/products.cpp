// A float product, one panel of the result's columns at a time. The panel's part of b is copied to
// where it stays in the L1 cache, and a few rows of the result are summed in registers. A
// result with too few columns to fill a panel's vectors takes dot products instead.
#include "cpu/products.h"

#include <numeric>

#include "cpu/pages.h"
#include "cpu/vectors.h"

namespace student::cpu {

#if defined(__GNUC__)
namespace {

constexpr int kRows = 6;     // of a block of the result
constexpr int kDepth = 128;  // terms that are summed in one go. It alone decides the order of sums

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

// Constant indices keep an array of vectors in registers.
template <int kHigh, int kWide, class Each>
STUDENT_INLINE void unrolled(Each each) {
#pragma GCC unroll 32
  for (int i = 0; i < kHigh * kWide; ++i) each(i / kWide, i % kWide);
}

// Transposes a square. A perfect shuffle moves each index's bits round by one place.
template <int kWidth, int kLeft = kWidth>
STUDENT_INLINE void transpose(const float* square, float* out, int pitch) {
  if constexpr (kLeft == 1) {
    unrolled<kWidth, 1>(
        [&](int r, int) { memcpy(out + r * pitch, square + r * kWidth, 4 * kWidth); });
  } else {
    constexpr int kHalf = kWidth * kWidth / 2;
    alignas(64) float shuffled[2 * kHalf];
    STUDENT_SIMD for (int j = 0; j < kHalf; ++j) {
      shuffled[2 * j] = square[j];
      shuffled[2 * j + 1] = square[kHalf + j];
    }
    transpose<kWidth, kLeft / 2>(shuffled, out, pitch);
  }
}

template <int kWidth>
class Panel {
 public:
  // Vectors in a row. A block's sums take 24 of AVX-512's 32 registers, or 12 of AVX2's 16.
  static constexpr int kAcross = kWidth == 16 ? 4 : 2;
  static constexpr int kColumns = kAcross * kWidth;

  // Rows `from` onward of b, and columns `left` onward, as far as they fit or reach. A copy does
  // not pay for `few` rows of the result.
  STUDENT_INLINE Panel(const View& b, int64_t from, int64_t depth, int64_t left, int64_t columns,
                       bool few)
      : from_(from),
        left_(left),
        depth_(int(std::min<int64_t>(kDepth, depth - from))),
        width_(int(std::min<int64_t>(kColumns, columns - left))) {
    if (few && b.column_step == 1 && width_ % kWidth == 0) {
      data_ = b.at(from, left);
      pitch_ = b.row_step;
      return;
    }
    for (int c = 0; c < width_; c += kWidth) {
      const int count = std::min(kWidth, width_ - c);
      int k = 0;
      if (b.column_step != 1) {
        for (; k + kWidth <= depth_; k += kWidth) copy_square(b, k, c, count);
      } else if (count == kWidth) {
        for (; k < depth_; ++k) memcpy(&b_[k][c], b.at(from + k, left + c), sizeof(Vector));
      }
      for (; k < depth_; ++k) {
        for (int l = 0; l < kWidth; ++l)
          b_[k][c + l] = l < count ? *b.at(from + k, left + c + l) : 0;
      }
    }
  }

  // Adds the panel's terms to rows [begin, end) of `out`. The first panel of a column sets them.
  STUDENT_INLINE void multiply(const View& out, const View& a, int64_t begin, int64_t end) const {
    if (width_ > kColumns - kWidth) return blocks<kRows, kAcross>(out, a, begin, end, 0);
    const int paired = width_ > kWidth ? 2 * kWidth : 0;
    if (paired) blocks<kRows, 2>(out, a, begin, end, 0);
    if (width_ > paired) blocks<8, 1>(out, a, begin, end, paired);  // eight sums hide the latency
  }

 private:
  typedef float Vector __attribute__((vector_size(4 * kWidth)));

  // Past an edge, a square or a block repeats the last column or row, and nothing of it is stored.
  STUDENT_INLINE void copy_square(const View& b, int k, int c, int count) {
    alignas(64) float square[kWidth * kWidth];
    unrolled<kWidth, 1>([&](int l, int) {
      const float* column = b.at(from_ + k, left_ + c + std::min(l, count - 1));
      memcpy(square + l * kWidth, column, sizeof(Vector));
      prefetch(column + kColumns * b.column_step, 1);  // for a later panel
    });
    transpose<kWidth>(square, &b_[k][c], kColumns);
  }

  // The last rows take the lowest block that holds them.
  template <int kHigh, int kWide>
  STUDENT_INLINE void blocks(const View& out, const View& a, int64_t top, int64_t end,
                             int first) const {
    for (; end - top > kHigh - 2; top += kHigh) block<kHigh, kWide>(out, a, top, end, first);
    if constexpr (kHigh > 2) blocks<kHigh - 2, kWide>(out, a, top, end, first);
  }

  template <int kHigh, int kWide>
  STUDENT_INLINE void block(const View& out, const View& a, int64_t top, int64_t end,
                            int first) const {
    const float* row[kHigh];
    Vector sums[kHigh][kWide];
    unrolled<kHigh, 1>([&](int r, int) {
      const int64_t i = std::min(top + r, end - 1);
      row[r] = a.at(i, from_);
      prefetch(out.at(i, left_ + first), sizeof sums[r]);
    });
    unrolled<kHigh, kWide>([&](int r, int c) { sums[r][c] = Vector{}; });
    const float* terms = data_ + first;
    for (int64_t k = 0, at = 0; k < depth_; ++k, at += a.column_step, terms += pitch_) {
      unrolled<kHigh, kWide>([&](int r, int c) {
        Vector b;
        memcpy(&b, terms + c * kWidth, sizeof b);
        sums[r][c] += row[r][at] * b;
      });
    }
    unrolled<kHigh, kWide>([&](int r, int c) {
      const int column = first + c * kWidth, count = c + 1 < kWide ? kWidth : width_ - column;
      if (r + 1 < kHigh || top + r < end) put(out.at(top + r, left_ + column), sums[r][c], count);
    });
  }

  STUDENT_INLINE void put(float* out, const Vector& sums, int count) const {
    float lanes[kWidth];
    memcpy(lanes, &sums, sizeof lanes);
    STUDENT_SIMD for (int l = 0; l < kWidth; ++l) {
      if (l < count) out[l] = from_ ? out[l] + lanes[l] : lanes[l];
    }
  }

  const int64_t from_, left_;
  const int depth_, width_;
  alignas(64) float b_[kDepth][kColumns];
  const float* data_ = b_[0];
  int64_t pitch_ = kColumns;
};

// Rows [top, end) of a b as dot products, for an `a` whose rows are contiguous, as b's columns are.
template <int kWidth>
STUDENT_INLINE void multiply_by_dots(const View& out, const View& a, const View& b, int64_t top,
                                     int64_t end, int64_t columns, int64_t depth) {
  typedef float Vector __attribute__((vector_size(4 * kWidth)));
  constexpr int kHigh = kWidth / 2;
  // The last vector of terms ends where they do, and its lanes count from `whole` on.
  const int64_t whole = (depth - 1) / kWidth * kWidth, last = depth - kWidth;
  float is_new[kWidth];
  for (int l = 0; l < kWidth; ++l) is_new[l] = last + l >= whole;
  Vector fresh;
  memcpy(&fresh, is_new, sizeof fresh);

  for (; top < end; top += kHigh) {
    const float* row[kHigh];
    unrolled<kHigh, 1>([&](int r, int) { row[r] = a.at(std::min(top + r, end - 1), 0); });
    for (int64_t left = 0; left < columns; left += 2) {
      const float* column[] = {b.at(0, left), b.at(0, std::min(left + 1, columns - 1))};
      Vector sums[kHigh][2];
      const auto each_pair = [&](int64_t k, auto use) {
        unrolled<kHigh, 2>([&](int r, int c) {
          Vector x, y;
          memcpy(&x, row[r] + k, sizeof x);
          memcpy(&y, column[c] + k, sizeof y);
          use(sums[r][c], x, y);
        });
      };
      each_pair(last, [&](Vector& sum, Vector& x, Vector& y) { sum = x * (y * fresh); });
      for (int64_t k = 0; k < whole; k += kWidth) {
        each_pair(k, [](Vector& sum, Vector& x, Vector& y) { sum += x * y; });
      }

      alignas(64) float lanes[kWidth * kWidth], dots[kWidth];
      unrolled<kHigh, 2>(
          [&](int r, int c) { memcpy(lanes + (2 * r + c) * kWidth, &sums[r][c], sizeof(Vector)); });
      fold_pairs<kWidth * kWidth, kWidth>(lanes, dots, std::plus<float>());
      for (int r = 0; r < std::min<int64_t>(kHigh, end - top); ++r) {
        float* pair = out.at(top + r, left);
        left + 1 < columns ? memcpy(pair, dots + 2 * r, 8) : memcpy(pair, dots + 2 * r, 4);
      }
    }
  }
}

// Dot products fill all lanes where a panel of few columns does not. Adding up their lanes costs
// about as much as 48 more terms.
bool dots_pay(int64_t columns, int64_t depth) {
  const int64_t by_dots = round_up(columns, 2) * (depth + 48);
  return depth >= kLanes && 8 * by_dots <= 7 * round_up(columns, kLanes) * depth;
}

// Torch's library takes a few microseconds to start, and on AMD it leaves AVX-512 unused.
bool beats_torch(int64_t multiply_adds) {
#if defined(__x86_64__)
  if (__builtin_cpu_is("amd") && __builtin_cpu_supports("avx512bw")) return true;
#endif
  return multiply_adds <= 4 << 20;
}

}  // namespace

bool multiply_if_faster(const Operand& out, const Operand& a, const Operand& b) {
  const int64_t depth = a.transposed ? a.rows : a.columns, work = out.rows * out.columns * depth;
  if (a.matrix.dtype != Dtype::kF32 || !beats_torch(work)) return false;

  if (b.transposed && !a.transposed && dots_pay(out.columns, depth)) {
    parallel_by_width(
        out.rows, out.columns * (depth + 48) / 64, [&](int64_t begin, int64_t end, auto width) {
          multiply_by_dots<width>(View(out), View(a), View(b), begin, end, out.columns, depth);
        });
    return true;
  }

  // A task is some rows of a band of columns. Each copies its part of b, so few and high are best,
  // as long as their part of a stays in the last cache for the next band.
  constexpr int64_t kBand = Panel<16>::kColumns, kHighest = 86 * kRows, kSlab = 16 * kDepth;
  const int64_t bands = ceil_div(out.columns, kBand), threads = torch::stable::get_num_threads();
  const int64_t cuts = bands >= 4 * threads ? 1 : threads / std::gcd(bands, threads);
  const int64_t share = std::clamp<int64_t>(ceil_div(out.rows, cuts) + 1, 16, kHighest);
  const int64_t height = even_width(out.rows, share, 2);
  const int64_t tasks = bands * ceil_div(out.rows, height);
  for (int64_t first = 0; first < depth; first += kSlab) {
    const int64_t last = std::min(first + kSlab, depth);
    const int64_t cost = (out.rows + 4) * out.columns * (last - first + 4) / tasks / 64;
    parallel_by_width(tasks, cost, [&](int64_t begin, int64_t end, auto width) {
      for (int64_t task = begin; task < end; ++task) {
        const int64_t top = task / bands * height, bottom = std::min(top + height, out.rows);
        const int64_t left = task % bands * kBand, right = std::min(left + kBand, out.columns);
        for (int64_t column = left; column < right; column += Panel<width>::kColumns) {
          for (int64_t from = first; from < last; from += kDepth) {
            const Panel<width> panel(View(b), from, last, column, right, bottom - top <= 2 * kRows);
            panel.multiply(View(out), View(a), top, bottom);
          }
        }
      }
    });
  }
  return true;
}
#else
bool multiply_if_faster(const Operand&, const Operand&, const Operand&) { return false; }
#endif

}  // namespace student::cpu
