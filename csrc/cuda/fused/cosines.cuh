// The product x mu' for a block that takes a band of rows and walks along a part of the classes.
//
// A tile's slabs are out of phase. The steps go round and round the depth, and each slab starts on
// its next classes at another point of the round. So one slab at a time is complete, and a copy of
// it can be worked on while the tensor cores go on.
#pragma once

#include "cuda/common/ring.cuh"
#include "cuda/fused/split.cuh"

namespace student::cuda {

// Neighbouring blocks take the same classes, so the means leave memory once.
struct Cosines {
  Panels features, means;  // in fp16
  Rings rings;
  Split split;
  bool wide;

  // Wide tiles must fill the card, and have a depth in which to be out of phase.
  static bool suit_wide_tiles(const Card& card, int64_t batch, int64_t classes, int64_t dim) {
    const int64_t across = ceil_div(classes, slabs_of_tile(true, card.hopper) * kPanel);
    return ceil_div(batch, kBand) * across > card.processors && dim > 5 * kPanel;
  }

  template <class Note>
  static Cosines of(const Card& card, bool wide, const Matrix& features, int64_t batch,
                    const Matrix& means, int64_t classes, int64_t most_parts, int fixed_bytes = 0) {
    const int slabs = slabs_of_tile(wide, card.hopper);
    return {Panels::of(card, features, batch), Panels::of(card, means, classes),
            Rings::of(card, {0, 2 + slabs, 0, sizeof(Note)}, fixed_bytes),
            Split::of(card, batch, classes, slabs, most_parts), wide};
  }

  Grid grid() const { return rings.grid(split.bands, split.parts); }

  STUDENT_DEVICE static int top() { return blockIdx.x * kBand; }
  STUDENT_DEVICE static int part() { return blockIdx.y; }

  // `load` gives what a Note stores about one class. Each worker calls work(for_slabs), and in that
  // once for_slabs(use), which calls use(left, slab, note) for each slab.
  template <bool kWide, class Note, class Load, class Work>
  STUDENT_DEVICE void run(Load load, Work work) const {
    constexpr int kSlabs = kTileSlabs<kWide>;
    const int begin = part() * split.length, end = min(begin + split.length, means.rows);
    const auto copy = [&](Feed& feed) {
#pragma unroll 1
      for (Phase<kSlabs> phase(begin, means.columns); phase.is_before(end); phase.advance()) {
#pragma unroll 1
        for (int step = phase.step(0); step < phase.step(1); ++step) {
          const int depth = step * kPanel;
          feed.stages.fill([&](auto panel) {
            panel(features, top(), depth), panel(features, top() + kPanel, depth);
            STUDENT_UNROLL for (int j = 0; j < kSlabs; ++j) {
              const int left = phase.left - (phase.slab - j + kSlabs) % kSlabs * kPanel;
              panel(means, left >= begin && left < end ? left : begin, depth);  // else any will do
            }
          });
        }
      }
    };
    const auto write = [&](Feed& feed) { feed.notes.write_all<Note>(begin, end, load); };
    run_roles(rings, copy, write, [&](Feed& feed) {
      work([&](auto use) { for_slabs<kSlabs, Note>(feed, uniform(begin), uniform(end), use); });
    });
  }

 private:
  // On Hopper, two steps take about as long as the work on a slab.
  static constexpr int kLeastSteps = STUDENT_HOPPER ? 2 : 1;

  // The steps from the start of one slab on the classes from `left` on, until that of the next.
  template <int kSlabs>
  struct Phase {
    int left, steps;  // `steps` is for the whole round
    unsigned slab = 0;

    STUDENT_DEVICE Phase(int begin, int dim)
        : left(begin), steps(max((dim + kPanel - 1) / kPanel, kLeastSteps * kSlabs)) {}

    STUDENT_DEVICE int step(int later) const { return (slab + later) * steps / kSlabs; }
    STUDENT_DEVICE bool is_before(int end) const { return left < end + (kSlabs - 1) * kPanel; }
    STUDENT_DEVICE void advance() { left += kPanel, slab = (slab + 1) % kSlabs; }
  };

  template <int kSlabs, class Note, class Use>
  STUDENT_DEVICE void for_slabs(Feed& feed, int begin, int end, Use use) const {
    const uint32_t own = warpgroup() * kPanelBytes;
    const unsigned zero = uniform(lane());  // but ptxas cannot tell
    Slab slabs[kSlabs] = {}, complete;
    const auto add = [&](uint32_t stage) {
      add_product<Dtype::kF16, true>(slabs, stage + own, stage + 2 * kPanelBytes, true);
    };
#pragma unroll 1
    for (Phase<kSlabs> phase(begin, means.columns);; phase.advance()) {
      const int left = phase.left - kSlabs * kPanel;  // of the slab that is complete
      const bool has_note = left >= begin && feed.notes.peek();
      bool has_stages = phase.is_before(end);
      if (has_stages) {
        STUDENT_UNROLL for (int j = 0; j < kLeastSteps; ++j) has_stages &= feed.stages.peek(j);
      }
      STUDENT_UNROLL for (int j = 0; j < kSlabs; ++j) {
        if ((1u << phase.slab | zero) & 1u << j) move_out(slabs[j], complete, zero);
      }
      const auto use_complete = [&] {
        if (left < begin) return;
        use(left, complete, shared_at<Note>(feed.notes.take(has_note)));
        feed.notes.give_back();
      };
      if (!phase.is_before(end)) return use_complete();
      uint32_t stages[kLeastSteps];
      STUDENT_UNROLL for (uint32_t& stage : stages) stage = feed.stages.take(has_stages);
      const auto add_all = [&] { STUDENT_UNROLL for (const uint32_t stage : stages) add(stage); };
      multiply(add_all, use_complete, slabs);
      STUDENT_UNROLL for (int later = kLeastSteps; later--;) feed.stages.give_back(later);
#pragma unroll 1
      for (int step = phase.step(0) + kLeastSteps; step < phase.step(1); ++step) {
        const uint32_t stage = feed.stages.take();
        multiply([&] { add(stage); }, [] {}, slabs);
        feed.stages.give_back();
      }
    }
  }

  // Told that `zero` is 0, ptxas would move the whole tile about in the registers.
  STUDENT_DEVICE static void move_out(Slab& from, Slab& to, unsigned zero) {
    STUDENT_UNROLL for (int j = 0; j < Slab::kRows * Slab::kCells; ++j) {
      asm volatile("add.f32 %1, %0, %2; and.b32 %0, %0, %2;"
                   : "+f"(from.sums[j]), "=&f"(to.sums[j])
                   : "r"(zero));
    }
  }
};

}  // namespace student::cuda
