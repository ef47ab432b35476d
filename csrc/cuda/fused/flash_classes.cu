// The flash design's backward pass. A block takes bands of classes along a group of rows, and gives
// each class's gradients but for the slots: G' x through the normalisation, with G = c E, and that
// of n.
//
// Each class has a shift of its own, so a rare or far one keeps all its digits.
#include "cuda/common/pulls.cuh"
#include "cuda/common/scale.cuh"
#include "cuda/fused/flash.cuh"

namespace student::cuda {
namespace {

// The note about 64 rows of the batch.
struct alignas(16) RowLevels {
  float level[kPanel], sign[kPanel];
  Flag negative;

  STUDENT_DEVICE void store(unsigned thread, RowLevel row) {
    level[thread] = row.level, sign[thread] = row.sign;
    negative.store(thread, row.sign < 0);
  }
};

// A cell is G over a constant of its class, and its weight is v times the slope of z in n, over
// another. By `slopes`, that weight is -v ln(s v) / 2 less a constant, where s is the class's
// `stretch`. So the quick formula works with s v in place of v.
struct alignas(16) Class {
  float drop;
  float rate, first, second;  // if careful, the rate and the two slopes of `slopes`

  STUDENT_DEVICE static float stretch(const Problem<float>& p, ClassTerms<float> terms) {
    return exp2f(-2 * kLog2E * (terms.peak_slope + 0.5f + p.delta * terms.inv_dof));
  }

  // A warp keeps to one formula, so the two share these fields.
  STUDENT_DEVICE static Class of(const Problem<float>& p, ClassTerms<float> terms, bool careful) {
    const Curve curve = Curve::of(p.spec.scale, terms);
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
    const Curve curve = Curve::of(p.spec.scale, terms);
    if (careful) return {curve.peak, curve.inv_gain};
    const float s = stretch(p, terms);
    return {curve.peak + curve.drop * __log2f(s), -kLn2 / 2 * curve.inv_gain / s};
  }
};

// The note about 64 classes of the block's band.
struct BandNote {
  struct Entry {
    Class formula;
    Cell constants;
    NextSlot next;
    Outlet outlet;
    float to_gradient;
    bool careful, is_short;

    // A class from `end` on has E = 0. All of a warp's lanes call it.
    STUDENT_DEVICE static Entry of(const Problem<float>& p, int k, int end, float from_tile,
                                   NextSlot next, Outlet outlet) {
      const ClassTerms<float> terms = terms_before(p, k, end);
      const bool careful = any_lane(needs_care(terms.inv_dof));
      const int held = min(k, end - 1);
      return {Class::of(p, terms, careful),
              Class::constants(p, terms, careful),
              next,
              outlet,
              from_tile * p.inv_norm[held],
              careful,
              p.deficit[held] != 0};
    }
  };
  Entry classes[kPanel];

  STUDENT_DEVICE void store(unsigned thread, const Entry& own) { classes[thread] = own; }
};

struct ClassSide {
  using Note = RowLevels;
  const Pulls<float>& pulls;
  int first;  // this thread's class in its row 0, among those held here
  Class classes[2];
  NextSlot next[2];
  bool careful;

  STUDENT_DEVICE Marks find(const Note&, Slab&, int left) {
    Marks marks{any_lane(min(next[0].row, next[1].row) < left + kPanel), careful};
    if (!marks.any_slot) return marks;
    STUDENT_ROWS(r) {
#pragma unroll 1
      for (; next[r].row < left + kPanel;
           next[r] = NextSlot::of(pulls, first + 8 * r, next[r].at + 1)) {
        marks.hidden[r] |= Slab::bit_of(next[r].row - left);
      }
    }
    __syncwarp();
    return marks;
  }

  template <bool kCareful>
  STUDENT_DEVICE Cell cell(const Note& rows, float cos, int r, int column) const {
    return classes[r].at<kCareful>(cos, rows.level[column]);
  }

