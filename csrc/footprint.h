// The buffer that is saved between the two passes. It holds the state of layout.h, the unit rows,
// and as many of the cosines as the workspace has room for.
#pragma once

#include "layout.h"
#include "numbers.h"
#ifdef STUDENT_WITH_CUDA
#include "cuda/fused/step.h"
#endif

namespace student {

struct Place {
  bool is_gpu;
  int index;
};

constexpr int64_t kMatrixAlignment = 256;  // bytes, as cuBLAS likes them

// The workspace's share for the chunk in hand. A GPU needs wide chunks to stay busy.
inline int64_t scratch_bytes(const Numbers& n, Place place) {
  constexpr int64_t kMost = 1 << 30;  // wider chunks gain nothing
  return std::min(n.workspace / (place.is_gpu ? 2 : 8), kMost);
}

// The buffer's size as a function of the batch and the classes. Under torch.compile those may be
// symbols, so native.py takes the first eight numbers and evaluates `bytes` itself.
struct Footprint {
  int64_t fixed, row, label, per_class;  // bytes
  int64_t step = kPitch, cell = 0;       // whole steps of classes are kept, in `cell` bytes each
  int64_t room = 0, less = 0;            // of which each row takes `less` away for other uses
  int64_t flash_floats = 0;              // what the flash design keeps of a row; `row` includes it

  int64_t kept(int64_t batch, int64_t classes) const {
    const int64_t left = std::max<int64_t>(room - batch * less, 0);
    return std::min(batch * round_up(classes, step) * cell, left);
  }
  int64_t bytes(int64_t batch, int64_t classes, int64_t labels) const {
    return fixed + batch * (row + labels * label) + classes * per_class + kept(batch, classes);
  }
};

template <class T>
bool needs_unit_means(const Problem<T>& p) {
  return p.unit_features.dtype != kDtype<T> || p.means.dtype != kDtype<T>;
}

// Beside what `problem_from` sets, it reads only D, the means' dtype and `weighs`.
template <class T>
Footprint footprint_of(const Problem<T>& p, const Numbers& n, Place place) {
  using State = StateBytes<T>;
  const Dtype operand = p.unit_features.dtype;
  const int64_t unit_row = p.padded(p.dim) * size_of(operand);
  const int64_t unit_mean = needs_unit_means(p) ? unit_row : 0;
  Footprint f;
  f.fixed = State::fixed + (place.is_gpu ? kCudaSpareRows * State::part : 0) +
            2 * kMatrixAlignment + (p.padded(1) - 1) * unit_mean;
  f.row = State::part + State::row + p.draws() * State::slot + unit_row;
  f.label = State::slot;
  f.per_class = State::per_class + unit_mean;
  if (!n.keep && (!p.weighs() || p.spec.term == Term::kRank)) return f;

  f.cell = size_of(p.product);
  f.room = n.workspace - scratch_bytes(n, place);
  if (!place.is_gpu) return f;
  f.less = p.dim * (size_of(operand) + 2 * sizeof(T));  // unit features; their gradient, twice
#ifdef STUDENT_WITH_CUDA
  if constexpr (sizeof(T) == 4) {
    if (!cuda::FusedStep::suits(p, place.index)) return f;
    const bool flashes = p.dim <= cuda::most_flash_dim(place.index);
    f.step = cuda::Kept::kPlane;
    f.cell = flashes ? 0 : size_of(Dtype::kBF16);
    f.flash_floats = flashes ? round_up(p.dim, kPitch) : 0;
    f.row += f.flash_floats * sizeof(float);
  }
#endif
  return f;
}

// Points a problem, whose inputs are set, into a buffer of its footprint's size.
template <class T>
void attach_saved(Problem<T>& p, const Footprint& f, void* data, Place place) {
  Carver saved(data, f.bytes(p.batch, p.classes, p.given));
  lay_out(p, saved, place.is_gpu ? kCudaSpareRows : 0);

  Matrix& units = p.unit_features;
  const int64_t rows = p.batch + (needs_unit_means(p) ? p.padded(p.classes) : 0);
  units.pitch = p.padded(p.dim);
  units.data = saved.take<char>(rows * units.pitch * size_of(units.dtype), kMatrixAlignment);
  p.operand_means = needs_unit_means(p) ? units.from_row(p.batch) : p.means;

  const int64_t column = p.batch * size_of(p.product);
  const int64_t fits = column ? f.kept(p.batch, p.classes) / column / kPitch * kPitch : 0;
  p.kept_classes = f.flash_floats + fits;
  p.kept = saved.take<char>(p.kept_classes * column, kMatrixAlignment);
}

}  // namespace student
