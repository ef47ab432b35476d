// The CUDA kernels. They queue work on one stream, never wait for it, and add in a fixed order.
#pragma once

#include <string>

#include "pipeline.h"

namespace student::cuda {

// Why the kernels cannot run on this machine's driver and cards; empty if they can.
std::string why_unusable();

class Stream {
 public:
  Stream(int device, void* handle);

  // Defined in launch.cuh.
  template <class... Parameters>
  void launch(void (*kernel)(Parameters...), int64_t blocks, const Parameters&... arguments) const;

 private:
  void* handle_;
};

// What a slot adds to the gradients of its class, with the upstream gradient in it.
template <class T>
struct alignas(16) Pull {
  int64_t k;  // among the classes held here; Problem::classes if the slot adds nothing
  int64_t row;
  T force;     // s d(loss)/dd
  T gap;       // d / s
  T inv_norm;  // of the row's features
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
  T* dof_parts;  // [groups, chunk]: the tile's column sums for each group of rows
  int groups;
  T* peak;  // max |upstream| * Row::bound, where an fp16 tile meets an upstream for each row
};

template <class T>
class CudaKernels final : public Kernels<T> {
 public:
  CudaKernels(int device, void* stream, Runtime& runtime)
      : stream_(device, stream), runtime_(runtime) {}

  // Every chunk costs launches, so the workspace is the limit. This one keeps columns in an int.
  int64_t widest_chunk(const Problem<T>&) const override { return 1 << 28; }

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

  // tile.cu
  void tile(const Problem<T>& p, const Gradients<T>& g, const Chunk& chunk) override;

  // collect.cu. The last chunk's launch finishes too.
  void collect(const Problem<T>& p, const Gradients<T>& g, const Chunk& chunk) override;
  void finish(const Problem<T>&, const Gradients<T>&) override {}

 private:
  void begin_backward(const Problem<T>& p, const Gradients<T>& g);  // tile.cu
  void merge_pulls(const Problem<T>& p, const Gradients<T>& g);     // pulls.cu

  template <class Record>
  Record* scratch(int64_t count) {
    return static_cast<Record*>(runtime_.allocate(count * sizeof(Record)));
  }

  Stream stream_;
  Runtime& runtime_;
  Backward<T> backward_{};
  int64_t widest_ = 0;  // the widest chunk that backward_.dof_parts has room for
};

}  // namespace student::cuda
