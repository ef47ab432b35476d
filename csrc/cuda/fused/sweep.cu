// The kept design's sweep: cos = x mu' on the tensor cores, and from there to E and the row sums.
// A block takes 128 rows and walks along a part of the classes.
//
// E is stored over 2^shift, and a row's parts must agree on the shift before any has seen the row.
// So the first launch takes a guess, which is nearly always good, and notes each row's highest E.
// In a second launch, blocks exit at once unless one of their rows needs another shift.
#include "cuda/fused/rows.cuh"

namespace student::cuda {
namespace {

// The guess will do for a row whose highest E lies between these powers of 2 of it. That leaves
// room in the float range for smaller E below, and for the row's factor c above.
constexpr int kLeastLevel = -50, kMostLevel = 80;

enum class Round : int { kFirst, kSecond, kAgain };  // the last is for the backward pass

struct Sweep {
  Round round;
  float guess;
  int first, width;  // of the classes
  int length;        // of a part
  Matrix kept;       // E, of which the first `stored` columns are wanted
  int stored;
  Part* parts;
};

// For any round but the first. Rows beyond the batch go with its last. Row::highest is a whole
// number with kLevelBias in it, so that an integer atomic can raise it.
STUDENT_DEVICE float shift_of(const Problem<float>& p, const Sweep& sweep, int i) {
  const float highest = float(p.row[min(i, int(p.batch) - 1)].highest) - kLevelBias;
  const bool fits = highest >= sweep.guess + kLeastLevel && highest <= sweep.guess + kMostLevel;
  return fits ? sweep.guess : highest;
}

STUDENT_DEVICE void store_if(bool wanted, __nv_bfloat16* to, const uint32_t (&pairs)[4]) {
  if (!wanted) return;
  asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(__cvta_generic_to_global(to)),
               "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3]));
}

// What a thread has seen of its two rows.
struct Rows {
  float shift[2], sum[2] = {0, 0}, highest[2] = {0, 0};  // the first and the last with kLevelBias
  Exceptions exceptions;

