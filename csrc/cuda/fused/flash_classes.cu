// The flash design's backward pass. A block takes 128 classes and a group of rows, and gives each
// class's gradients but for the slots: G' x through the normalisation, with G = c E, and that of n.
//
// Each class has a shift of its own, so a rare or far one keeps all its digits.
#include "cuda/common/pulls.cuh"
#include "cuda/common/scale.cuh"
#include "cuda/fused/flash.cuh"

namespace student::cuda {
namespace {

// Those of a slab's rows of the batch, by its columns.
struct RowLevels {
  alignas(8) float level[Slab::kWidth], sign[Slab::kWidth];
  bool negative[Slab::kWidth / kWarp];  // in any row of a warp that stores
};

// A cell is G over a constant of its class, and its weight is v times the slope of z in n, over
// another. By `slopes`, that weight is -v ln(s v) / 2 less a constant, where s is the class's
// `stretch`. So the quick formula works with s v in place of v.
struct Class {
  float drop;
  float rate, first, second;  // if careful, the rate and the two slopes of `slopes`

  STUDENT_DEVICE static float stretch(const Problem<float>& p, ClassTerms<float> terms) {
    return exp2f(-2 * kLog2E * (terms.peak_slope + 0.5f + p.delta * terms.inv_dof));
  }

  // A warp keeps to one formula, so the two share these registers.
  STUDENT_DEVICE static Class of(const Problem<float>& p, ClassTerms<float> terms, bool careful) {
    const Curve curve = Curve::of(p, terms);
    const float w_slope = p.delta * terms.inv_dof, s = stretch(p, terms);
    if (careful) return {curve.drop, curve.rate, terms.peak_slope, w_slope};
    return {curve.drop, s * curve.rate, s + s * curve.rate, 2 * kLog2E * s * (0.5f + w_slope)};
  }

  template <bool kCareful>
  STUDENT_DEVICE Cell at(float cos, float level) const {
    if constexpr (kCareful) {
      const float u = rate * gap_of(cos), v = 1 + u, log_v = fast_log1p(u);
      const float weight = v * (first - 0.5f * log1p_excess(log_v, u / v)) + second * u;
      return {level - drop * kLog2E * log_v, weight};
    }
    const float s_v = first - rate * cos, lg2 = __log2f(s_v);
    return {level - drop * lg2, s_v * lg2 + second};
  }

  // The two constants: the logarithm of the first, and the second over the gain.
  STUDENT_DEVICE static Cell constants(const Problem<float>& p, ClassTerms<float> terms,
                                       bool careful) {
    const Curve curve = Curve::of(p, terms);
    if (careful) return {curve.peak, curve.inv_gain};
    const float s = stretch(p, terms);
    return {curve.peak + curve.drop * __log2f(s), -kLn2 / 2 * curve.inv_gain / s};
  }
};

// A class's first slot that is still to come: its place among the sorted ones, and its row.
struct NextSlot {
  int at;
  int row;  // INT_MAX if there is none
};

struct ClassSide {
  using Terms = RowLevels;
  const Problem<float>& p;
  const Pulls<float>& pulls;
  const RowLevel* levels;
  int first, end;  // this thread's class in its row 0 and the chunk's end, among those held here
  Class classes[2];
  NextSlot next[2];
  bool careful;

  STUDENT_DEVICE void start(int begin) {
    // Of the lanes that share two classes, the even ones search for the first.
    const int k = first + 8 * (lane() % 2);
    const int found = leading(int(pulls.count), [&](int at) {
      const Pull<float>& pull = pulls.sorted[at];
      return (int(pull.k) < k) | ((int(pull.k) == k) & (int(pull.row) < begin));
    });
    careful = any_lane(needs_care(terms_before(p, k, end).inv_dof));
    STUDENT_ROWS(r) {
      classes[r] = Class::of(p, terms_before(p, first + 8 * r, end), careful);
      go_to(r, __shfl_sync(kAllLanes, found, lane() / 2 * 2 + r));
    }
  }

  STUDENT_DEVICE RowLevel load(unsigned thread, int left) const {
    const int i = left + packed_order(thread);
    return i < int(p.batch) ? levels[i] : RowLevel{-INFINITY, 1};
  }

  STUDENT_DEVICE void store(Terms& rows, unsigned thread, RowLevel row) const {
    rows.level[thread] = row.level, rows.sign[thread] = row.sign;
    const bool any = any_lane(row.sign < 0);
    if (thread % kWarp == 0) rows.negative[thread / kWarp] = any;
  }

