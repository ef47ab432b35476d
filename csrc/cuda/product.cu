// The fp16 products of a small head, on the tensor cores. There the library's call costs more than
// the product, may split into several launches, and cannot share one between two products.
#include <mma.h>

#include "cuda/packs.cuh"

namespace student::cuda {
namespace {

namespace wmma = nvcuda::wmma;

constexpr int64_t kMostSide = 4096, kMostVolume = 1 << 30;

// A block makes a square of the result, kDepth terms at a time. Its warps form two layers of
// 2 x 2, which take turns along the depth; each warp holds 2 x 2 fragments.
constexpr int kSide = 64, kDepth = 128, kFragment = 16, kLayers = 2;
constexpr int kHalves = kPack<float>;
constexpr int kResultPitch = kSide + 4;

// A kSide x kDepth panel of an operand, on its way to shared memory. It keeps the orientation that
// it has in global memory: `kDeep` if that runs along the depth.
template <bool kDeep>
struct Panel {
  static constexpr int kRows = kDeep ? kSide : kDepth, kColumns = kDeep ? kDepth : kSide;
  static constexpr int kPitch = kColumns + kHalves;  // the padding spreads rows over the banks
  static constexpr int kAcross = kColumns / kHalves, kStep = kThreads / kAcross;
  uint4 packs[kRows / kStep];

  STUDENT_DEVICE void fetch(const Operand& x, int side, int depth) {
    const int row = (kDeep ? side : depth) + threadIdx.x / kAcross;
    const int column = (kDeep ? depth : side) + threadIdx.x % kAcross * kHalves;
#pragma unroll
    for (int j = 0; j < kRows / kStep; ++j) {
      packs[j] = {};
      if (row + j * kStep < x.rows && column < x.columns) {
        packs[j] = *reinterpret_cast<uint4*>(wide_at<__half>(x.matrix, row + j * kStep, column));
      }
    }
  }

  STUDENT_DEVICE void stage(__half* shared) const {
    shared += threadIdx.x / kAcross * kPitch + threadIdx.x % kAcross * kHalves;
#pragma unroll
    for (int j = 0; j < kRows / kStep; ++j) {
      *reinterpret_cast<uint4*>(shared + j * kStep * kPitch) = packs[j];
    }
  }

  template <class Fragment>
  STUDENT_DEVICE static void load(Fragment& fragment, const __half* shared, int side, int depth) {
    wmma::load_matrix_sync(
        fragment, shared + (kDeep ? side * kPitch + depth : depth * kPitch + side), kPitch);
  }
};

union alignas(128) Shared {
  __half panels[2][kDepth * Panel<false>::kPitch];
  float results[kLayers][kSide][kResultPitch];
};

template <class Use, class Element, class Layout = void>
using Fragment = wmma::fragment<Use, kFragment, kFragment, kFragment, Element, Layout>;

template <bool kRowMajor>
using Major = std::conditional_t<kRowMajor, wmma::row_major, wmma::col_major>;

template <bool kDeepA, bool kDeepB>
STUDENT_DEVICE void multiply_square(const Product& x, int block, Shared& shared) {
  const int across = int(ceil_div(x.out.columns, kSide));
  const int top = block / across * kSide, left = block % across * kSide;
  const int depth = int(kDeepA ? x.a.columns : x.a.rows);
  const int layer = warp() / 4, row = warp() / 2 % 2 * kSide / 2, column = warp() % 2 * kSide / 2;

  Fragment<wmma::accumulator, float> sums[4];
#pragma unroll
  for (int j = 0; j < 4; ++j) wmma::fill_fragment(sums[j], 0.0f);
  Panel<kDeepA> a;
  Panel<kDeepB> b;
  a.fetch(x.a, top, 0);
  b.fetch(x.b, left, 0);
#pragma unroll 1
  for (int done = 0; done < depth; done += kDepth) {
    a.stage(shared.panels[0]);
    b.stage(shared.panels[1]);
    __syncthreads();
    a.fetch(x.a, top, done + kDepth);
    b.fetch(x.b, left, done + kDepth);
#pragma unroll
    for (int turn = 0; turn < kDepth; turn += kLayers * kFragment) {
      const int at = turn + layer * kFragment;
      Fragment<wmma::matrix_a, __half, Major<kDeepA>> of_a[2];
      Fragment<wmma::matrix_b, __half, Major<!kDeepB>> of_b[2];
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        a.load(of_a[j], shared.panels[0], row + j * kFragment, at);
        b.load(of_b[j], shared.panels[1], column + j * kFragment, at);
      }
#pragma unroll
      for (int j = 0; j < 4; ++j) wmma::mma_sync(sums[j], of_a[j / 2], of_b[j % 2], sums[j]);
    }
    __syncthreads();
  }

#pragma unroll
  for (int j = 0; j < 4; ++j) {
    float* corner = &shared.results[layer][row + j / 2 * kFragment][column + j % 2 * kFragment];
    wmma::store_matrix_sync(corner, sums[j], kResultPitch, wmma::mem_row_major);
  }
  __syncthreads();
  for (int at = threadIdx.x * kPack<float>; at < kSide * kSide; at += kThreads * kPack<float>) {
    const int r = at / kSide, c = at % kSide;
    if (top + r >= x.out.rows || left + c >= x.out.columns) continue;
    Pack<float> sum = read_whole<float>(&shared.results[0][r][c]);
    const Pack<float> other = read_whole<float>(&shared.results[1][r][c]);
    STUDENT_EACH(float, e) sum[e] += other[e];
    write(wide_at<float>(x.out.matrix, top + r, left + c), int(x.out.columns) - left - c, sum);
  }
}

// The first `split` blocks make the first product.
STUDENT_KERNEL(2) product_kernel(Product first, Product second, int split) {
  __shared__ Shared shared;
  const bool is_first = int(blockIdx.x) < split;
  const Product x = is_first ? first : second;
  const int block = is_first ? blockIdx.x : blockIdx.x - split;
  if (x.a.transposed) {
    multiply_square<false, false>(x, block, shared);  // tile' * features
  } else if (x.b.transposed) {
    multiply_square<true, true>(x, block, shared);  // features * means'
  } else {
    multiply_square<true, false>(x, block, shared);  // tile * means
  }
}

// Panels are read in whole packs. A tile's last one is filled up with zeros.
bool is_small_fp16(const Operand& x) {
  return x.matrix.dtype == Dtype::kF16 && x.matrix.pitch % kHalves == 0 &&
         reinterpret_cast<uintptr_t>(x.matrix.data) % sizeof(uint4) == 0 &&
         std::max(x.rows, x.columns) <= kMostSide;
}

bool is_small(const Product& x) {
  return is_small_fp16(x.a) && is_small_fp16(x.b) &&
         x.a.rows * x.a.columns * x.out.columns <= kMostVolume;
}

int squares(const Product& x) {
  return int(ceil_div(x.out.rows, kSide) * ceil_div(x.out.columns, kSide));
}

}  // namespace

template <class T>
void CudaKernels<T>::multiply(Runtime& runtime, const Product* products, int count) {
  if (count == 0 || !std::all_of(products, products + count, is_small)) {
    return Kernels<T>::multiply(runtime, products, count);
  }
  const Product &first = products[0], &second = products[count - 1];
  stream_.launch(product_kernel, squares(first) + (count == 2 ? squares(second) : 0), first, second,
                 squares(first));
}

template class CudaKernels<float>;
template class CudaKernels<double>;

}  // namespace student::cuda
