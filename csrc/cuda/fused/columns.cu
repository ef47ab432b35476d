// The kept design's pass over E in the backward pass. With G = c E, it sums two things over each
// class's rows: the gradient of n, and along = sum of G cos, which the normalisation takes out of
// the mean's gradient. Both need v, which is read back from E.
//
// A block takes 256 classes and a group of rows. The launch's other blocks sort the slots, and make
// the two products' bf16 operands.
#include "cuda/common/pulls.cuh"
#include "cuda/common/scale.cuh"
#include "cuda/fused/cells.cuh"
#include "cuda/fused/step.h"

namespace student::cuda {
namespace {

constexpr int kStrip = kWarp * kPack<float>;
static_assert(kStrip == kThreads);

// A block takes its rows in rounds of this many.
constexpr int kRound = 2 * kThreads;

// A block that converts means takes this many packs for each thread.
constexpr int kConverted = 8;

struct Columns {
  unsigned sort_blocks, scaled_blocks, mean_blocks;  // these come first, in this order
  int strips, rows;                                  // `rows` is the length of a group
  float guess;
  Matrix scaled, means;
  Teams teams;  // for `scaled`
  int64_t mean_packs;
};

// lg2(v) = offset - slope * lg2(E), for an E that is kept with the guessed shift.
struct alignas(8) Inverse {
  float offset, slope;
};

struct alignas(8) RowFactor {
  float c, shift;  // less the guess
};

// Over some rows, the sums of G, G v and G v lg2(v). A class with a large n, where those would
// cancel, has the sums of G, G (v - 1) and G (v ln(v) - v + 1).
struct ColumnSums {
  float plain, first, second;
};

struct Shared {
  Inverse classes[kPack<float>][kWarp];
  bool series[kStrip];
  RowFactor rows[kRound];
  alignas(16) float sums[kWarps][3][kStrip];
};

STUDENT_DEVICE void add_with_care(ColumnSums& sums, Inverse of, bool series, RowFactor row,
                                  float e) {
  const float lg2_v = fminf(of.offset - of.slope * (__log2f(e) + row.shift), 64);  // E may be 0
  float first = exp2f(lg2_v), second = first * lg2_v;
  if (series) {
    const float x = lg2_v * kLn2;
    first = x * (1 + x * (1.0f / 2 + x * (1.0f / 6 + x * (1.0f / 24))));
    second = x * x * (1.0f / 2 + x * (1.0f / 3 + x * (1.0f / 8)));
  }
  const float g = row.c * e;
  sums = {sums.plain + g, sums.first + g * first, sums.second + g * second};
}

// For a common n and shift. Its second sum has lg2(E) in the place of lg2(v).
STUDENT_DEVICE void add_quickly(ColumnSums& sums, Inverse of, RowFactor row, float e) {
  const float lg2_e = fmaxf(__log2f(e), -1000);
  const float g_v = row.c * exp2f(of.offset + (1 - of.slope) * lg2_e);
  sums = {sums.plain + row.c * e, sums.first + g_v, sums.second + g_v * lg2_e};
}

// This warp's share of `count` rows, whose factors are in shared memory. `from` is this lane's pack
// in the first of them.
template <bool kCareful>
STUDENT_DEVICE void sum_rows(ColumnSums (&sums)[kPack<float>], const Shared& shared,
                             const char* from, unsigned pitch_bytes, int count) {
  constexpr int kAhead = kCareful ? 2 : 8;  // loads in flight
  Inverse classes[kPack<float>];
  STUDENT_EACH(float, e) classes[e] = shared.classes[e][lane()];
#pragma unroll 1
  for (int row = warp(); row < count; row += kAhead * kWarps) {
    uint4 packs[kAhead];
    STUDENT_UNROLL for (int j = 0; j < kAhead; ++j) {
      const unsigned own = min(row + j * kWarps, count - 1);  // beyond that, c is 0
      packs[j] = *reinterpret_cast<const uint4*>(from + uint64_t{own} * pitch_bytes);
    }
    STUDENT_UNROLL for (int j = 0; j < kAhead; ++j) {
      const RowFactor factor = shared.rows[row + j * kWarps];
      const uint32_t pairs[] = {packs[j].x, packs[j].y, packs[j].z, packs[j].w};
      STUDENT_EACH(float, e) {
        const float kept = bit_cast<float>(e % 2 ? pairs[e / 2] & 0xffff0000 : pairs[e / 2] << 16);
        const bool series = shared.series[lane() * kPack<float> + e];
        kCareful ? add_with_care(sums[e], classes[e], series, factor, kept)
                 : add_quickly(sums[e], classes[e], factor, kept);
      }
    }
  }
  STUDENT_EACH(float, e) {
    ColumnSums& own = sums[e];
    if (!kCareful) own.second = classes[e].offset * own.first - classes[e].slope * own.second;
  }
}

STUDENT_DEVICE void sum_strip(const Problem<float>& p, const Gradients<float>& g,
                              const Chunk& chunk, const Backward<float>& backward,
                              const Columns& columns, unsigned block, Shared& shared) {
  const int left = block % columns.strips * kStrip, group = block / columns.strips;
  const int own = left + threadIdx.x, column = left + lane() * kPack<float>;
  const auto own_terms = [&] {
    return terms_before(p, chunk.first + own, chunk.first + chunk.width);
  };
  {
    const Curve curve = Curve::of(p, own_terms());
    const float offset = own < chunk.width ? (curve.peak - columns.guess) / curve.drop : 0;
    shared.classes[threadIdx.x % kPack<float>][threadIdx.x / kPack<float>] = {offset,
                                                                              1 / curve.drop};
    shared.series[threadIdx.x] = needs_series(own_terms().inv_dof);
  }

  const int begin = group * columns.rows, end = min(begin + columns.rows, int(p.batch));
  float plain = 0, of_u = 0, of_excess = 0;
#pragma unroll 1
  for (int first = begin; first < end; first += kRound) {
    bool careful = shared.series[threadIdx.x];
#pragma unroll 1
    for (int row = threadIdx.x; row < kRound; row += kThreads) {
      const int i = first + row;
      RowFactor factor{0, 0};
      if (i < end) {
        factor = {TileScale<float>(p, g, backward).of_kept(p, g, i),
                  p.row[i].shift - columns.guess};
      }
      shared.rows[row] = factor;
      careful |= factor.shift != 0;
    }
    careful = __syncthreads_or(careful);

    ColumnSums sums[kPack<float>] = {};
    const char* from = static_cast<const char*>(g.tile.at(first, column));
    const unsigned pitch_bytes = 2 * unsigned(g.tile.pitch);
    const int count = column < chunk.width ? min(end - first, kRound) : 0;
    careful ? sum_rows<true>(sums, shared, from, pitch_bytes, count)
            : sum_rows<false>(sums, shared, from, pitch_bytes, count);
    STUDENT_EACH(float, e) {
      const int c = lane() * kPack<float> + e;
      shared.sums[warp()][0][c] = sums[e].plain;
      shared.sums[warp()][1][c] = sums[e].first;
      shared.sums[warp()][2][c] = sums[e].second;
    }
    __syncthreads();
    STUDENT_UNROLL for (const auto& of_warp : shared.sums) {
      plain += of_warp[0][threadIdx.x];
      of_u += of_warp[1][threadIdx.x];
      of_excess += of_warp[2][threadIdx.x];
    }
  }
  if (own >= chunk.width) return;
  const ClassTerms<float> terms = own_terms();
  if (!needs_series(terms.inv_dof)) of_u -= plain, of_excess = kLn2 * of_excess - of_u;

  // d(loss)/dz is G v / gain, and v times the slope of z in n is linear in the three.
  const Curve curve = Curve::of(p, terms);
  const float dof =
      terms.peak_slope * (plain + of_u) + p.delta * terms.inv_dof * of_u - of_excess / 2;
  backward.dof_parts[group * chunk.width + own] = dof * curve.inv_gain;
  backward.along_parts[group * chunk.width + own] = plain - of_u / curve.rate;
}

// A team takes one unit feature, times its row's c, to bf16.
STUDENT_DEVICE void scale_features(const Problem<float>& p, const Gradients<float>& g,
                                   const Backward<float>& backward, const Columns& columns,
                                   unsigned block) {
  const int64_t i = columns.teams.row(block);
  if (i >= p.batch) return;
  const float c = TileScale<float>(p, g, backward).of_kept(p, g, i);
  columns.teams.for_packs<float>(p.dim, [&](int64_t column, int) {
    Pack<float> pack = read_whole<float>(wide_at<__half>(p.unit_features, i, column));
    STUDENT_EACH(float, e) pack[e] *= c;
    write_whole(wide_at<__nv_bfloat16>(columns.scaled, i, column), pack);
  });
}

// From fp16 to bf16.
STUDENT_DEVICE void convert_packs(const uint4* from, uint4* to, int64_t count, unsigned block) {
  const int64_t first = thread_index(int64_t{block} * kConverted);
  const int left = int(at_most<int64_t>(count - first, kConverted * kThreads));
  const auto convert = [](uint32_t pair) {
    const float2 wide = __half22float2(bit_cast<__half2_raw>(pair));
    return pair_of<Dtype::kBF16>(wide.x, wide.y);
  };
  uint4 packs[kConverted];
  STUDENT_UNROLL for (int j = 0; j < kConverted; ++j) {
    if (j * kThreads < left) packs[j] = from[first + j * kThreads];
  }
  STUDENT_UNROLL for (int j = 0; j < kConverted; ++j) {
    if (j * kThreads >= left) return;
    const auto [x, y, z, w] = packs[j];
    to[first + j * kThreads] = {convert(x), convert(y), convert(z), convert(w)};
  }
}

STUDENT_KERNEL(2)
columns_kernel(Problem<float> p, Gradients<float> g, Chunk chunk, Backward<float> backward,
               Columns columns) {
  __shared__ union {
    Shared strip;
    int64_t keys[kRun];
  } shared;
  unsigned block = blockIdx.x;
  if (block < columns.sort_blocks) return sort_run(p, g, backward, block, shared.keys);
  if ((block -= columns.sort_blocks) < columns.scaled_blocks) {
    return scale_features(p, g, backward, columns, block);
  }
  if ((block -= columns.scaled_blocks) < columns.mean_blocks) {
    return convert_packs(static_cast<const uint4*>(p.operand_means.at(chunk.first)),
                         static_cast<uint4*>(columns.means.data), columns.mean_packs, block);
  }
  sum_strip(p, g, chunk, backward, columns, block - columns.mean_blocks, shared.strip);
}

}  // namespace

void FusedStep::sum_columns(const Gradients<float>& g, const Chunk& chunk, const Matrix& scaled,
                            const Matrix& means) {
  Columns columns{};
  columns.guess = guess_, columns.scaled = scaled, columns.means = means;
  columns.teams = Teams::for_rows_of<float>(p_.dim);
  columns.mean_packs = p_.padded(chunk.width) * means.pitch / kHalfPack;  // 0 if absent
  if (chunk.first == 0) columns.sort_blocks = begin_pulls(p_, g);
  if (scaled.data) columns.scaled_blocks = unsigned(columns.teams.blocks(p_.batch));
  columns.mean_blocks = unsigned(ceil_div(columns.mean_packs, kConverted * kThreads));
  int64_t blocks = int64_t{columns.sort_blocks} + columns.scaled_blocks + columns.mean_blocks;
  if (g.means.data || g.dof) {
    columns.strips = int(ceil_div(chunk.width, kStrip));
    const int64_t groups = std::max<int64_t>(8 * card_.processors / columns.strips, 1);
    columns.rows = int(round_up(ceil_div(p_.batch, groups), kSide));
    backward_.groups = int(ceil_div(p_.batch, columns.rows));
    backward_.dof_parts = room_for_parts(2 * backward_.groups * chunk.width);
    backward_.along_parts = backward_.dof_parts + backward_.groups * chunk.width;
    blocks += columns.strips * backward_.groups;
  }
  stream_.launch(columns_kernel, blocks, p_, g, chunk, backward_, columns);
  if (columns.sort_blocks > 0) merge_pulls(p_, g);
}

}  // namespace student::cuda
