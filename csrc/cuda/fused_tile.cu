// The tile in one kernel: cos' = mu x' on the tensor cores, and from there to G' in fp16.
//
// It is the sweep transposed. A block takes 128 classes and walks along a part of the rows, so the
// sums over the rows run within a thread. There are two: the gradient of n, and
// along = sum_i G cos, which the means' normalisation takes out of G' x.
#include "cuda/fused_cells.cuh"
#include "cuda/pulls.cuh"
#include "cuda/scale.cuh"

namespace student::cuda {
namespace {

// What rest_grad needs of a Row, in the tile's scale. Only the bounded link has higher powers of f.
template <bool kLinear>
struct alignas(16) RowTerms {
  static constexpr int kCoefficients = kLinear ? 2 : kMoments<float> + 1;
  float top = 3e38f;  // in base 2. An ignored row keeps these values, and has dz = 0
  float lead_grad = 0, coefficient[kCoefficients] = {};

  // Where no column of the rest leads, f is taken a quarter as large. Then f > 1/2 is a leader.
  STUDENT_DEVICE void set(const Row<float>& row, float factor) {
    const float lg2_shrink = row.lead_above < 1 ? 0 : 2, shrink = row.lead_above < 1 ? 1 : 4;
    top = row.top * kLog2E + lg2_shrink;
    lead_grad = factor * row.lead_grad;
    STUDENT_UNROLL for (int j = 0; j < kCoefficients; ++j, factor *= shrink) {
      coefficient[j] = factor * row.coefficient[j];
    }
  }

  STUDENT_DEVICE float grad(float lg2_z) const {
    const float f = exp2f(lg2_z - top);
    float sum = coefficient[kCoefficients - 1];
    STUDENT_UNROLL for (int j = kCoefficients - 2; j >= 0; --j) sum = sum * f + coefficient[j];
    return f > 0.5f ? lead_grad : sum;
  }
};

struct alignas(8) Boost {
  float grad = 0;
  unsigned k = kSide;  // among the block's classes
};

// A square's rows of the batch, by its columns.
template <bool kLinear>
struct Rows {
  RowTerms<kLinear> terms[kSide];
  Boost boosts[kSide];
  alignas(4) uint8_t slots[kSide / 8][kSide];  // a bit for each of the block's classes

  // `top` is the block's first class, among those held here.
  STUDENT_DEVICE void fill(const Problem<float>& p, const Gradients<float>& g,
                           const Backward<float>& backward, int64_t top, int left) {
    const int c = fresh_thread();
    if (whole_warp(c >= kSide)) return;
    const int64_t i = left + packed_order(c), first = p.offset + top;
    RowTerms<kLinear> own;
    Boost boost;
    STUDENT_UNROLL for (int byte = 0; byte < kSide / 8; ++byte) slots[byte][c] = 0;
    if (i < p.batch && p.row[i].counted) {
      const float factor = TileScale<float>(p, g, backward).of_row(p, g, i);
      own.set(p.row[i], factor);
      if (const uint64_t k = p.row[i].boost_class - first; k < kSide) {
        boost = {factor * p.row[i].boost, unsigned(k)};
      }
#pragma unroll 1
      for (int j = 0; j < p.slots; ++j) {
        const uint64_t k = p.slot[i * p.slots + j].label - first;
        if (k < kSide) slots[k / 8][c] |= 1 << k % 8;
      }
    }
    terms[c] = own, boosts[c] = boost;
  }

  // Between them, a warp's lanes look at all the slots in its row r.
  STUDENT_DEVICE bool has_slot(unsigned thread, int r) const {
    uint32_t four;
    memcpy(&four, __builtin_assume_aligned(&slots[thread / kWarp * 2 + r][thread % kWarp * 4], 4),
           4);
    return four != 0;
  }
};

struct alignas(16) Class {
  float peak;                 // in base 2
  float power, rate;          // u = rate * gap
  float peak_slope, w_slope;  // see slopes()
  float dof, along;           // over the rows so far
  bool careful;

