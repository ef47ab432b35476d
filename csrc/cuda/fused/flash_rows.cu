// The flash design's forward pass. A block takes 128 rows of the batch and a part of the classes,
// and gives each row's sum of f and its E mu, which is the features' gradient but for the factor c.
#include "cuda/fused/flash.cuh"
#include "cuda/fused/split.cuh"

namespace student::cuda {
namespace {

struct RowSide {
  using Note = Curves;
  const Problem<float>& p;
  int top;
  Exceptions exceptions;

  STUDENT_DEVICE Marks find(const Curves& curves, Slab& cosines, int left) {
    return exceptions.find(p, curves, cosines, top, left);
  }

  template <bool kCareful>
  STUDENT_DEVICE Cell cell(const Curves& curves, float cos, int, int column) const {
    return curves.cell<kCareful>(cos, column);
  }

  STUDENT_DEVICE bool has_signs(const Curves&) const { return false; }
  STUDENT_DEVICE float sign(const Curves&, int) const { return 1; }
};

// Neighbouring blocks take the same classes, so the means leave memory once.
template <int kSlabs>
STUDENT_RING_KERNEL flash_rows_kernel(STUDENT_ARGUMENT FlashOperands operands, Problem<float> p,
                                      int length, Parts parts) {
  if (!kFlashes<kSlabs>) return __trap();
  const int top = blockIdx.x * kBand, part = blockIdx.y;
  const int begin = part * length, end = min(begin + length, int(p.classes));
  const auto copy = [&](Feed& feed) { operands.copy<kSlabs>(feed, top, begin, end); };
  const auto write = [&](Feed& feed) {
    feed.notes.write_all<Curves>(begin, end, [&](int k) { return Curves::load(p, k, end); });
  };
  run_roles(operands.rings, copy, write, [&](Feed& feed) {
    RowSide side{p, top, {p, top, begin}};
    Flash<kSlabs> flash;
    flash.run(feed, side, begin, end);
    STUDENT_ROWS(r) {
      const int64_t i = top + Slab::row(r), at = part * p.batch + i;
      const Outlet outlet{i < p.batch ? static_cast<char*>(parts.pushes.at(at)) : nullptr, true};
      flash.write(r, 1, outlet, int(parts.pushes.pitch), Dtype::kF32);
      if (i >= p.batch || Slab::place() != 0) continue;
      parts.rows[at] = {flash.sum[r], flash.shift[r], side.exceptions.nearest[r]};
    }
  });
}

}  // namespace

Parts FusedStep::flash_rows() {
  const int64_t part_bytes = p_.batch * (sizeof(Part) + pushes_.pitch * sizeof(float));
  Split split = Split::of(card_, p_.batch, p_.classes, 2, scratch_bytes_ / part_bytes);
  if (split.length > kMostTerms) {
    split = {split.bands, int(ceil_div(p_.classes, kMostTerms)), int(kMostTerms)};
  }
  const Parts parts{split.parts, scratch<Part>(split.parts * p_.batch),
                    matrix(split.parts * p_.batch, pushes_.pitch, Dtype::kF32)};
  const FlashOperands operands{Panels::of(card_, p_.unit_features, p_.batch),
                               Panels::of(card_, p_.operand_means, p_.classes),
                               flash_rings(card_, p_.dim, 0, sizeof(Curves))};
  stream_.launch(STUDENT_FLASH_KERNEL(flash_rows_kernel, p_.dim),
                 operands.rings.grid(split.bands, split.parts), operands, p_, split.length, parts);
  return parts;
}

}  // namespace student::cuda
