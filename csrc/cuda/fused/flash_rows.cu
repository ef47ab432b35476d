// The flash design's forward pass. A block takes 128 rows of the batch and a part of the classes,
// and gives each row's sum of f and its E mu, which is the features' gradient but for the factor c.
#include "cuda/fused/flash.cuh"
#include "cuda/fused/rows.cuh"

namespace student::cuda {
namespace {

struct RowSide {
  using Terms = Curves<Slab::kWidth>;
  const Problem<float>& p;
  int top;
  Exceptions exceptions;

  STUDENT_DEVICE void start(int) {}

  STUDENT_DEVICE ClassTerms<float> load(unsigned thread, int left) const {
    return Terms::load(p, thread, left, int(p.classes));
  }

  STUDENT_DEVICE void store(Terms& curves, unsigned thread, ClassTerms<float> terms) const {
    curves.store(p, thread, terms);
  }

  STUDENT_DEVICE bool find(Slab& cosines, int left, unsigned (&hidden)[2]) {
    return exceptions.find(p, cosines, top, left, hidden);
  }

  STUDENT_DEVICE bool wants_care(const Terms& curves, unsigned thread) const {
    return curves.want_care(thread);
  }

  template <bool kCareful>
  STUDENT_DEVICE Cell cell(const Terms& curves, Slab& cosines, int r, int c) const {
    return curves.cell<kCareful>(cosines, r, c);
  }

  STUDENT_DEVICE bool have_signs(const Terms&, unsigned) const { return false; }
  STUDENT_DEVICE float sign(const Terms&, int) const { return 1; }
};

// Neighbouring blocks take the same classes, so the means leave memory once.
template <int kSquares>
STUDENT_KERNEL(1)
flash_rows_kernel(Problem<float> p, int length, Parts parts) {
  const int top = blockIdx.x * kSide, part = blockIdx.y, begin = part * length;
  RowSide side{p, top};
  Flash<kSquares> flash;
  flash.run(side, {p.unit_features, p.batch, p.dim}, {p.operand_means, p.classes, p.dim}, top,
            begin, min(begin + length, int(p.classes)));
  STUDENT_ROWS(r) {
    const int64_t i = top + Square::row_of(threadIdx.x, r), at = part * p.batch + i;
    if (i >= p.batch) continue;
    flash.write(r, 1, parts.pushes, at);
    if (threadIdx.x % Square::kLanes != 0) continue;
    parts.rows[at] = {flash.sum[r], flash.shift[r], side.exceptions.nearest[r]};
  }
}

}  // namespace

Parts FusedStep::flash_rows() {
  const int64_t part_bytes = p_.batch * (sizeof(Part) + pushes_.pitch * sizeof(float));
  const Split split =
      Split::of(card_.processors, p_.batch, p_.classes, scratch_bytes_ / part_bytes);
  const Parts parts{split.parts, scratch<Part>(split.parts * p_.batch),
                    matrix(split.parts * p_.batch, pushes_.pitch, Dtype::kF32)};
  stream_.launch(flash_squares(p_.dim) == 1 ? flash_rows_kernel<1> : flash_rows_kernel<2>,
                 {split.bands, split.parts, flash_bytes(p_.dim)}, p_, split.length, parts);
  return parts;
}

}  // namespace student::cuda