  STUDENT_DEVICE bool find(Slab& cosines, int left, unsigned (&hidden)[2]) {
    hidden[0] = hidden[1] = 0;
    if (!any_lane(min(next[0].row, next[1].row) < left + Slab::kWidth)) return false;
    STUDENT_ROWS(r) {
#pragma unroll 1
      for (; next[r].row < left + Slab::kWidth; go_to(r, next[r].at + 1)) {
        hidden[r] |= cosines.bit_of_packed(next[r].row - left);
      }
    }
    __syncwarp();
    return true;
  }

  STUDENT_DEVICE bool wants_care(const Terms&, unsigned) const { return careful; }

  template <bool kCareful>
  STUDENT_DEVICE Cell cell(const Terms& rows, Slab& cosines, int r, int c) const {
    return classes[r].at<kCareful>(cosines.at(r, c), rows.level[cosines.column(c)]);
  }

  STUDENT_DEVICE bool have_signs(const Terms& rows, unsigned thread) const {
    return any_lane(rows.negative[thread % (Slab::kWidth / kWarp)]);
  }

  STUDENT_DEVICE float sign(const Terms& rows, int column) const { return rows.sign[column]; }

 private:
  STUDENT_DEVICE void go_to(int r, int at) {
    const int k = first + 8 * r;
    const bool own = k < end && at < pulls.count && pulls.sorted[at].k == k;
    next[r] = {at, own ? int(pulls.sorted[at].row) : INT_MAX};
  }
};

// The first `sorting` blocks sort the slots instead.
STUDENT_KERNEL(1)
levels_kernel(Problem<float> p, Gradients<float> g, Backward<float> backward, RowLevel* levels,
              unsigned sorting) {
  __shared__ int64_t keys[kRun];
  if (blockIdx.x < sorting) return sort_run(p, g, backward, blockIdx.x, keys);
  const int64_t i = thread_index(blockIdx.x - sorting);
  if (i >= p.batch) return;
  const float factor = TileScale<float>(p, g, backward).of_rest(p, g, i);
  const float level = __log2f(fabsf(factor)) - p.row[i].top * kLog2E;
  levels[i] = {level + kLevelBias, factor < 0 ? -1.0f : 1.0f};
}

template <int kSquares>
STUDENT_KERNEL(1)
flash_classes_kernel(Problem<float> p, Gradients<float> g, Chunk chunk, Backward<float> backward,
                     const RowLevel* levels, int rows) {
  const int top = blockIdx.x * kSide, group = blockIdx.y, begin = group * rows;
  ClassSide side{p, backward.pulls, levels, int(chunk.first) + top + Square::row_of(threadIdx.x, 0),
                 int(chunk.first + chunk.width)};
  Flash<kSquares> flash;
  flash.run(side, {p.operand_means.from_row(chunk.first), chunk.width, p.dim},
            {p.unit_features, p.batch, p.dim}, top, begin, min(begin + rows, int(p.batch)));
  STUDENT_ROWS(r) {
    const int64_t c = top + Square::row_of(threadIdx.x, r), at = group * chunk.width + c;
    const int64_t k = chunk.first + at_most(c, chunk.width - 1);
    flash.project(r, p.deficit[k] == 0);
    if (c >= chunk.width) continue;
    const Cell constants = Class::constants(p, p.terms(k), side.careful);
    const float factor = exp2f(flash.shift[r] + constants.lg2);
    const float to_gradient = TileScale<float>(p, g, backward).from_tile * p.inv_norm[k];
    if (g.means.data) flash.write(r, factor * to_gradient, g.mean_part, at);
    if (threadIdx.x % Square::kLanes != 0) continue;
    backward.dof_parts[at] = factor * (flash.sum[r] * constants.weight);
  }
}

}  // namespace

const RowLevel* FusedStep::find_levels(const Gradients<float>& g) {
  const unsigned sorting = begin_pulls(p_, g);
  RowLevel* levels = scratch<RowLevel>(p_.batch);
  stream_.launch(levels_kernel, sorting + ceil_div(p_.batch, kThreads), p_, g, backward_, levels,
                 sorting);
  merge_pulls(p_, g);
  return levels;
}

void FusedStep::flash_classes(const Gradients<float>& g, const Chunk& chunk, const RowLevel* levels,
                              int rows) {
  const Grid grid(ceil_div(chunk.width, kSide), backward_.groups, flash_bytes(p_.dim));
  stream_.launch(flash_squares(p_.dim) == 1 ? flash_classes_kernel<1> : flash_classes_kernel<2>,
                 grid, p_, g, chunk, backward_, levels, rows);
}

}  // namespace student::cuda
