// The buffer that is saved between the two passes. It holds the state of layout.h, the unit rows,
// and as many of the cosines as the workspace has room for.
#pragma once

#include <optional>

#include "layout.h"
#include "numbers.h"
#ifdef STUDENT_WITH_CUDA
#include "cuda/fused/step.h"
#endif

namespace student {

struct Place {
  bool is_gpu;
#ifdef STUDENT_WITH_CUDA
  std::optional<cuda::Card> card;

  Place(bool is_gpu, int index) : is_gpu(is_gpu) {
    if (is_gpu) card.emplace(index);
  }
#else
  Place(bool is_gpu, int) : is_gpu(is_gpu) {}
#endif
};

constexpr int64_t kMatrixAlignment = 256;  // bytes, as cuBLAS likes them

// The workspace's share for the chunk in hand. A GPU needs wide chunks to stay busy.
inline int64_t scratch_bytes(const Numbers& n, Place place) {
  constexpr int64_t kMost = 1 << 30;  // wider chunks gain nothing
  return std::min(n.workspace / (place.is_gpu ? 2 : 8), kMost);
}

// The buffer's size as a function of the batch and the classes. Under torch.compile those may be
// symbols, so `allocate` in native.py repeats the two formulas; tests/loss/footprints.py compares.
struct Footprint {
  int64_t fixed, per_row, per_label, per_class;  // bytes
  int64_t step, cell_bytes;  // cells are kept for all rows, and for `step` classes at a time
  int64_t room = 0, room_per_row = 0;  // bytes for the cells, and what each row takes from those
  int64_t flash_floats = 0;            // what the flash design keeps of a row; it is in `per_row`

  int64_t kept_classes(int64_t batch, int64_t classes) const {
    const int64_t left = std::max<int64_t>(room - batch * room_per_row, 0);
    const int64_t fits = left / (std::max<int64_t>(batch, 1) * step * cell_bytes);
    return std::min(ceil_div(classes, step), fits) * step;
  }
  int64_t bytes(int64_t batch, int64_t classes, int64_t labels) const {
    const int64_t row = per_row + labels * per_label + kept_classes(batch, classes) * cell_bytes;
    return fixed + batch * row + classes * per_class;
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
  f.per_row = State::part + State::row + p.draws() * State::slot + unit_row;
  f.per_label = State::slot;
  f.per_class = State::per_class + unit_mean;
  f.step = kPitch;
  f.cell_bytes = size_of(p.product);
  if (!n.keep && (!p.weighs() || p.spec.term == Term::kRank)) return f;

  f.room = n.workspace - scratch_bytes(n, place);
  if (!place.is_gpu) return f;
  f.room_per_row =
      p.dim * (size_of(operand) + 2 * sizeof(T));  // unit features; their gradient, twice
#ifdef STUDENT_WITH_CUDA
  if constexpr (sizeof(T) == 4) {
    if (!cuda::FusedStep::suits(p, *place.card)) return f;
    f.step = cuda::Kept::kPlane;
    f.cell_bytes = size_of(Dtype::kBF16);
    if (p.dim > place.card->most_flash_dim()) return f;
    f.room = 0;
    f.flash_floats = round_up(p.dim, kPitch);
    f.per_row += f.flash_floats * sizeof(float);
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

  // FusedStep takes Problem::kept_classes for the number of floats that each row has.
  const int64_t size = size_of(p.product);
  p.kept_classes = f.flash_floats + f.kept_classes(p.batch, p.classes) * f.cell_bytes / size;
  p.kept = saved.take<char>(p.batch * p.kept_classes * size, kMatrixAlignment);
}

}  // namespace student
