// The loop of both flash kernels, which is that of attention. A block holds a band of unit rows of
// its own, features or means, and walks along those of the other side, 64 at a time:
//
//   cos = own others'      E = from cos, in registers      pushes += E others
//
// E goes to the tensor cores in fp16. So each of the block's rows keeps its sums over 2^shift, and
// raises that shift when an E would not fit.
#pragma once

#include "cuda/fused/outlet.cuh"
#include "cuda/fused/rows.cuh"

namespace student::cuda {

// A raised shift puts the row's highest E at the first power of 2, and holds up to the second.
constexpr float kRaisedLevel = 7, kMostHalfLevel = 15;

// A row takes one, two or four panels, and its pushes as many slabs.
inline int flash_slabs(int64_t dim) { return dim <= kPanel ? 1 : dim <= 2 * kPanel ? 2 : 4; }

#define STUDENT_FLASH_KERNEL(kernel, dim) \
  (flash_slabs(dim) == 1 ? kernel<1> : flash_slabs(dim) == 2 ? kernel<2> : kernel<4>)

// Only on Hopper does a worker have the registers for four slabs.
template <int kSlabs>
constexpr bool kFlashes = kSlabs <= kTileSlabs<true>;

inline Rings flash_rings(const Card& card, int64_t dim, int held_note_bytes, int note_bytes) {
  return Rings::of(card, {2 * flash_slabs(dim), flash_slabs(dim), held_note_bytes, note_bytes});
}

struct FlashOperands {
  Panels own, others;
  Rings rings;

  // The copiers' part for the band at `top`, along rows [begin, end) of the others.
  template <int kSlabs>
  STUDENT_DEVICE void copy(Feed& feed, int top, int begin, int end) const {
    feed.held.fill([&](auto panel) {
#pragma unroll 1
      for (int j = 0; j < 2 * kSlabs; ++j)
        panel(own, top + j / kSlabs * kPanel, j % kSlabs * kPanel);
    });
#pragma unroll 1
    for (int left = begin; left < end; left += kPanel) {
      feed.stages.fill([&](auto panel) {
        STUDENT_UNROLL for (int j = 0; j < kSlabs; ++j) panel(others, left, j * kPanel);
      });
    }
  }
};

// The workers' part. A Side says what E is, through these members:
//
//   Note   What shared memory holds about 64 of the others.
//   find   Gives a slab's Marks.
//   cell   Gives lg2 |E| + kLevelBias and E's weight in the sum, quickly or with care.
//   sign   Gives the sign of E, which is 1 unless the Note `has_signs`.
template <int kSlabs>
struct Flash {
  Slab pushes[kSlabs] = {};
  float sum[2] = {0, 0}, shift[2] = {0, 0};
  const int place = remembered(Slab::place());
  uint32_t own;  // the warpgroup's panels. They stay until the caller gives their slot back

  template <class Side>
  STUDENT_DEVICE void run(Feed& feed, Side& side, int begin, int end) {
    own = feed.held.take() + warpgroup() * kSlabs * kPanelBytes;
    Slab cosines[1] = {};
#pragma unroll 1
    for (int left = uniform(begin); left < end; left += kPanel) {
      const uint32_t stage = feed.stages.take();
      const auto issue = [&] {
        STUDENT_UNROLL for (int j = 0; j < kSlabs; ++j) {
          const int offset = j * kPanelBytes;
          add_product<Dtype::kF16, true>(cosines, own + offset, stage + offset, j > 0);
        }
      };
      uint32_t note;
      multiply(issue, [&] { note = feed.notes.take(); }, cosines);
      Pairs pairs;
      to_pairs(side, shared_at<typename Side::Note>(note), cosines[0], left, pairs);
      multiply([&] { add_pairs(pushes, pairs, stage); }, [&] { feed.notes.give_back(); }, pushes,
               pairs);
      feed.stages.give_back();
    }
    STUDENT_ROWS(r) sum[r] = across_row(sum[r]), shift[r] -= kLevelBias;
  }

