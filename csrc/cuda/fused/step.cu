// The order of the fused launches, and the memory between them.
#include "cuda/common/close.cuh"
#include "cuda/fused/flash.cuh"
#include "cuda/fused/split.cuh"

namespace student::cuda {

// Each of a row's slots may take a [B, D] matrix beside the workspace.
constexpr int kMostWaitingSlots = 3;

int Card::most_flash_dim() const { return slabs_of_tile(true, hopper) * kPanel; }

bool FusedStep::suits(const Problem<float>& p, const Card& card) {
  const Term term = p.spec.term;
  const bool one_sum = !p.bounded() && !p.weighs() && term != Term::kAPL && term != Term::kJNPL &&
                       term != Term::kBest;
  return one_sum && p.unit_features.dtype == Dtype::kF16 && card.tensor_cores;
}

bool FusedStep::serves(const Problem<float>& p, const Card& card) {
  const int64_t extent = std::max({p.classes, p.dim, p.batch * (p.slots + 1)});
  return p.batch > 0 && extent <= kMostExtent && suits(p, card);
}

FusedStep::FusedStep(const Problem<float>& p, const Card& card, void* stream, Runtime& runtime,
                     int64_t scratch)
    : CudaKernels(card, stream, runtime), p_(p), scratch_bytes_(scratch) {
  backward_.fused = true;
  // Problem::kept has room for this many floats in each row.
  const int64_t floats = p.kept_classes, dim = p.unit_features.pitch;
  if (floats >= dim && p.dim <= card.most_flash_dim()) {
    pushes_ = {p.kept, Dtype::kF32, dim};
  } else {
    const int64_t room = 2 * floats / Kept::kPlane * Kept::kPlane;
    kept_ = {static_cast<uint16_t*>(p.kept), unsigned(p.batch), int(std::min(room, p.classes))};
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
  const int64_t batch = p_.batch, kept = kept_.classes, others = p_.classes - kept;
  const int64_t row_bytes = p_.unit_features.pitch * sizeof(float);
  // The features' splits get a quarter of the scratch, and the chunk gets the rest.
  const int64_t room = scratch_bytes_ / 4 * 3, again_bytes = others ? 2 * batch : 0;
  const int64_t most = classes_with_room(g, room, again_bytes);
  const int64_t kept_width = kept ? even_width(kept, most, kBand) : 0;
  const int64_t other_width = others ? even_width(others, most, kBand) : 0;
  const int64_t widest = std::max(std::min(kept_width, kept), std::min(other_width, others));
  const Kept again{others ? scratch<uint16_t>(batch * other_width) : nullptr, unsigned(batch)};
  const Tiling tiling =
      tile_products(g, widest, scratch_bytes_ / 4 / (batch * row_bytes),
                    (room - again_bytes * other_width) / (widest * (row_bytes + 4)));
  const Operands operands = g.means.data || g.dof ? find_factors(g) : Operands{};
  begin_groups(g, widest, tiling.rows);
  if ((backward_.splits = tiling.splits)) {
    g.feature_sum = matrix(tiling.splits * batch, p_.unit_features.pitch, Dtype::kF32);
  }
  for (Chunk chunk{}; chunk.first < p_.classes; chunk.first += chunk.width) {
    const bool is_kept = chunk.first < kept;
    chunk.width = is_kept ? std::min(kept_width, kept - chunk.first)
                          : std::min(other_width, p_.classes - chunk.first);
    const Kept tile = is_kept ? kept_.part(chunk.first, chunk.width) : again.part(0, chunk.width);
    if (!is_kept) sweep_again(chunk, tile);
    products(g, chunk, tile, tiling, operands);
    collect(p_, g, chunk);
  }
}

void FusedStep::backward_by_flash(Gradients<float> g) {
  g.feature_sum = pushes_;
  if (!g.means.data && !g.dof) return collect(p_, g, {0, p_.classes});
  const RowLevel* levels = find_levels(g);
  const int64_t width =
      std::min(even_width(p_.classes, classes_with_room(g, scratch_bytes_, 0), kBand), p_.classes);
  const int64_t group_bytes = width * (pushes_.pitch + 1) * sizeof(float);
  const int64_t most_groups =
      std::min(scratch_bytes_ / group_bytes, card_.processors / ceil_div(width, kBand));
  const int rows = Split::of(card_, width, p_.batch, 4, most_groups).length;
  begin_groups(g, width, rows);
  for (int64_t first = 0; first < p_.classes; first += width) {
    const Chunk chunk{first, std::min(width, p_.classes - first)};
    flash_classes(g, chunk, levels, rows);
    collect(p_, g, chunk);
  }
}

// Whether Backward::direct is possible. In half precision the slots' classes need room.
bool FusedStep::may_be_direct(const Gradients<float>& g) const {
  if (!g.means.data || p_.dim % 4 || reinterpret_cast<uintptr_t>(g.means.data) % 16) return false;
  const int64_t slots = p_.batch * backward_.pulls_of_row(p_);
  return g.means.dtype == Dtype::kF32 || (slots < p_.classes && p_.slots <= kMostWaitingSlots);
}

// The most classes in a chunk, if each takes `more_bytes` beside its row of Gradients::mean_part.
int64_t FusedStep::classes_with_room(const Gradients<float>& g, int64_t room,
                                     int64_t more_bytes) const {
  const bool has_row = g.means.data && !may_be_direct(g);
  const int64_t bytes = more_bytes + (has_row ? p_.unit_features.pitch * sizeof(float) : 0);
  return bytes ? std::min(room / bytes, kMostTerms) : kMostTerms;
}

// Makes room for the addends of the classes' gradients, one from each group of `rows` rows.
void FusedStep::begin_groups(Gradients<float>& g, int64_t width, int rows) {
  const int64_t groups = backward_.groups = int(ceil_div(p_.batch, rows));
  if (g.means.data || g.dof) backward_.dof_parts = scratch<float>(groups * width);
  if (!g.means.data) return;
  backward_.direct = groups == 1 && may_be_direct(g);
  if (backward_.direct && g.means.dtype == Dtype::kF32) return;
  const int64_t addends = backward_.direct ? backward_.pulls.count : groups * width;
  g.mean_part = matrix(addends, p_.unit_features.pitch, Dtype::kF32);
}

Matrix FusedStep::matrix(int64_t rows, int64_t columns, Dtype dtype) {
  return {scratch<char>(rows * columns * size_of(dtype)), dtype, columns};
}

}  // namespace student::cuda
