// collect.cu with the means' product inside: a square of G' x goes from the tensor cores to the
// gradient, and so passes through memory once and not three times.
#include "cuda/collect.cuh"
#include "cuda/squares.cuh"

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
  float along[kSide];
};

STUDENT_DEVICE void finish_square(const Problem<float>& p, const Gradients<float>& g,
                                  const Chunk& chunk, const Backward<float>& backward,
                                  unsigned block) {
  const unsigned across = unsigned(ceil_div(p.dim, kSide));
  const int top = block / across * kSide, left = block % across * kSide;
  Classes& classes = beside_ring<Classes>();
  Result& result = *ring_as<Result>();

  const auto before = [&](int) {
    const int c = top + threadIdx.x;
    if (threadIdx.x >= kSide || c >= chunk.width) return;
    classes.along[threadIdx.x] = sum_of_groups(backward, backward.along_parts, chunk, c);
    classes.pulls[threadIdx.x] = range_of(backward.pulls, chunk.first + c);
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
  for_each_square(Panels<true>(g.tile, chunk.width, p.batch),
                  Panels<false>(p.unit_features, p.batch, p.dim), top, left, left + 1, before,
                  after);

  constexpr int kAcross = kSide / kPack<float>;
  const int thread = fresh_thread(), column = thread % kAcross * kPack<float>;
  const int remaining = min(int(p.dim) - left - column, kPack<float>);
  if (remaining <= 0) return;
  const float from_tile = TileScale<float>(p, g, backward).from_tile;
#pragma unroll 1
  for (int row = thread / kAcross; row < min(kSide, int(chunk.width) - top);
       row += kThreads / kAcross) {
    write_mean(p, g, backward.pulls, classes.pulls[row], chunk.first + top + row, left + column,
               remaining, read_whole<float>(result.at(row, column)), classes.along[row], from_tile);
  }
}

STUDENT_SQUARES_KERNEL fused_collect_kernel(Problem<float> p, Gradients<float> g, Chunk chunk,
                                            Backward<float> backward, CollectGrid grid) {
  if (blockIdx.x < grid.blocks()) return collect_all_but_means(p, g, chunk, backward, grid);
  finish_square(p, g, chunk, backward, blockIdx.x - unsigned(grid.blocks()));
}

int64_t squares(const Problem<float>& p, const Chunk& chunk) {
  return ceil_div(chunk.width, kSide) * ceil_div(p.dim, kSide);
}

}  // namespace

// Many rows on few squares would leave the card idle. The library splits them.
bool FusedKernels::collects_mean_product(const Problem<float>& p, const Chunk& chunk) const {
  return p.batch <= 4096 || 2 * squares(p, chunk) >= card_.processors;
}

void FusedKernels::collect(const Problem<float>& p, const Gradients<float>& g, const Chunk& chunk) {
  if (!g.means.data || !collects_mean_product(p, chunk)) return CudaKernels::collect(p, g, chunk);
  const CollectGrid grid = CollectGrid::of(p, g, chunk);
  stream_.launch(fused_collect_kernel,
                 grid_of_squares<Classes>(card_, grid.blocks() + squares(p, chunk)), p, g, chunk,
                 backward_, grid);
}

}  // namespace student::cuda
