// The largest z of each row and the logarithm of its sum of exp z, with the cosines in registers.
//
// Predictions keep float32's digits. So a unit row is split into two fp16 rows, high + low, and one
// product of three times the depth gives the cosine:
//
//   cos = (x_low, x_high, x_high) . (mu_high, mu_low, mu_high)
//
// The tensor cores cut their sums off, so the small terms come first.
#include "cuda/common/list.cuh"
#include "cuda/fused/cells.cuh"

namespace student::cuda {
namespace {

constexpr int kPlaces = 8;
constexpr int64_t kMostDim = 1024;  // the error of the cut sums grows with it

// A warp takes one row of `halves`: the features', and then the means'.
STUDENT_KERNEL(1) split_kernel(Problem<float> p, Matrix halves) {
  const Teams team = Teams::of_warps();
  const int64_t row = team.row(blockIdx.x), k = row - p.batch, third = halves.pitch / 3;
  if (k >= p.classes) return;
  const bool is_mean = k >= 0;
  const Matrix from = is_mean ? p.operand_means.from_row(k) : p.unit_features.from_row(row);
  const float inv_norm = is_mean ? p.to_cosine(k) : 1;
  team.for_packs<float>(p.dim, [&](int64_t column, int left) {
    Pack<float> high, low = read<float>(wide_at<float>(from, 0, column), left);
    STUDENT_EACH(float, e) {
      low[e] *= inv_norm;
      high[e] = value_of(rounded_to<__half>(low[e]));
      low[e] -= high[e];
    }
#pragma unroll 1  // unrolled, nvcc stores the halves one by one
    for (int j = 0; j < 3; ++j) {
      write_whole(wide_at<__half>(halves, row, j * third + column), j == int(is_mean) ? low : high);
    }
  });
}

// z = peak - drop * lg2(1 + rate * gap)
struct alignas(16) Logit {
  float rate, drop, peak, unused;
};

// The terms of a square's classes.
struct Classes {
  Logit logit[kSide];
  alignas(4) bool series[kSide / kWarp];

  STUDENT_DEVICE void fill(const Problem<float>& p, int left) {
    const int c = fresh_thread();
    if (whole_warp(c >= kSide)) return;
    ClassTerms<float> terms{kOutside<float>, 0, 1, 0, 0};
    if (left + c < p.classes) terms = p.terms(left + c);
    logit[c] = {p.spec.scale * terms.inv_dof, terms.power * kLn2, terms.peak, 0};
    const bool any = __any_sync(kAllLanes, needs_series(terms.inv_dof));
    if (c % kWarp == 0) series[c / kWarp] = any;
  }

  // In place.
  STUDENT_DEVICE void cosines_to_z(Square& z) const {
    constexpr int kRunOfCells = 8;
    const bool any = __any_sync(kAllLanes, series[z.thread % (kSide / kWarp)]);
    const auto convert = [&](int first, auto lg2_1p) {
      STUDENT_UNROLL for (int c = first; c < first + kRunOfCells; ++c) {
        const Logit of = logit[z.column(c)];
        STUDENT_ROWS(r) { z.at(r, c) = of.peak - of.drop * lg2_1p(of.rate, gap_of(z.at(r, c))); }
      }
    };
    STUDENT_UNROLL for (int first = 0; first < Square::kCells; first += kRunOfCells) {
      if (any) {
        convert(first, [](float rate, float gap) { return fast_log1p(rate * gap) * kLog2E; });
      } else {
        convert(first, [](float rate, float gap) { return __log2f(1 + rate * gap); });
      }
    }
  }
};

// Of one row, in a part of the classes.
struct Leaders {
  float z[kPlaces];  // in falling order; -inf in an empty place
  int k[kPlaces];
  float sum;  // of exp(z - top())

  STUDENT_DEVICE float top() const { return fmaxf(z[0], kLowest<float>); }