  STUDENT_DEVICE static Class of(const Problem<float>& p, const Chunk& chunk, int c) {
    ClassTerms<float> t{kOutside<float>, 0, 1, 0, 1};
    if (c < chunk.width) t = p.terms(chunk.first + c);
    const float rate = p.spec.scale * t.inv_dof, w_slope = p.delta * t.inv_dof;
    return {t.peak * kLog2E, t.power, rate, t.peak_slope,
            w_slope,         0,       0,    p.spec.term == Term::kJNPL || needs_series(t.inv_dof)};
  }
};

template <bool kLinear>
struct Shared {
  Rows<kLinear> rows;
  Class classes[kSide];
};

// Saturates, and keeps NaN.
STUDENT_DEVICE uint32_t to_halves(float low, float high) {
  uint32_t pair;
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ > 1200
  asm("cvt.rn.satfinite.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
#else
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  asm("min.NaN.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(0x7bff7bffu));
  asm("max.NaN.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(0xfbfffbffu));
#endif
  return pair;
}

STUDENT_DEVICE void store_if(bool wanted, __half* to, const uint32_t (&pairs)[4]) {
  if (!wanted) return;
  asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(__cvta_generic_to_global(to)),
               "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3]));
}

// Writes row r of the square's G' from `to` on, as far as `wanted` rows of the batch.
template <bool kLinear>
STUDENT_DEVICE void differentiate(const Problem<float>& p, Shared<kLinear>& shared, Square& cosines,
                                  int r, __half* to, int wanted) {
  const unsigned own = cosines.row(r);
  Class& of = shared.classes[own];
  const float peak = of.peak, power = of.power, rate = of.rate;
  const bool needs_care =
      __any_sync(kAllLanes, of.careful || shared.rows.has_slot(cosines.thread, r));

  // The slope in n is linear in 1, w and log1p_excess, so three sums of dz give it. Only a careful
  // cell knows of slots, JNPL's boost and a large n; the others sum lg2(1 + u) for the excess.
  float dz_sum = 0, gap_sum = 0, excess_sum = 0, along = 0;
  const auto cell = [&](int c, bool careful) {
    const RowTerms<kLinear> row = shared.rows.terms[cosines.column(c)];
    const float gap = gap_of(cosines.at(r, c)), u = rate * gap, inverse = 1 / (1 + u);
    const float log1p_u = fast_log1p(u), lg2 = careful ? log1p_u * kLog2E : __log2f(1 + u);
    float dz = row.grad(peak - power * lg2);
    const Boost boost = shared.rows.boosts[cosines.column(c)];
    if (careful && boost.k == own) dz += boost.grad;
    if (careful && shared.rows.slots[own / 8][cosines.column(c)] & 1 << own % 8) dz = 0;
    dz_sum += dz;
    gap_sum += dz * inverse * gap;
    excess_sum += dz * (careful ? log1p_excess(log1p_u, u * inverse) : lg2);
    return dz * inverse * (power * rate);
  };

  constexpr int kRunOfCells = kLinear ? 4 : 2;
  uint32_t pairs[4];
  to += cosines.place() * 8, wanted -= cosines.place() * 8;  // by packed_order
  STUDENT_UNROLL for (int first = 0; first < Square::kCells; first += kRunOfCells) {
    float values[kRunOfCells];
    if (needs_care) {
      STUDENT_UNROLL for (int j = 0; j < kRunOfCells; ++j) values[j] = cell(first + j, true);
    } else {
      STUDENT_UNROLL for (int j = 0; j < kRunOfCells; ++j) values[j] = cell(first + j, false);
    }
    STUDENT_UNROLL for (int j = 0, c = first; j < kRunOfCells; j += 2, c += 2) {
      pairs[c / 2 % 4] = to_halves(values[j], values[j + 1]);
      // As rounded: next to a mean, G' x is nearly all `along`, and the two must cancel.
      const float2 rounded = __half22float2(bit_cast<__half2_raw>(pairs[c / 2 % 4]));
      along += rounded.x * cosines.at(r, c);
      along += rounded.y * cosines.at(r, c + 1);
      if (c % 8 == 6) store_if(c / 8 * 32 < wanted, to + c / 8 * 32, pairs);
    }
  }
  const float w_sum = rate * gap_sum;
  if (!needs_care) excess_sum = kLn2 * excess_sum - w_sum;
  const float dof = across_row(of.peak_slope * dz_sum + of.w_slope * w_sum - 0.5f * excess_sum);
  along = across_row(along);
  if (cosines.place() == 0) of.dof += dof, of.along += along;
}

// The first `sorting` blocks sort the slots instead.
template <bool kLinear>
STUDENT_SQUARES_KERNEL fused_tile_kernel(Problem<float> p, Gradients<float> g, Chunk chunk,
                                         Backward<float> backward, Split split, unsigned sorting) {
  if (blockIdx.x < sorting) {
    if (blockIdx.y == 0) sort_runs(p, g, backward.pulls, blockIdx.x, ring_as<int64_t>());
    return;
  }
  const int top = (blockIdx.x - sorting) * kSide, part = blockIdx.y;
  const int begin = part * split.length, end = min(begin + split.length, int(p.batch));
  const int stored = g.features.data || g.means.data ? int(round_up(chunk.width, kHalfPack)) : 0;
  Shared<kLinear>& shared = beside_ring<Shared<kLinear>>();
  if (threadIdx.x < kSide) shared.classes[threadIdx.x] = Class::of(p, chunk, top + threadIdx.x);

  const auto before = [&](int left) {
    shared.rows.fill(p, g, backward, chunk.first + fresh(top), left);
  };
  const auto after = [&](int left, Square& cosines) {
    if (whole_warp(top + cosines.row(0) >= int(chunk.width))) return;
    STUDENT_ROWS(r) {
      const int c = top + cosines.row(r);
      __half* to = wide_at<__half>(g.tile, c, left);
      differentiate(p, shared, cosines, r, to, c < stored ? end - left : 0);
    }
  };
  for_each_square(Panels<true>(p.operand_means.from_row(chunk.first), chunk.width, p.dim),
                  Panels<true, true>(p.unit_features, p.batch, p.dim), top, begin, end, before,
                  after);

  __syncthreads();
  const unsigned own = fresh_thread();
  if (own >= kSide || top + own >= chunk.width) return;
  backward.dof_parts[part * chunk.width + top + own] = shared.classes[own].dof;
  backward.along_parts[part * chunk.width + top + own] = shared.classes[own].along;
}

}  // namespace

void FusedKernels::tile(const Problem<float>& p, const Gradients<float>& g, const Chunk& chunk) {
  const unsigned sorting = begin_tile(p, g, chunk);
  const Split split = Split::of(card_, chunk.width, p.batch, INT64_MAX);
  backward_.groups = split.parts;
  backward_.dof_parts = room_for_parts(2 * split.parts * chunk.width);
  backward_.along_parts = backward_.dof_parts + split.parts * chunk.width;
  const int64_t blocks = sorting + split.bands;
  stream_.launch(!p.bounded() ? fused_tile_kernel<true> : fused_tile_kernel<false>,
                 !p.bounded() ? grid_of_squares<Shared<true>>(card_, blocks, split.parts)
                              : grid_of_squares<Shared<false>>(card_, blocks, split.parts),
                 p, g, chunk, backward_, split, sorting);
  if (sorting > 0) merge_pulls(p, g);
}

}  // namespace student::cuda
