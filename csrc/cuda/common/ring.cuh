// How a large product is fed. A block has a processor to itself, and its warps have three roles:
//
//   8 workers  multiply panels, and work on the results
//   2 copiers  bring the panels into shared memory, or on Hopper one lane has the TMA do it
//   2 writers  put notes there, each about 64 rows or classes
//
// They meet only at rings of slots. Each slot has one barrier that says it is full, and one that
// says it is empty. So one warpgroup of workers can multiply while the other uses the ordinary
// units.
#pragma once

#include "cuda/common/barrier.cuh"
#include "cuda/common/panels.cuh"

#define STUDENT_RING_KERNEL __global__ void __launch_bounds__(kRingThreads, 1)
// Lets a kernel take the address of its argument, as it must for Panels.
#define STUDENT_ARGUMENT const __grid_constant__

namespace student::cuda {

constexpr int kRingThreads = kThreads + 2 * kHelpers;
constexpr int kMostSlots = 8;
constexpr int kRingAlignment = 1024;  // the swizzle's period

// A product's tile is a band by this many slabs. A narrow one spreads a small product over the
// card.
constexpr int slabs_of_tile(bool wide, bool hopper) { return !wide ? 1 : hopper ? 4 : 2; }

template <bool kWide>
constexpr int kTileSlabs = slabs_of_tile(kWide, STUDENT_HOPPER);

// A kernel's rings, in the order in which they lie in its dynamic shared memory.
struct Rings {
  struct Shape {
    int slots, bytes;
  };
  Shape held;    // panels that stay for many steps
  Shape stages;  // the panels of one step
  Shape held_notes, notes;

  // What a slot of each takes: panels for the first two, and bytes for the others.
  struct Sizes {
    int held, stage, held_note, note;
  };

  // As many slots as the card has room for, beside `fixed_bytes` of static shared memory.
  static Rings of(const Card& card, Sizes sizes, int fixed_bytes = 0);

  Grid grid(int64_t blocks, int parts = 1) const;
};

// Which of a note's 64 rows or classes a writer takes.
STUDENT_DEVICE int writer() { return threadIdx.x % kHelpers; }

// One thread's way round a ring. Every worker takes and gives back every slot, in order.
//
// At a ring of notes each lane arrives for itself, as compute-sanitizer would report a race if one
// arrived for its warp.
template <bool kOfNotes>
class Ring {
 public:
  STUDENT_DEVICE Ring(uint32_t barriers, uint32_t start, Rings::Shape shape)
      : barriers_(barriers), start_(start), shape_(shape) {}

  STUDENT_DEVICE void open(int slot, int fillers) const {
    full(slot).expect(fillers), empty(slot).expect(kOfNotes ? kThreads : kWarps);
  }

  // Whether the next slot, or a `later` one, is full. The answer takes long while the tensor cores
  // are reading shared memory, so it pays to ask early, and to pass it to `take`.
  STUDENT_DEVICE bool peek(int later = 0) const {
    Ring ahead = *this;
    STUDENT_UNROLL for (int j = 0; j < later; ++j) ahead.advance();
    return full(ahead.slot_).has_ended(ahead.parity_);
  }

  STUDENT_DEVICE uint32_t take(bool is_full = false) {
    const uint32_t taken = address();
    if (!is_full) full(slot_).wait(parity_);
    taken_[1] = taken_[0], taken_[0] = slot_;
    return advance(), taken;
  }

  // Releases the last slot taken, or if `later` is 1, the one before. The results of the warp's
  // loads from a panel must have been used by then, or else `fence_for_copies` must come first.
  STUDENT_DEVICE void give_back(int later = 0) const {
    kOfNotes ? empty(taken_[later]).arrive() : empty(taken_[later]).arrive_as_warp();
  }

  // `copies` calls panel(panels, row, column, plane, reuse) for each panel of the next slot.
  template <class Copies>
  STUDENT_DEVICE void fill(Copies copies) {
    empty(slot_).wait(parity_ ^ 1);
    const uint32_t start = address(), barrier = full(slot_).address;
    uint32_t to = start;
    copies(
        [&](const Panels& from, int row, int column, int plane = 0, Reuse reuse = Reuse::kLikely) {
          // The same zeros, which the TMA gives several times as fast.
          if (column >= from.columns) row = from.rows, column = 0;
          start_copy(to, barrier, from, row, column, plane, reuse);
          to += kPanelBytes;
        });
    arrive_after_copies(barrier, to - start);
    advance();
  }

