// The CUDA kernels. They queue work on one stream, never wait for it, and add in a fixed order.
//
//   staged/  The cosines pass through memory. These kernels serve every call, under pipeline.h.
//   fused/   The cosines stay in registers, for half precision and a loss with one sum a row.
//   common/  What both use: the start and the end of each pass, and the tensor cores.
#pragma once

#include <string>

#include "pipeline.h"

namespace student::cuda {

// Kernels count up to this in an int.
constexpr int64_t kMostExtent = 1 << 28;

constexpr int kThreads = 256;  // of a block

// Why the kernels cannot run on this machine's driver and cards; empty if they can.
std::string why_unusable();

struct Card {
  explicit Card(int device);

  // The widest features that the flash design serves. In fused/step.cu.
  int most_flash_dim() const;

  int device;
  int processors;
  int shared_bytes;   // of a processor
  bool tensor_cores;  // whether the kernels of common/ring.cuh run on it
  bool hopper;        // and with wgmma
};

struct Grid {
  Grid(int64_t blocks, int parts = 1, int shared_bytes = 0, int threads = kThreads)
      : blocks(blocks), parts(parts), shared_bytes(shared_bytes), threads(threads) {}

  int64_t blocks;    // along x
  int parts;         // along y
  int shared_bytes;  // dynamic
  int threads;
};

class Stream {
 public:
  Stream(int device, void* handle);

  // Defined in common/launch.cuh.
  template <class... Parameters>
  void launch(void (*kernel)(Parameters...), Grid grid, const Parameters&... arguments) const;

 private:
  void* handle_;
};

// What a slot adds to the gradients of its class, with the upstream gradient in it.
template <class T>
struct alignas(16) Pull {
  int64_t k;  // among the classes held here; Problem::classes if the slot adds nothing
  int64_t row;
  T force;  // s d(loss)/dd
  T gap;    // d / s
  T dof;
};

// All slots, sorted by class. A long list is cut into segments, and a segment that belongs to one
// class is summed ahead, so that no thread walks the whole of a crowded class.
template <class T>
struct Pulls {
  Pull<T>* sorted;
  int64_t count;
  int segment_bits;  // a segment has 2^bits slots
  Matrix mean_sums;  // [segments, D]
  T* dof_sums;       // [segments]
};

// What the kernels of a backward pass hand on to each other.
template <class T>
struct Backward {
  // Whether FusedStep ran the forward pass, and so set the rows' shift and nearest. Then
  // Gradients::mean_part has an addend for each group, a finished gradient but for the slots.
  bool fused;
  // Whether there is one group, which goes straight to the gradient. See fused/outlet.cuh.
  bool direct;
  Pulls<T> pulls;
  T* dof_parts;  // [groups, chunk]: the tile's column sums for each group of rows
  int groups;
  int splits;  // if above 1, Gradients::feature_sum has this many addends of B rows
  T* peak;     // max |upstream| * Row::bound, where an fp16 tile meets an upstream for each row

  STUDENT_INLINE int pulls_of_row(const Problem<T>& p) const { return p.slots + fused; }
};

// The cosines pass through memory, from a product to the kernels that read them.
template <class T>
class CudaKernels : public Kernels<T> {
 public:
  CudaKernels(const Card& card, void* stream, Runtime& runtime)
      : stream_(card.device, stream), card_(card), runtime_(runtime) {}

  // Every chunk costs launches, so the workspace is the limit.
  int64_t widest_chunk(const Problem<T>&) const override { return kMostExtent; }

  // common/prepare.cu
  void prepare(const Problem<T>& p) override;

  // staged/forward.cu
  void sweep(const Problem<T>& p, const Chunk& chunk) override;
  void settle(const Problem<T>& p) override;
  void weigh(const Problem<T>& p, const Chunk& chunk) override;
  void sweep_to_close(const Problem<T>& p, const Chunk& chunk) override;

  // common/close.cu
  void close(const Problem<T>& p) override;

  // fused/best.cu
  bool best_in_one_pass(const Problem<T>& p, int64_t scratch_bytes) override;

  // staged/tile.cu
  void tile(const Problem<T>& p, const Gradients<T>& g, const Chunk& chunk) override;

  // common/collect.cu. The last chunk's launch finishes too.
  void collect(const Problem<T>& p, const Gradients<T>& g, const Chunk& chunk) override;
  void finish(const Problem<T>&, const Gradients<T>&) override {}

 protected:
  // common/pulls.cu. The first returns how many blocks of a later launch must call `sort_slots`.
  unsigned begin_pulls(const Problem<T>& p, const Gradients<T>& g);
  void merge_pulls(const Problem<T>& p, const Gradients<T>& g);

  void keep_best(const Problem<T>& p, const Chunk& chunk);  // staged/best.cu

  template <class Record>
  Record* scratch(int64_t count) {
    return static_cast<Record*>(runtime_.allocate(count * sizeof(Record)));
  }

  // For the tile's column sums. Chunks take turns in it.
  T* room_for_parts(int64_t count) {
    if (count > room_size_) room_ = scratch<T>(room_size_ = count);
    return room_;
  }

  Stream stream_;
  Card card_;
  Backward<T> backward_{};
  Runtime& runtime_;

 private:
  T* room_ = nullptr;
  int64_t room_size_ = 0;
};

}  // namespace student::cuda
