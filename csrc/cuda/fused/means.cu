// common/collect.cu with the means' product inside: a square of E' (c x) goes from the tensor cores
// to the gradient, and so passes through memory once and not three times.
#include "cuda/common/collect.cuh"
#include "cuda/common/squares.cuh"
#include "cuda/fused/step.h"

namespace student::cuda {
namespace {

// The square in shared memory, where it changes hands so that a thread gets whole packs.
struct Result {
  float cells[kSide][kSide];

  // The packs are swizzled over the banks.
  STUDENT_DEVICE float* at(int row, int column) { return &cells[row][column ^ row % 4 * 8]; }
};
static_assert(sizeof(Result) <= kLeastStages * kStageBytes);

struct Classes {
  Range pulls[kSide];
  float along[kSide], factor[kSide];  // as write_mean takes them
};

STUDENT_DEVICE void finish_square(const Problem<float>& p, const Gradients<float>& g,
                                  const Chunk& chunk, const Backward<float>& backward,
                                  const Matrix& scaled, unsigned block) {
  const unsigned across = unsigned(ceil_div(p.dim, kSide));
  const int top = block / across * kSide, left = block % across * kSide;
  Classes& classes = beside_ring<Classes>();
  Result& result = *ring_as<Result>();

  const auto before = [&](int) {
    const int c = top + threadIdx.x;
    if (threadIdx.x >= kSide || c >= chunk.width) return;
    const int64_t k = chunk.first + c;
    const float along = sum_of_groups(backward, backward.along_parts, chunk, c);
    classes.along[threadIdx.x] = p.deficit[k] == 0 ? along : 0;
    classes.factor[threadIdx.x] = TileScale<float>(p, g, backward).from_tile * p.inv_norm[k];
    classes.pulls[threadIdx.x] = range_of(backward.pulls, k);
  };
  const auto after = [&](int, Square& square) {
    __syncthreads();  // the ring is free
    STUDENT_ROWS(r) {
      STUDENT_UNROLL for (int c = 0; c < Square::kCells; c += 2) {
        *reinterpret_cast<float2*>(result.at(square.row(r), square.column(c))) = {
            square.at(r, c), square.at(r, c + 1)};
      }
    }
    __syncthreads();
  };
  for_each_square<Dtype::kBF16>(Panels<false>(g.tile, p.batch, chunk.width),
                                Panels<false>(scaled, p.batch, p.dim), top, left, left + 1, before,
                                after);

  constexpr int kAcross = kSide / kPack<float>, kDown = kThreads / kAcross;
  const int thread = fresh_thread(), column = thread % kAcross * kPack<float>;
  const int remaining = min(int(p.dim) - left - column, kPack<float>);
  const int first = thread / kAcross, rows = min(kSide, int(chunk.width) - top);
  if (remaining <= 0) return;
  const auto has_slots = [&](int row) { return classes.pulls[row].begin < classes.pulls[row].end; };

  // Most classes have no slots. For them the fp16 mean will do, and all its loads go out together.
  uint4 means[kSide / kDown];
  STUDENT_UNROLL for (int j = 0; j < kSide / kDown; ++j) {
    const int64_t k = chunk.first + top + min(first + j * kDown, rows - 1);
    means[j] = *reinterpret_cast<const uint4*>(wide_at<__half>(p.operand_means, k, left + column));
  }
  STUDENT_UNROLL for (int j = 0; j < kSide / kDown; ++j) {
    const int row = first + j * kDown;
    if (row >= rows || has_slots(row)) continue;
    const auto mean = bit_cast<Pack<float, __half_raw>>(means[j]);
    Pack<float> grad = read_whole<float>(result.at(row, column));
    STUDENT_EACH(float, e) {
      grad[e] = classes.factor[row] * (grad[e] - classes.along[row] * __half2float(mean[e]));
    }
    store(g.means, chunk.first + top + row, left + column, remaining, grad);
  }
#pragma unroll 1
  for (int row = first; row < rows; row += kDown) {
    if (!has_slots(row)) continue;
    write_mean(p, g, backward.pulls, classes.pulls[row], chunk.first + top + row, left + column,
               remaining, read_whole<float>(result.at(row, column)), classes.along[row],
               classes.factor[row]);
  }
}

STUDENT_SQUARES_KERNEL fused_collect_kernel(Problem<float> p, Gradients<float> g, Chunk chunk,
                                            Backward<float> backward, Matrix scaled,
                                            CollectGrid grid) {
  if (blockIdx.x < grid.blocks()) return collect_all_but_means(p, g, chunk, backward, grid);
  finish_square(p, g, chunk, backward, scaled, blockIdx.x - unsigned(grid.blocks()));
}

}  // namespace

void FusedStep::multiply_and_collect(const Gradients<float>& g, const Chunk& chunk,
                                     const Matrix& scaled) {
  const CollectGrid grid = CollectGrid::of(p_, g, chunk);
  const int64_t squares = ceil_div(chunk.width, kSide) * ceil_div(p_.dim, kSide);
  stream_.launch(fused_collect_kernel, grid_of_squares<Classes>(card_, grid.blocks() + squares), p_,
                 g, chunk, backward_, scaled, grid);
}

}  // namespace student::cuda
