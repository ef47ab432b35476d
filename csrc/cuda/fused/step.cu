// The order of the fused launches, and the memory between them.
#include "cuda/common/close.cuh"
#include "cuda/fused/flash.cuh"

namespace student::cuda {

bool FusedStep::serves(const Problem<float>& p, int device) {
  const Term term = p.spec.term;
  const bool one_sum = !p.bounded() && !p.weighs() && term != Term::kAPL && term != Term::kJNPL &&
                       term != Term::kBest;
  const bool fits = p.batch > 0 && std::max(p.batch, p.dim) <= kMostPitch &&
                    std::max(p.classes, p.batch * (p.slots + 1)) <= kMostExtent;
  const bool half = p.unit_features.dtype == Dtype::kF16 && p.product == Dtype::kF32;
  return one_sum && fits && half && Card(device).tensor_cores;
}

FusedStep::FusedStep(const Problem<float>& p, int device, void* stream, Runtime& runtime,
                     int64_t scratch)
    : CudaKernels(device, stream, runtime), p_(p), scratch_bytes_(scratch) {
  backward_.fused = true;
  // Problem::kept has room for this many floats in each row.
  const int64_t floats = p.kept_classes, dim = p.unit_features.pitch;
  if (floats >= dim && can_flash(card_, p.dim)) {
    pushes_ = {p.kept, Dtype::kF32, dim};
  } else {
    const int64_t room = std::min(2 * floats, kMostPitch);
    kept_classes_ = room >= p.classes ? p.classes : room / kSide * kSide;
    kept_ = {p.kept, Dtype::kBF16, room >= p.classes ? room : kept_classes_};
    // With no class close by, a row's highest E is about that of a common class at cos = 0. The
    // guess leaves more room above that than below.
    const ClassTerms<float> common = p.terms_from(1, 1 / float(p.total), 1);
    guess_ = std::round(density(common, p.spec.scale, 1.0f).z * kLog2E) + 15;
  }
}

void FusedStep::forward(int stages) {
  const bool closes = stages & kClose;
  const bool fold_closes = closes && (stages & kSweep) && p_.batch <= kMostRowsClosedByWarps;
  if (stages & kSweep) {
    prepare(p_);
    fold(pushes_.data ? flash_rows() : sweep_and_keep(), fold_closes);
  }
  if (closes && !fold_closes) close(p_);
}

void FusedStep::backward(Gradients<float> g) {
  pushes_.data ? backward_by_flash(g) : backward_from_kept(g);
}

void FusedStep::backward_from_kept(Gradients<float> g) {
  const int64_t batch = p_.batch, dim = p_.dim, pitch = p_.unit_features.pitch;
  const int64_t classes = p_.classes, others = classes - kept_classes_;
  const bool many_rows = batch > 4096;

  // A class costs its column sums, a bf16 mean, and at worst a column of E and a row of mean_part.
  const int64_t bytes = 8 + 2 * pitch + (others ? 2 * batch : 0) + (many_rows ? 4 * dim : 0);
  const int64_t most = std::min(scratch_bytes_ / bytes, kMostPitch);
  const int64_t kept_width = kept_classes_ ? even_width(kept_classes_, most, kSide) : 0;
  const int64_t other_width = others ? even_width(others, most, kSide) : 0;
  const int64_t widest = std::min(std::max(kept_width, other_width), p_.padded(classes));

  const Matrix again = others ? matrix(batch, other_width, Dtype::kBF16) : Matrix{};
  const Matrix scaled = g.means.data ? matrix(batch, pitch, Dtype::kBF16) : Matrix{};
  const Matrix means = g.features.data ? matrix(widest, pitch, Dtype::kBF16) : Matrix{};
  if (g.features.data) {
    g.feature_sum = g.features.dtype == Dtype::kF32 ? g.features : matrix(batch, dim, Dtype::kF32);
  }
  // Many rows on few squares would leave the card idle. The library splits them.
  const int64_t squares = ceil_div(widest, kSide) * ceil_div(dim, kSide);
  if (g.means.data && many_rows && 2 * squares < card_.processors) {
    g.mean_part = matrix(widest, dim, Dtype::kF32);
  }

  for (Chunk chunk{}; chunk.first < classes; chunk.first += chunk.width) {
    if (chunk.first < kept_classes_) {
      chunk.width = std::min(kept_width, kept_classes_ - chunk.first);
      g.tile = {kept_.at(0, chunk.first), kept_.dtype, kept_.pitch};
    } else {
      chunk.width = std::min(other_width, classes - chunk.first);
      sweep_again(chunk, g.tile = again);
    }
    sum_columns(g, chunk, chunk.first == 0 ? scaled : Matrix{}, means);

    const int64_t width = p_.padded(chunk.width);
    Product products[2];
    int count = 0;
    if (g.features.data) {
      if (chunk.first > 0 && !g.feature_part.data) g.feature_part = matrix(batch, dim, Dtype::kF32);
      products[count++] = {{chunk.first > 0 ? g.feature_part : g.feature_sum, batch, dim, false},
                           {g.tile, batch, width, false},
                           {means, width, dim, false}};
    }
    if (g.mean_part.data) {
      products[count++] = {{g.mean_part, width, dim, false},
                           {g.tile, batch, width, true},
                           {scaled, batch, dim, false}};
    }
    multiply(runtime_, products, count);
    g.means.data && !g.mean_part.data ? multiply_and_collect(g, chunk, scaled)
                                      : collect(p_, g, chunk);
  }
}

void FusedStep::backward_by_flash(Gradients<float> g) {
  g.feature_sum = pushes_;
  if (!g.means.data && !g.dof) return collect(p_, g, {0, p_.classes});
  const RowLevel* levels = find_levels(g);

  // A float32 gradient is written in place, and in one chunk, unless the rows come in groups.
  const bool in_place = g.means.dtype == Dtype::kF32 && p_.dim % 2 == 0 &&
                        reinterpret_cast<uintptr_t>(g.means.data) % 8 == 0;
  const int64_t pitch = pushes_.pitch, fits = scratch_bytes_ / (4 * pitch + 4);
  const int64_t most = in_place || !g.means.data ? p_.padded(p_.classes) + kSide : fits;
  const int64_t width = std::min(even_width(p_.classes, most, kSide), p_.classes);
  const Split split = Split::of(card_.processors, width, p_.batch, fits / width);
  backward_.groups = split.parts, backward_.finished = true;
  backward_.dof_parts = scratch<float>(split.parts * width);
  if (g.means.data) {
    const bool direct = in_place && split.parts == 1;
    g.mean_part = direct ? g.means : matrix(split.parts * width, pitch, Dtype::kF32);
  }
  for (int64_t first = 0; first < p_.classes; first += width) {
    const Chunk chunk{first, std::min(width, p_.classes - first)};
    flash_classes(g, chunk, levels, split.length);
    collect(p_, g, chunk);
  }
}

Matrix FusedStep::matrix(int64_t rows, int64_t columns, Dtype dtype) {
  return {scratch<char>(rows * columns * size_of(dtype)), dtype, columns};
}

}  // namespace student::cuda