  // Behind its equals, which are lower classes.
  STUDENT_DEVICE void insert(int last, float own_z, int own_k) {
    int at = last;
#pragma unroll 1
    for (; at > 0 && own_z > z[at - 1]; --at) z[at] = z[at - 1], k[at] = k[at - 1];
    z[at] = own_z, k[at] = own_k;
  }
};

// Never NaN.
STUDENT_DEVICE float largest_of_row(Square& z, int r) {
  float largest = kOutside<float>;
  STUDENT_CELLS(c) largest = fmaxf(largest, z.at(r, c));
  return across_row(largest, Max{});
}

// Adds row r of the square to `kept`, which only the row's first lane touches.
STUDENT_DEVICE void add_row(Square& z, int r, int left, int last, Leaders& kept) {
  const bool keeps = z.place() == 0;
  float largest = largest_of_row(z, r), sum = 0;
  const float top = across_row(keeps ? fmaxf(kept.top(), largest) : largest, Max{});
  STUDENT_CELLS(c) sum += fast_exp(z.at(r, c) - top);
  sum = across_row(sum);
  if (keeps) kept.sum = kept.sum * fast_exp(kept.top() - top) + sum;

  // Each round takes every row's largest z out of the square, until no row gains by that.
#pragma unroll 1
  while (true) {
    const bool gains = keeps && largest > fmaxf(kept.z[last], kLowest<float>);
    if (whole_warp(!gains)) return;
    int cell = Square::kCells;  // whose column is beyond the square
    STUDENT_UNROLL for (int c = Square::kCells - 1; c >= 0; --c) {
      if (z.at(r, c) == largest) cell = c;
    }
    const int own = z.column(cell), column = across_row(own, Min{});
    if (gains) kept.insert(last, largest, left + column);
    if (own != column) cell = Square::kCells;
    STUDENT_CELLS(c) z.at(r, c) = c == cell ? kOutside<float> : z.at(r, c);
    largest = largest_of_row(z, r);
  }
}

struct Shared {
  Classes classes;
  Leaders rows[kSide];
};

// The blocks divide the work as in sweep.cu.
STUDENT_SQUARES_KERNEL fused_best_kernel(Problem<float> p, Matrix halves, Split split,
                                         Leaders* parts) {
  const int top = blockIdx.x * kSide, part = blockIdx.y;
  const int begin = part * split.length, end = min(begin + split.length, int(p.classes));
  Shared& shared = beside_ring<Shared>();
  if (threadIdx.x < kSide) {
    Leaders empty{};
    STUDENT_UNROLL for (float& z : empty.z) z = -INFINITY;
    shared.rows[threadIdx.x] = empty;
  }

  const auto before = [&](int left) { shared.classes.fill(p, left); };
  const auto after = [&](int left, Square& z) {
    if (whole_warp(top + z.row(0) >= int(p.batch))) return;
    shared.classes.cosines_to_z(z);
    STUDENT_ROWS(r) add_row(z, r, left, p.best.count - 1, shared.rows[z.row(r)]);
  };
  for_each_square<Dtype::kF16>(Panels<true>(halves, p.batch, halves.pitch),
                               Panels<true>(halves.from_row(p.batch), p.classes, halves.pitch), top,
                               begin, end, before, after);

  __syncthreads();
  const unsigned row = fresh_thread();
  if (row < kSide && top + row < p.batch)
    parts[(top + row) * int64_t{split.parts} + part] = shared.rows[row];
}

// A warp merges a row's parts, [B, count], into the results.
STUDENT_KERNEL(1) fold_best_kernel(Problem<float> p, const Leaders* parts, int count) {
  const int64_t i = int64_t{blockIdx.x} * kWarps + warp();
  if (i >= p.batch) return;
  parts += i * count;
  const int places = p.best.count;
  List<float> list(places, {-INFINITY, lane()});  // which stay where every z is NaN
#pragma unroll 1
  for (int first = 0; first < count * places; first += kWarp) {
    const int part = (first + lane()) / places, place = (first + lane()) % places;
    Entry<float> entry{-INFINITY, 0};
    if (part < count) entry = {parts[part].z[place], parts[part].k[place]};
    list.offer(entry);
  }
  const int64_t at = i * places + lane();
  if (lane() < places) p.best.z[at] = list.own.z, p.best.classes[at] = list.own.k;

  const float top = list.own.of_lane(0).z;
  float sum = 0;
  for (int part = lane(); part < count; part += kWarp) {
    sum += parts[part].sum * exp_(parts[part].top() - top);
  }
  sum = across_warp(sum);
  if (lane() == 0) p.loss[i] = top + log_(sum);
}

}  // namespace

template <class T>
bool CudaKernels<T>::best_in_one_pass(const Problem<T>& p, int64_t scratch_bytes) {
  if constexpr (sizeof(T) == 8) {
    return false;
  } else {
    const int64_t rows = p.batch + p.classes, depth = 3 * round_up(p.dim, kHalfPack);
    const int64_t room = scratch_bytes - rows * depth * int64_t{sizeof(__half)};
    const int64_t most_parts = room / std::max<int64_t>(p.batch * sizeof(Leaders), 1);
    const bool usual = p.unit_features.dtype == Dtype::kF32 && p.spec.reduction == Reduction::kNone;
    const bool fits = p.best.count <= kPlaces && p.dim <= kMostDim && rows <= kMostExtent;
    if (!(card_.tensor_cores && usual && fits && p.batch > 0 && most_parts > 0)) return false;

    const Matrix halves{scratch<__half>(rows * depth), Dtype::kF16, depth};
    const Split split = Split::of(resident_squares(card_), p.batch, p.classes, most_parts);
    Leaders* parts = scratch<Leaders>(p.batch * split.parts);
    stream_.launch(split_kernel, ceil_div(rows, kWarps), p, halves);
    stream_.launch(fused_best_kernel, grid_of_squares<Shared>(card_, split.bands, split.parts), p,
                   halves, split, parts);
    stream_.launch(fold_best_kernel, ceil_div(p.batch, kWarps), p,
                   static_cast<const Leaders*>(parts), split.parts);
    return true;
  }
}

template class CudaKernels<float>;
template class CudaKernels<double>;

}  // namespace student::cuda
