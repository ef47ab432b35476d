// The kept design's sweep: cos = x mu' on the tensor cores, and from there to E and the row sums.
//
// E is stored over 2^shift, and a row's parts must agree on the shift before any has seen the row.
// So the first launch takes a guess, which is nearly always good, and notes each row's highest E.
// In a second launch, blocks exit at once unless one of their rows needs another shift.
#include "cuda/fused/cosines.cuh"
#include "cuda/fused/rows.cuh"

namespace student::cuda {
namespace {

// The guess will do for a row whose highest E lies between these powers of 2 of it. That leaves
// room in the float range for smaller E below, and for the row's factor c above.
constexpr int kLeastLevel = -50, kMostLevel = 80;

// The quick curves give E over 2^guess, and serve classes for which that is a normal number.
constexpr float kReach = 120;

enum class Round : int { kFirst, kSecond, kAgain };  // the last is for the backward pass

struct Sweep {
  Round round;
  float guess;
  int first;  // class
  Kept kept;  // from that class on
  Part* parts;
};

// For any round but the first. Rows beyond the batch go with its last.
STUDENT_DEVICE float shift_of(const Problem<float>& p, const Sweep& sweep, int i) {
  const float highest = highest_level(p.row[min(i, int(p.batch) - 1)]);
  const bool fits = highest >= sweep.guess + kLeastLevel && highest <= sweep.guess + kMostLevel;
  return fits ? sweep.guess : highest;
}

// What a thread has seen of its two rows.
struct Rows {
  Exceptions exceptions;
  float shift[2], sum[2] = {0, 0};  // `shift` with kLevelBias
  bool shifted;                     // whether any row of the warp has left the guess
  // The highest lg2(E) of the careful cells, with kLevelBias, and the highest E of the others.
  float highest[2] = {0, 0}, most[2] = {0, 0};
  uint16_t* to;  // the thread's place in the next slab's plane
  int rows_left;

  const int place = remembered(Slab::place());

  // Takes in the next slab, whose first class is `left` of the sweep's.
  STUDENT_DEVICE void add(const Problem<float>& p, const Sweep& sweep, int left, Slab& cosines,
                          const Curves& curves) {
    Marks marks = exceptions.find(p, curves, cosines, Cosines::top(), sweep.first + left);
    marks.careful |= shifted;
    const int rows_kept = left < sweep.kept.classes ? rows_left : 0;
    float more[2] = {0, 0};  // added to the long sum one by one, small terms would be lost
    marks.choose([&](auto with_care, auto with_slots) {
      STUDENT_UNROLL for (int first = 0; first < Slab::kCells; first += 8) {
        // It never returns here. But without a branch, ptxas works so far ahead that registers
        // spill.
        if (with_care.value && !any_lane(marks.careful)) return;
        uint32_t pairs[2][4];
        STUDENT_UNROLL for (int c = first; c < first + 8; c += 2) {
          STUDENT_ROWS(r) {
            float e[2];
            STUDENT_UNROLL for (int j = 0; j < 2; ++j) {
              Cell cell =
                  curves.cell<with_care.value>(cosines.at(r, c + j), Slab::column(c + j, place));
              if (with_slots.value) cell = cell.unless(marks.hidden[r], c + j);
              e[j] = exponentiate<with_care.value>(r, cell.lg2);
              more[r] += e[j] * cell.weight;
              if (with_slots.value) e[j] = at_least(e[j], Kept::kNothing);
            }
            pairs[r][c / 2 % 4] = pair_of<Dtype::kBF16>(e[0], e[1]);
          }
        }
        STUDENT_ROWS(r) {
          const auto [x, y, z, w] = pairs[r];
          store_if(8 * r < rows_kept, to + 8 * r * kPanel + 4 * first, uint4{x, y, z, w});
        }
      }
    });
    STUDENT_ROWS(r) sum[r] += more[r];
    to += uint64_t{sweep.kept.batch} * Kept::kPlane;
  }

  template <bool kCareful>
  STUDENT_DEVICE float exponentiate(int r, float lg2) {
    const float e = exp2f(kCareful ? lg2 - shift[r] : lg2);
    if (kCareful) highest[r] = larger_positive(highest[r], lg2);
    if (!kCareful) most[r] = larger_positive(most[r], e);
    return e;
  }

