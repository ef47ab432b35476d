// The CUDA kernels. They queue work on one stream, never wait for it, and add in a fixed order.
#pragma once

#include <string>

#include "pipeline.h"

namespace student::cuda {

// Kernels count up to this in an int.
constexpr int64_t kMostExtent = 1 << 28;

// 32 rows of an fp16 operand span less than 2^32 bytes.
constexpr int64_t kMostPitch = 1 << 25;

// Why the kernels cannot run on this machine's driver and cards; empty if they can.
std::string why_unusable();

struct Card {
  explicit Card(int device);

  int capability, processors;
  int shared_bytes;   // of a processor
  bool tensor_cores;  // whether the kernels of squares.cuh run on it
};

struct Grid {
  Grid(int64_t blocks, int parts = 1, int shared_bytes = 0)
      : blocks(blocks), parts(parts), shared_bytes(shared_bytes) {}

  int64_t blocks;    // along x
  int parts;         // along y
  int shared_bytes;  // dynamic
};

// Whether cp.async can take its rows.
inline bool is_packed_fp16(const Matrix& matrix) {
  return matrix.dtype == Dtype::kF16 && matrix.pitch % kHalfPack == 0 &&
         reinterpret_cast<uintptr_t>(matrix.data) % 16 == 0;
}

class Stream {
 public:
  Stream(int device, void* handle);

  // Defined in launch.cuh.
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
  Pulls<T> pulls;
  T* dof_parts;    // [groups, chunk]: the tile's column sums for each group of rows
  T* along_parts;  // likewise; see fused_tile.cu
  int groups;
  T* peak;  // max |upstream| * Row::bound, where an fp16 tile meets an upstream for each row
};

// The cosines pass through memory, from a product to the kernels that read them.
template <class T>
class CudaKernels : public Kernels<T> {
 public:
  CudaKernels(int device, void* stream, Runtime& runtime)
      : card_(device), stream_(device, stream), runtime_(runtime) {}

  // Every chunk costs launches, so the workspace is the limit.
  int64_t widest_chunk(const Problem<T>&) const override { return kMostExtent; }

  // product.cu
  void multiply(Runtime& runtime, const Product* products, int count) override;

  // prepare.cu
  void prepare(const Problem<T>& p) override;

  // forward.cu
  void sweep(const Problem<T>& p, const Chunk& chunk) override;
  void settle(const Problem<T>& p) override;
  void weigh(const Problem<T>& p, const Chunk& chunk) override;
  void close(const Problem<T>& p) override;
  void sweep_to_close(const Problem<T>& p, const Chunk& chunk) override;

  // fused_best.cu
  bool best_in_one_pass(const Problem<T>& p, int64_t scratch_bytes) override;

  // tile.cu
  void tile(const Problem<T>& p, const Gradients<T>& g, const Chunk& chunk) override;

  // collect.cu. The last chunk's launch finishes too.
  void collect(const Problem<T>& p, const Gradients<T>& g, const Chunk& chunk) override;
  void finish(const Problem<T>&, const Gradients<T>&) override {}

 protected:
  // tile.cu. Returns how many blocks of the tile's launch must sort the slots.
  unsigned begin_tile(const Problem<T>& p, const Gradients<T>& g, const Chunk& chunk);
  void keep_best(const Problem<T>& p, const Chunk& chunk);       // best.cu
  void merge_pulls(const Problem<T>& p, const Gradients<T>& g);  // pulls.cu

  template <class Record>
  Record* scratch(int64_t count) {
    return static_cast<Record*>(runtime_.allocate(count * sizeof(Record)));
  }

  // For the tile's column sums. Chunks take turns in it.
  T* room_for_parts(int64_t count) {
    if (count > room_size_) room_ = scratch<T>(room_size_ = count);
    return room_;
  }

  Card card_;
  Stream stream_;
  Backward<T> backward_{};

 private:
  Runtime& runtime_;
  T* room_ = nullptr;
  int64_t room_size_ = 0;
};

// Half precision in one pass: the cosines stay in the registers where the tensor cores put them.
class FusedKernels final : public CudaKernels<float> {
 public:
  FusedKernels(int device, void* stream, Runtime& runtime, int64_t scratch_bytes)
      : CudaKernels(device, stream, runtime), scratch_bytes_(scratch_bytes) {}

  // Not a weight in the rest, whose second sweep is better served by cosines that were kept.
  static bool serve(const Problem<float>& p, int device) {
    return is_packed_fp16(p.unit_features) && !p.weighs() && p.spec.term != Term::kBest &&
           p.batch > 0 && std::max(p.batch, p.dim) <= kMostPitch && Card(device).tensor_cores;
  }

  bool makes_cosines() const override { return true; }

  // fused_sweep.cu
  void sweep(const Problem<float>& p, const Chunk& chunk) override {
    fold(p, sweep_in_parts(p, chunk));
  }
  void sweep_to_close(const Problem<float>& p, const Chunk& chunk) override;

  // fused_tile.cu
  void tile(const Problem<float>& p, const Gradients<float>& g, const Chunk& chunk) override;

  // fused_collect.cu
  bool collects_mean_product(const Problem<float>& p, const Chunk& chunk) const override;
  void collect(const Problem<float>& p, const Gradients<float>& g, const Chunk& chunk) override;

 private:
  struct Parts {
    Sums<float>* sums;  // [count, B]
    int count;
  };

  Parts sweep_in_parts(const Problem<float>& p, const Chunk& chunk);
  void fold(const Problem<float>& p, Parts parts);

  int64_t scratch_bytes_;
};

}  // namespace student::cuda
