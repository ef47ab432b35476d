// The order of work, the same on the CPU and on a GPU. No [B, K] tensor exists beyond `kept`.
//
//   forward   prepare;  each chunk: cos = x mu', sweep;  [settle;  each chunk: weigh];  close
//   backward  each chunk: G = tile(cos), dx += G mu, dmu = G' x, collect;  finish
//
// A chunk whose cosines were not kept computes them again. On a GPU, a loss with one sum a row
// takes the shorter way of cuda/fused/step.h instead.
#pragma once

#include "layout.h"

namespace student {

// A matrix of `rows` x `columns`, or its transpose.
struct Operand {
  Matrix matrix;
  int64_t rows, columns;
  bool transposed;
};

// What the kernels need from the framework.
class Runtime {
 public:
  virtual ~Runtime() = default;
  virtual void* allocate(int64_t bytes) = 0;  // lasts as long as the runtime
  virtual void multiply(const Operand& out, const Operand& a, const Operand& b) = 0;
};

template <class T>
class Kernels {
 public:
  virtual ~Kernels() = default;

  // The most classes in a chunk that still pays, whatever the workspace.
  virtual int64_t widest_chunk(const Problem<T>& p) const = 0;

  // Unit rows, class terms, slots and their Found records, and empty sums.
  virtual void prepare(const Problem<T>& p) = 0;
  virtual void sweep(const Problem<T>& p, const Chunk& chunk) = 0;  // adds to own.sums
  virtual void settle(const Problem<T>& p) = 0;                     // settle_row
  virtual void weigh(const Problem<T>& p, const Chunk& chunk) = 0;  // adds to own.dense
  virtual void close(const Problem<T>& p) = 0;                      // close_row and the reduction

  // Those four steps, where one chunk holds all classes of all ranks.
  virtual void sweep_to_close(const Problem<T>& p, const Chunk& chunk) {
    if (p.spec.term != Term::kRank) sweep(p, chunk);
    if (p.weighs()) {
      settle(p);
      weigh(p, chunk);
    }
    close(p);
  }

  // Term::kBest from `prepare` on, with no chunks. False if it has done nothing.
  virtual bool best_in_one_pass(const Problem<T>&, int64_t /* scratch */) { return false; }

  virtual void tile(const Problem<T>& p, const Gradients<T>& g, const Chunk& chunk) = 0;
  // Takes in the chunk's two products.
  virtual void collect(const Problem<T>& p, const Gradients<T>& g, const Chunk& chunk) = 0;
  // After this the gradients are complete, with the slots and the normalisation in them.
  virtual void finish(const Problem<T>& p, const Gradients<T>& g) = 0;
};

// A multiple of `step`, no more than `most` if that allows one, which cuts `classes` into chunks
// with no sliver at the end.
inline int64_t even_width(int64_t classes, int64_t most, int64_t step) {
  const int64_t steps = ceil_div(classes, step);
  return ceil_div(steps, ceil_div(steps, std::max<int64_t>(most / step, 1))) * step;
}

// Ranks exchange their messages between the stages. One rank alone runs them all in one call.
enum Stage : int { kSweep = 1, kWeigh = 2, kClose = 4 };

template <class T>
class Pipeline {
 public:
  // `scratch` is the part of the workspace that the kept cosines may not use, in bytes.
  Pipeline(const Problem<T>& p, Kernels<T>& kernels, Runtime& runtime, int64_t scratch)
      : p_(p), kernels_(kernels), runtime_(runtime), scratch_(scratch) {
    // A class costs a column of cosines, a column of the tile, and a row of mean_part.
    const int64_t product = size_of(p.product), operand = size_of(p.unit_features.dtype);
    const int64_t fits = scratch / (p.batch * (product + operand) + p.dim * product);
    width_ = even_width(p.classes, std::min(fits, kernels.widest_chunk(p)), kPitch);
  }