  // Of all the row's cells. All of a warp's lanes call it.
  STUDENT_DEVICE float highest_of(int r) const {
    return across_row(larger_positive(highest[r], __log2f(most[r]) + shift[r]), Max{});
  }
};

template <bool kWide>
STUDENT_RING_KERNEL fused_sweep_kernel(STUDENT_ARGUMENT Cosines cosines, Problem<float> p,
                                       Sweep sweep) {
  const int top = Cosines::top();
  if (sweep.round == Round::kSecond) {
    bool guessed = true;
    STUDENT_UNROLL for (int row = 0; row < kBand; row += kWarp) {
      guessed &= shift_of(p, sweep, top + row + lane()) == sweep.guess;
    }
    if (whole_warp(guessed)) return;  // every warp has looked at all of the block's rows
  }
  const auto load = [&](int k) {
    return Curves::load(p, sweep.first + k, sweep.first + cosines.means.rows, -sweep.guess, kReach);
  };
  cosines.run<kWide, Curves>(load, [&](auto for_slabs) {
    const int begin = Cosines::part() * cosines.split.length, first_row = top + Slab::row(0);
    Rows rows{{p, top, sweep.first + begin}};
    rows.to = sweep.kept.at(first_row, begin / kPanel, 8 * rows.place);
    rows.rows_left = remembered(int(p.batch) - first_row);
    STUDENT_ROWS(r) {
      const bool guesses = sweep.round == Round::kFirst;
      rows.shift[r] = kLevelBias + (guesses ? sweep.guess : shift_of(p, sweep, top + Slab::row(r)));
    }
    const float guessed = kLevelBias + sweep.guess;
    rows.shifted = any_lane(rows.shift[0] != guessed || rows.shift[1] != guessed);
    for_slabs([&](int left, Slab& slab, const Curves& curves) {
      rows.add(p, sweep, left, slab, curves);
    });
    if (sweep.round == Round::kAgain) return;
    STUDENT_ROWS(r) {
      const int64_t i = top + Slab::row(r);
      const float sum = across_row(rows.sum[r]), highest = rows.highest_of(r);
      if (i >= p.batch || Slab::place() != 0) continue;
      sweep.parts[Cosines::part() * p.batch + i] = {sum, rows.shift[r] - kLevelBias,
                                                    rows.exceptions.nearest[r]};
      if (sweep.round == Round::kFirst) atomicMax(&p.row[i].highest, __float2uint_rz(highest));
    }
  });
}

void launch(const Stream& stream, const Cosines& cosines, const Problem<float>& p,
            const Sweep& sweep) {
  stream.launch(cosines.wide ? fused_sweep_kernel<true> : fused_sweep_kernel<false>, cosines.grid(),
                cosines, p, sweep);
}

Cosines cosines_of(const Card& card, const Problem<float>& p, const Chunk& chunk,
                   int64_t most_parts) {
  const bool wide = Cosines::suit_wide_tiles(card, p.batch, chunk.width, p.dim);
  return Cosines::of<Curves>(card, wide, p.unit_features, p.batch,
                             p.operand_means.from_row(chunk.first), chunk.width, most_parts);
}

}  // namespace

Parts FusedStep::sweep_and_keep() {
  const int64_t most = scratch_bytes_ / (p_.batch * int64_t{sizeof(Part)});
  const Cosines cosines = cosines_of(card_, p_, {0, p_.classes}, most);
  Part* parts = scratch<Part>(cosines.split.parts * p_.batch);
  for (const Round round : {Round::kFirst, Round::kSecond}) {
    launch(stream_, cosines, p_, {round, guess_, 0, kept_, parts});
  }
  return {cosines.split.parts, parts, {}};
}

void FusedStep::sweep_again(const Chunk& chunk, const Kept& tile) {
  launch(stream_, cosines_of(card_, p_, chunk, INT64_MAX), p_,
         {Round::kAgain, guess_, int(chunk.first), tile});
}

}  // namespace student::cuda