  STUDENT_DEVICE bool has_signs(const Note& rows) const { return any_lane(rows.negative.is_set()); }
  STUDENT_DEVICE float sign(const Note& rows, int column) const { return rows.sign[column]; }
};

template <int kSlabs>
STUDENT_RING_KERNEL flash_classes_kernel(STUDENT_ARGUMENT FlashOperands operands, Problem<float> p,
                                         Gradients<float> g, Chunk chunk, Backward<float> backward,
                                         const RowLevel* levels, int rows, int length) {
  if (!kFlashes<kSlabs>) return __trap();
  const int group = blockIdx.y, begin = group * rows, end = min(begin + rows, int(p.batch));
  const auto for_bands = [&](auto use) {
    const int last = min((int(blockIdx.x) + 1) * length, int(chunk.width));
#pragma unroll 1
    for (int top = blockIdx.x * length; top < last; top += kBand) use(top);
  };
  const auto copy = [&](Feed& feed) {
    for_bands([&](int top) { operands.copy<kSlabs>(feed, top, begin, end); });
  };
  const auto write = [&](Feed& feed) {
    const float from_tile = TileScale<float>(p, g, backward).from_tile;
    const auto load = [&](int i) { return i < end ? levels[i] : RowLevel{-INFINITY, 1}; };
    SlotFinder slots;
    for_bands([&](int top) {
#pragma unroll 1
      for (int c = top + writer(); c < top + kBand; c += kPanel) {
        const int k = int(chunk.first) + c;
        const NextSlot next =
            c < chunk.width ? slots.find(backward.pulls, k, begin) : NextSlot{0, INT_MAX};
        feed.held_notes.write<BandNote>(
            BandNote::Entry::of(p, k, int(chunk.first + chunk.width), from_tile, next,
                                outlet_of(g, chunk, backward, group, c, next)));
      }
      feed.notes.write_all<RowLevels>(begin, end, load);
    });
  };
  run_roles(operands.rings, copy, write, [&](Feed& feed) {
    for_bands([&](int top) {
      const auto* own = feed.held_notes.take_band<BandNote>().classes + Slab::row(0) % kPanel;
      ClassSide side{backward.pulls,
                     int(chunk.first) + top + Slab::row(0),
                     {own[0].formula, own[8].formula},
                     {own[0].next, own[8].next},
                     any_lane(own[0].careful)};
      Flash<kSlabs> flash;
      flash.run(feed, side, begin, end);
      STUDENT_ROWS(r) flash.project(r, !own[8 * r].is_short);
      fence_for_copies(), feed.held.give_back();
      STUDENT_ROWS(r) {
        const Cell constants = own[8 * r].constants;
        const float factor = exp2f(flash.shift[r] + constants.lg2);
        flash.write(r, factor * own[8 * r].to_gradient, own[8 * r].outlet, int(p.dim),
                    g.means.dtype);
        const int c = top + Slab::row(r);
        if (c >= chunk.width || Slab::place() != 0) continue;
        backward.dof_parts[group * chunk.width + c] = factor * (flash.sum[r] * constants.weight);
      }
      feed.held_notes.give_back_band();
    });
  });
}

}  // namespace

void FusedStep::flash_classes(const Gradients<float>& g, const Chunk& chunk, const RowLevel* levels,
                              int rows) {
  const FlashOperands operands{
      Panels::of(card_, p_.operand_means.from_row(chunk.first), chunk.width),
      Panels::of(card_, p_.unit_features, p_.batch),
      flash_rings(card_, p_.dim, sizeof(BandNote), sizeof(RowLevels))};
  const int64_t blocks = std::max(card_.processors / backward_.groups, 1);
  const int length = int(round_up(ceil_div(chunk.width, blocks), kBand));  // a block's classes
  stream_.launch(STUDENT_FLASH_KERNEL(flash_classes_kernel, p_.dim),
                 operands.rings.grid(ceil_div(chunk.width, length), backward_.groups), operands, p_,
                 g, chunk, backward_, levels, rows, length);
}

}  // namespace student::cuda