  void forward(int stages) {
    if (stages & kSweep) kernels_.prepare(p_);
    if (p_.best.count > 0 && kernels_.best_in_one_pass(p_, scratch_)) return;
    const bool partly_kept = 0 < p_.kept_classes && p_.kept_classes < p_.classes;
    if (stages == (kSweep | kWeigh | kClose) && width_ >= p_.classes && !partly_kept) {
      return for_each_chunk(false, [&](const Chunk& chunk) { kernels_.sweep_to_close(p_, chunk); });
    }
    if ((stages & kSweep) && p_.spec.term != Term::kRank) {
      for_each_chunk(false, [&](const Chunk& chunk) { kernels_.sweep(p_, chunk); });
    }
    if ((stages & kWeigh) && p_.weighs()) {
      kernels_.settle(p_);
      const bool swept = p_.spec.term != Term::kRank;
      for_each_chunk(swept, [&](const Chunk& chunk) { kernels_.weigh(p_, chunk); });
    }
    if (stages & kClose) kernels_.close(p_);
  }

  // `g` comes with the upstream gradient and the outputs set.
  void backward(Gradients<T> g) {
    const int64_t batch = p_.batch, dim = p_.dim;
    g.tile = matrix(batch, width_, p_.unit_features.dtype);
    Matrix feature_part{}, mean_part{};
    if (g.features.data) {
      g.feature_sum = g.features.dtype == kDtype<T> ? g.features : matrix(batch, dim, kDtype<T>);
    }
    for_each_chunk(true, [&](const Chunk& chunk) {
      g.tile.pitch = chunk.cosines.pitch;
      kernels_.tile(p_, g, chunk);
      if (g.features.data) {
        const bool direct = chunk.first == 0 && p_.product == kDtype<T>;
        if (!direct && !feature_part.data) feature_part = matrix(batch, dim, p_.product);
        g.feature_part = feature_part;
        const Operand out{direct ? g.feature_sum : feature_part, batch, dim, false};
        runtime_.multiply(out, tile_of(g.tile, chunk, false), means_of(chunk, false));
      }
      if (g.means.data) {
        const int64_t width = p_.padded(chunk.width);
        const bool direct = g.means.dtype == p_.product && width == chunk.width;
        if (!direct && !mean_part.data) mean_part = matrix(width_, dim, p_.product);
        g.mean_part = direct ? g.means.from_row(chunk.first) : mean_part;
        const Operand out{g.mean_part, width, dim, false};
        runtime_.multiply(out, tile_of(g.tile, chunk, true), features());
      }
      kernels_.collect(p_, g, chunk);
    });
    kernels_.finish(p_, g);
  }

 private:
  Matrix matrix(int64_t rows, int64_t columns, Dtype dtype) {
    return {runtime_.allocate(rows * columns * size_of(dtype)), dtype, columns};
  }

  Operand features() const { return {p_.unit_features, p_.batch, p_.dim, false}; }

  Operand tile_of(const Matrix& tile, const Chunk& chunk, bool transposed) const {
    return {tile, p_.batch, p_.padded(chunk.width), transposed};
  }

  Operand means_of(const Chunk& chunk, bool transposed) const {
    return {p_.operand_means.from_row(chunk.first), p_.padded(chunk.width), p_.dim, transposed};
  }

  // `swept`: an earlier pass has filled the kept cosines.
  template <class Use>
  void for_each_chunk(bool swept, Use use) {
    for (int64_t first = 0; first < p_.classes;) {
      const bool kept = first < p_.kept_classes;
      const int64_t end = kept ? std::min(p_.kept_classes, p_.classes) : p_.classes;
      const int64_t width = std::min(width_, end - first);
      if (!kept && !recomputed_) recomputed_ = matrix(p_.batch, width_, p_.product).data;
      void* data = kept ? Matrix{p_.kept, p_.product, p_.batch}.at(first) : recomputed_;
      const Chunk chunk{first, width, {data, p_.product, round_up(width, kPitch)}};
      if (!(kept && swept)) {
        const Operand out{chunk.cosines, p_.batch, p_.padded(width), false};
        runtime_.multiply(out, features(), means_of(chunk, true));
      }
      use(chunk);
      first += width;
    }
  }

  const Problem<T>& p_;
  Kernels<T>& kernels_;
  Runtime& runtime_;
  const int64_t scratch_;
  int64_t width_;
  void* recomputed_ = nullptr;
};

}  // namespace student