  // A writer calls note.store(thread, own) for the next slot.
  template <class Note, class Own>
  STUDENT_DEVICE void write(const Own& own) {
    empty(slot_).wait(parity_ ^ 1);
    shared_at<Note>(address()).store(writer(), own);
    full(slot_).arrive();
    advance();
  }

  // The same with load(index) for all of [begin, end). It loads one note ahead, and so beyond
  // `end`.
  template <class Note, class Load>
  STUDENT_DEVICE void write_all(int begin, int end, Load load) {
    auto ahead = load(begin + writer());
#pragma unroll 1
    for (int first = begin; first < end; first += kPanel) {
      const auto own = ahead;
      ahead = load(first + kPanel + writer());
      write<Note>(own);
    }
  }

  // Of the next two notes, which are about a band, the one about the warpgroup's rows.
  template <class Note>
  STUDENT_DEVICE const Note& take_band() {
    const uint32_t first = take(), second = take();
    return shared_at<Note>(warpgroup() == 0 ? first : second);
  }

  STUDENT_DEVICE void give_back_band() const { give_back(1), give_back(); }

 private:
  STUDENT_DEVICE Barrier full(int slot) const { return {barriers_ + 16 * slot}; }
  STUDENT_DEVICE Barrier empty(int slot) const { return {barriers_ + 16 * slot + 8}; }
  STUDENT_DEVICE uint32_t address() const { return start_ + slot_ * shape_.bytes; }
  STUDENT_DEVICE void advance() {
    if (++slot_ == shape_.slots) slot_ = 0, parity_ ^= 1;
  }

  uint32_t barriers_, start_;
  Rings::Shape shape_;
  int slot_ = 0, taken_[2] = {0, 0};
  unsigned parity_ = 0;
};

struct Feed {
  Ring<false> held, stages;
  Ring<true> held_notes, notes;
};

// All threads of the block call it, and it calls their role with a Feed. No role may synchronise
// the whole block.
template <class Copy, class Write, class Work>
STUDENT_DEVICE void run_roles(const Rings& rings, Copy copy, Write write, Work work) {
#if __CUDA_ARCH__ < 800
  __trap();  // Card::tensor_cores keeps launches away
#else
  extern __shared__ __align__(16) char dynamic[];
  __shared__ uint64_t barriers[4][2 * kMostSlots];
  const uint32_t held =
      uniform(shared_address(dynamic) + kRingAlignment - 1) & ~(kRingAlignment - 1u);
  const uint32_t first = uniform(shared_address(barriers));
  const uint32_t stages = held + rings.held.slots * rings.held.bytes;
  const uint32_t held_notes = stages + rings.stages.slots * rings.stages.bytes;
  const uint32_t notes = held_notes + rings.held_notes.slots * rings.held_notes.bytes;
  constexpr uint32_t kBytes = sizeof barriers[0];
  Feed feed{{first, held, rings.held},
            {first + kBytes, stages, rings.stages},
            {first + 2 * kBytes, held_notes, rings.held_notes},
            {first + 3 * kBytes, notes, rings.notes}};
  constexpr int kCopiers = STUDENT_HOPPER ? 1 : kHelpers;
  if (const int slot = threadIdx.x; slot < kMostSlots) {
    feed.held.open(slot, kCopiers), feed.stages.open(slot, kCopiers);
    feed.held_notes.open(slot, kHelpers), feed.notes.open(slot, kHelpers);
    fence_for_copies();
  }
  __syncthreads();

  // The block starts with 168 registers a thread. On Hopper the helpers hand most of theirs over.
  if (warpgroup() == kThreads / 128) {
    if (STUDENT_HOPPER) asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    const unsigned helper = uniform(warp()) - kWarps;
    if (helper >= kHelpers / kWarp) {
      write(feed);
    } else if (!STUDENT_HOPPER || (helper == 0 && elected())) {
      copy(feed);
      if (!STUDENT_HOPPER) asm volatile("cp.async.wait_all;" ::: "memory");
    }
  } else {
    if (STUDENT_HOPPER) asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    work(feed);
  }
#endif
}

}  // namespace student::cuda
