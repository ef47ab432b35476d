// The forward pass in one kernel: cos = x mu' on the tensor cores, and from there to the row sums.
//
// A block takes 128 rows and walks along a part of the classes. The rows' Sums wait in shared
// memory, which leaves the registers to the square.
#include "cuda/fused_classes.cuh"

namespace student::cuda {
namespace {

// Beyond this, merging a row's parts in the thread that closes it costs more than a launch.
constexpr int kMostUnfoldedParts = 8;

// Takes row i's slots out of the rest. `first` is the square's first class, among all.
STUDENT_DEVICE void hide_slots(const Problem<float>& p, int64_t i, int64_t first, Square& z,
                               int r) {
  unsigned hidden = 0;  // a bit for each cell
#pragma unroll 1
  for (int j = 0; j < p.slots; ++j) {
    const uint64_t column = p.slot[i * p.slots + j].label - first;
    if (column >= kSide || column / 2 % Square::kLanes != z.place()) continue;
    hidden |= 1u << (column / 8 * 2 + column % 2);
  }
  if (!__any_sync(kAllLanes, hidden)) return;
  STUDENT_CELLS(c) z.at(r, c) = hidden & 1u << c ? kOutside<float> : z.at(r, c);
}

// JNPL's top class and runner-up, before `kept.top` has seen the square.
STUDENT_DEVICE void track_top_two(Sums<float>& kept, Square& z, int r, int64_t first) {
  float top = kOutside<float>, second = top;
  int best = 0;
  STUDENT_CELLS(c) {
    second = fmaxf(second, fminf(z.at(r, c), top));
    if (z.at(r, c) > top) top = z.at(r, c), best = c;
  }
  const float of_row = across_row(top, Max{});
  const int own = z.column(best), column = across_row(top == of_row ? own : kSide, Min{});
  second = across_row(column == own ? second : top, Max{});
  if (z.place() != 0) return;
  kept.second = fmaxf(fmaxf(kept.second, second), fminf(kept.top, of_row));
  if (of_row > kept.top) kept.top_class = first + column;
}

// Adds row r of the square to `kept`, which only the row's first lane touches.
template <Link kLink>
STUDENT_DEVICE void add_row(const Problem<float>& p, Square& z, int r, Sums<float>& kept) {
  float top = kLowest<float>;
  if (z.place() == 0) top = kept.top;
  STUDENT_CELLS(c) top = fmaxf(top, z.at(r, c));
  top = across_row(top, Max{});

  Sums<float> sums{};
  if (kLink == Link::kSoftmax && p.spec.term == Term::kAPL) {  // for its sum of ln p
    STUDENT_CELLS(c) sums.z_sum += z.at(r, c) > kLowest<float> ? z.at(r, c) : 0;
  }
  STUDENT_CELLS(c) {
    const bool tie = z.at(r, c) == top;
    const float lg2_f = tie ? -INFINITY : z.at(r, c) * kLog2E - top * kLog2E, f = exp2f(lg2_f);
    if (tie) sums.ties += 1;
    sums.moment[0] += f;
    if constexpr (kLink == Link::kBounded) add_higher_moments(sums, f);
  }
  for_each_sum(kLink, [](float& sum) { sum = across_row(sum); }, sums);
  if (z.place() != 0) return;
  raise_top(kept, top, kLink);
  for_each_sum(kLink, [](float& sum, float more) { sum += more; }, kept, sums);
}

struct Shared {
  Classes classes;
  Sums<float> rows[kSide];
};

// Neighbouring blocks take the same classes, so the means leave memory once.
template <Link kLink>
STUDENT_SQUARES_KERNEL fused_sweep_kernel(Problem<float> p, Chunk chunk, Split split,
                                          Sums<float>* parts) {
  const int top = blockIdx.x * kSide, part = blockIdx.y;
  const int begin = part * split.length, end = min(begin + split.length, int(chunk.width));
  Shared& shared = beside_ring<Shared>();
  if (threadIdx.x < kSide) shared.rows[threadIdx.x] = empty_sums<float>();

  const auto before = [&](int left) { shared.classes.fill(p, chunk, left); };
  const auto after = [&](int left, Square& z) {
    if (whole_warp(top + z.row(0) >= int(p.batch))) return;
    const int64_t first = p.offset + chunk.first + left;
    shared.classes.cosines_to_z(z);
    STUDENT_ROWS(r) {
      hide_slots(p, min(top + z.row(r), int(p.batch) - 1), first, z, r);
      if (p.spec.term == Term::kJNPL) track_top_two(shared.rows[z.row(r)], z, r, first);
      add_row<kLink>(p, z, r, shared.rows[z.row(r)]);
    }
  };
  for_each_square(Panels<true>(p.unit_features, p.batch, p.dim),
                  Panels<true>(p.operand_means.from_row(chunk.first), chunk.width, p.dim), top,
                  begin, end, before, after);

  __syncthreads();
  const unsigned row = fresh_thread();
  if (row < kSide && top + row < p.batch) parts[part * p.batch + top + row] = shared.rows[row];
}

// A warp merges a row's parts into this rank's message.
STUDENT_KERNEL(1) fold_kernel(Problem<float> p, const Sums<float>* parts, int count) {
  const int64_t i = int64_t{blockIdx.x} * kWarps + warp();
  if (i >= p.batch) return;
  Sums<float> sums = empty_sums<float>();
  for (int part = lane(); part < count; part += kWarp) {
    sums = merge(sums, parts[part * p.batch + i]);
  }
  sums = sums_across_warp(sums, p.spec.link, true);
  if (lane() == 0) p.own.sums[i] = merge(p.own.sums[i], sums);
}

}  // namespace

FusedKernels::Parts FusedKernels::sweep_in_parts(const Problem<float>& p, const Chunk& chunk) {
  const int64_t most = scratch_bytes_ / (p.batch * int64_t{sizeof(Sums<float>)});
  const Split split = Split::of(card_, p.batch, chunk.width, most);
  Sums<float>* sums = scratch<Sums<float>>(split.parts * p.batch);
  const auto kernel =
      p.bounded() ? fused_sweep_kernel<Link::kBounded> : fused_sweep_kernel<Link::kSoftmax>;
  stream_.launch(kernel, grid_of_squares<Shared>(card_, split.bands, split.parts), p, chunk, split,
                 sums);
  return {sums, split.parts};
}

void FusedKernels::fold(const Problem<float>& p, Parts parts) {
  const Sums<float>* sums = parts.sums;
  stream_.launch(fold_kernel, ceil_div(p.batch, kWarps), p, sums, parts.count);
}

void FusedKernels::sweep_to_close(const Problem<float>& p, const Chunk& chunk) {
  const Parts parts = sweep_in_parts(p, chunk);
  Problem<float> swept = p;
  if (parts.count > kMostUnfoldedParts) {
    fold(p, parts);
    swept.parts = 1;
  } else {
    swept.peers.sums = parts.sums;
    swept.parts = parts.count;
  }
  close(swept);
}

}  // namespace student::cuda
