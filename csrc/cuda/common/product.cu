// The half-precision products of a small head. There the library's call costs more than the
// product, may split into several launches, and cannot share one between two products.
#include "cuda/common/squares.cuh"

namespace student::cuda {
namespace {

constexpr int64_t kMostSide = 4096, kMostVolume = 1 << 30;

template <bool kDeepA, bool kDeepB, Dtype kOperand = Dtype::kF16>
STUDENT_DEVICE void multiply_square(const Product& x, int block, Square& result) {
  const int across = int(ceil_div(x.out.columns, kSide)), left = block % across * kSide;
  for_each_square<kOperand>(
      Panels<kDeepA>(x.a.matrix, x.a.rows, x.a.columns),
      Panels<kDeepB>(x.b.matrix, x.b.rows, x.b.columns), block / across * kSide, left, left + 1,
      [](int) {}, [&](int, const Square& square) { result = square; });
}

// The first `split` blocks make the first product.
STUDENT_SQUARES_KERNEL product_kernel(Product first, Product second, int split) {
  const bool is_first = int(blockIdx.x) < split;
  const Product x = is_first ? first : second;
  const int block = is_first ? blockIdx.x : blockIdx.x - split;
  Square square{};
  if (x.a.matrix.dtype == Dtype::kBF16) {
    multiply_square<true, false, Dtype::kBF16>(x, block, square);
  } else if (x.a.transposed) {
    multiply_square<false, false>(x, block, square);
  } else if (x.b.transposed) {
    multiply_square<true, true>(x, block, square);
  } else {
    multiply_square<true, false>(x, block, square);
  }
  const int across = int(ceil_div(x.out.columns, kSide)), left = block % across * kSide;
  STUDENT_ROWS(r) {
    const int row = block / across * kSide + square.row(r);
    if (row >= x.out.rows) continue;
    float* out = wide_at<float>(x.out.matrix, row, left);
    STUDENT_CELLS(c) {
      if (square.column(c) < int(x.out.columns) - left) out[square.column(c)] = square.at(r, c);
    }
  }
}

bool is_small(const Product& x) {
  const auto fits = [](const Operand& y) {
    return is_packed(y.matrix) && y.rows > 0 && std::max(y.rows, y.columns) <= kMostSide;
  };
  const bool compiled = x.a.matrix.dtype == Dtype::kF16 || !(x.a.transposed || x.b.transposed);
  return compiled && fits(x.a) && fits(x.b) && x.out.matrix.dtype == Dtype::kF32 &&
         x.a.rows * x.a.columns * x.out.columns <= kMostVolume;
}

int squares(const Product& x) {
  return int(ceil_div(x.out.rows, kSide) * ceil_div(x.out.columns, kSide));
}

}  // namespace

template <class T>
void CudaKernels<T>::multiply(Runtime& runtime, const Product* products, int count) {
  if (count == 0 || !card_.tensor_cores || !std::all_of(products, products + count, is_small)) {
    return Kernels<T>::multiply(runtime, products, count);
  }
  const Product &first = products[0], &second = products[count - 1];
  const int blocks = squares(first) + (count == 2 ? squares(second) : 0);
  stream_.launch(product_kernel, grid_of_squares<char>(card_, blocks), first, second,
                 squares(first));
}

template class CudaKernels<float>;
template class CudaKernels<double>;

}  // namespace student::cuda