  // Takes the direction of the block's own row out of the thread's row r of the pushes, if wanted.
  // All of a warp's lanes call it.
  STUDENT_DEVICE void project(int r, bool wanted) {
    const auto unit = [&](int j, int c) {
      const uint32_t pack = place_in_panel(Slab::row(r) % kPanel, c / 2);
      return __half22float2(shared_at<__half2>(own + j * kPanelBytes + pack + 4 * Slab::place()));
    };
    float2 along{0, 0};
    STUDENT_UNROLL for (int j = 0; j < kSlabs; ++j) {
      STUDENT_UNROLL for (int c = 0; c < Slab::kCells; c += 2) {
        along.x += unit(j, c).x * pushes[j].at(r, c);
        along.y += unit(j, c).y * pushes[j].at(r, c + 1);
      }
    }
    const float whole = across_row(along.x + along.y), taken = wanted ? whole : 0;
    STUDENT_UNROLL for (int j = 0; j < kSlabs; ++j) {
      STUDENT_CELLS(c) pushes[j].at(r, c) -= taken * (c % 2 ? unit(j, c).y : unit(j, c).x);
    }
  }

  // Writes the thread's row r of the pushes, times `factor`. All of a warp's lanes call it, as
  // neighbours swap halves so that each stores four columns at once.
  STUDENT_DEVICE void write(int r, float factor, Outlet outlet, int dim, Dtype half) {
    const bool odd = place % 2;
    outlet.from(odd ? 6 + 2 * place : 2 * place, dim, half, [&](auto put) {
      STUDENT_UNROLL for (int column = 0; column < kSlabs * kPanel; column += 16) {
        const auto cell = [&](int c) {
          return factor * pushes[column / kPanel].at(r, column % kPanel / 4 + c);
        };
        const float x = __shfl_xor_sync(kAllLanes, odd ? cell(0) : cell(2), 1);
        const float y = __shfl_xor_sync(kAllLanes, odd ? cell(1) : cell(3), 1);
        put(column, {odd ? x : cell(0), odd ? y : cell(1), odd ? cell(2) : x, odd ? cell(3) : y});
      }
    });
  }

 private:
  template <class Side>
  STUDENT_DEVICE void to_pairs(Side& side, const typename Side::Note& note, Slab& cosines, int left,
                               Pairs& pairs) {
    Cell cells[2][Slab::kCells];
    const Marks marks = side.find(note, cosines, left);
    marks.choose([&](auto with_care, auto with_slots) {
      STUDENT_CELLS(c) {
        STUDENT_ROWS(r) {
          const Cell cell = side.template cell<with_care.value>(note, cosines.at(r, c), r,
                                                                Slab::column(c, place));
          cells[r][c] = with_slots.value ? cell.unless(marks.hidden[r], c) : cell;
        }
      }
    });

    float highest[2] = {0, 0};
    STUDENT_ROWS(r) {
      STUDENT_UNROLL for (const Cell& cell : cells[r]) highest[r] =
          larger_positive(highest[r], cell.lg2);
    }
    if (any_lane(fmaxf(highest[0] - shift[0], highest[1] - shift[1]) > kMostHalfLevel)) {
      STUDENT_ROWS(r) raise(r, across_row(highest[r], Max{}) - kRaisedLevel);
    }

    float more[2] = {0, 0};  // added to the long sum one by one, small terms would be lost
    const auto finish = [&](auto with_signs) {
      STUDENT_UNROLL for (int c = 0; c < Slab::kCells; c += 2) {
        STUDENT_ROWS(r) {
          float e[2];
          STUDENT_UNROLL for (int j = 0; j < 2; ++j) {
            e[j] = exp2f(cells[r][c + j].lg2 - shift[r]);
            if (with_signs.value) e[j] *= side.sign(note, Slab::column(c + j));
            more[r] += e[j] * cells[r][c + j].weight;
          }
          pairs[c + r] = pair_of<Dtype::kF16>(e[0], e[1]);
        }
      }
    };
    side.has_signs(note) ? finish(std::true_type{}) : finish(std::false_type{});
    STUDENT_ROWS(r) sum[r] += more[r];
  }

  STUDENT_DEVICE void raise(int r, float least) {
    const float raised = fmaxf(shift[r], least), ratio = exp2f(shift[r] - raised);
    shift[r] = raised;
    sum[r] *= ratio;
    STUDENT_UNROLL for (Slab& slab : pushes) { STUDENT_CELLS(c) slab.at(r, c) *= ratio; }
  }
};

}  // namespace student::cuda