  // Takes in the square whose first class is `left` of the sweep's.
  STUDENT_DEVICE void add(const Problem<float>& p, const Sweep& sweep, const Curves<kSide>& curves,
                          Square& cosines, int top, int left) {
    unsigned hidden[2];
    const bool any_slot = exceptions.find(p, cosines, top, sweep.first + left, hidden);
    const bool careful = curves.want_care(cosines.thread) || any_slot;
    const int i = top + cosines.row(0), column = left + cosines.packed(0);
    __nv_bfloat16* to = wide_at<__nv_bfloat16>(sweep.kept, i, column);
    float more[2] = {0, 0};  // added to the long sum one by one, small terms would be lost

    // The choice is made anew for each short run of cells. Given a longer one, the compiler works
    // so far ahead that registers spill.
    STUDENT_UNROLL for (int first = 0; first < Square::kCells; first += 8) {
      uint32_t pairs[2][4];
      const auto run = [&](auto with_care) {
        STUDENT_UNROLL for (int c = first; c < first + 8; c += 2) {
          STUDENT_ROWS(r) {
            float e[2];
            STUDENT_UNROLL for (int j = 0; j < 2; ++j) {
              Cell cell = curves.cell<with_care.value>(cosines, r, c + j);
              if (with_care.value) cell = cell.unless(hidden[r], c + j);
              highest[r] = larger_positive(highest[r], cell.lg2);
              e[j] = exp2f(cell.lg2 - shift[r]);
              more[r] += e[j] * cell.weight;
            }
            pairs[r][c / 2 % 4] = pair_of<Dtype::kBF16>(e[0], e[1]);
          }
        }
      };
      careful ? run(std::true_type{}) : run(std::false_type{});
      STUDENT_ROWS(r) {
        const bool wanted = i + 8 * r < int(p.batch) && column + 4 * first < sweep.stored;
        store_if(wanted, to + 8 * r * sweep.kept.pitch + 4 * first, pairs[r]);
      }
    }
    STUDENT_ROWS(r) sum[r] += more[r];
  }
};

// Neighbouring blocks take the same classes, so the means leave memory once.
STUDENT_SQUARES_KERNEL fused_sweep_kernel(Problem<float> p, Sweep sweep) {
  const int top = blockIdx.x * kSide, part = blockIdx.y;
  const int begin = part * sweep.length, end = min(begin + sweep.length, sweep.width);
  if (sweep.round == Round::kSecond) {
    bool guessed = true;
    for (int row = lane(); row < kSide; row += kWarp) {
      guessed &= shift_of(p, sweep, top + row) == sweep.guess;
    }
    if (whole_warp(guessed)) return;  // every warp has looked at all of the block's rows
  }

  Curves<kSide>& curves = beside_ring<Curves<kSide>>();
  Rows rows;
  STUDENT_ROWS(r) {
    const int i = top + Square::row_of(threadIdx.x, r);
    rows.shift[r] =
        kLevelBias + (sweep.round == Round::kFirst ? sweep.guess : shift_of(p, sweep, i));
  }
  const auto before = [&](int left) {
    const unsigned thread = fresh_thread();
    if (whole_warp(thread >= kSide)) return;
    curves.store(p, thread, curves.load(p, thread, sweep.first + left, sweep.first + sweep.width));
  };
  const auto after = [&](int left, Square& cosines) {
    if (whole_warp(top + cosines.row(0) >= int(p.batch))) return;
    rows.add(p, sweep, curves, cosines, top, left);
  };
  for_each_square<Dtype::kF16>(
      Panels<true>(p.unit_features, p.batch, p.dim),
      Panels<true, true>(p.operand_means.from_row(sweep.first), sweep.width, p.dim), top, begin,
      end, before, after);

  if (sweep.round == Round::kAgain) return;
  const unsigned thread = fresh_thread();
  STUDENT_ROWS(r) {
    const int64_t i = top + Square::row_of(thread, r);
    const float sum = across_row(rows.sum[r]), highest = across_row(rows.highest[r], Max{});
    if (i >= p.batch || thread % Square::kLanes != 0) continue;
    sweep.parts[part * p.batch + i] = {sum, rows.shift[r] - kLevelBias, rows.exceptions.nearest[r]};
    if (sweep.round == Round::kFirst) atomicMax(&p.row[i].highest, __float2uint_rz(highest));
  }
}

}  // namespace

Parts FusedStep::sweep_and_keep() {
  const int64_t most = scratch_bytes_ / (p_.batch * int64_t{sizeof(Part)});
  const Split split = Split::of(resident_squares(card_), p_.batch, p_.classes, most);
  const Grid grid = grid_of_squares<Curves<kSide>>(card_, split.bands, split.parts);
  Sweep sweep{Round::kFirst, guess_, 0, int(p_.classes), split.length, kept_};
  sweep.stored = int(p_.padded(kept_classes_));
  sweep.parts = scratch<Part>(split.parts * p_.batch);
  stream_.launch(fused_sweep_kernel, grid, p_, sweep);
  sweep.round = Round::kSecond;
  stream_.launch(fused_sweep_kernel, grid, p_, sweep);
  return {split.parts, sweep.parts, {}};
}

void FusedStep::sweep_again(const Chunk& chunk, const Matrix& tile) {
  const Split split = Split::of(resident_squares(card_), p_.batch, chunk.width, INT64_MAX);
  Sweep sweep{Round::kAgain, guess_, int(chunk.first), int(chunk.width), split.length, tile};
  sweep.stored = int(p_.padded(chunk.width));
  stream_.launch(fused_sweep_kernel,
                 grid_of_squares<Curves<kSide>>(card_, split.bands, split.parts), p_, sweep);
}

}  // namespace student::cuda
