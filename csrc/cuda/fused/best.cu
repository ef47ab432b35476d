// The largest z of each row and the logarithm of its sum of exp z, with the cosines in registers.
//
// Predictions keep float32's digits. So a unit row is split into two fp16 rows, high + low, and one
// product of three times the depth gives the cosine:
//
//   cos = (x_low, x_high, x_high) . (mu_high, mu_low, mu_high)
//
// The tensor cores cut their sums off, so the small terms come first. That rules out wide tiles,
// whose slabs start at different depths.
#include "cuda/common/list.cuh"
#include "cuda/fused/cells.cuh"
#include "cuda/fused/cosines.cuh"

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
  float rate, drop, peak, inv_dof;

  STUDENT_DEVICE static Logit of(const Problem<float>& p, int k) {
    if (k >= p.classes) return {p.spec.scale, 0, kOutside<float>, 1};
    return {p.spec.scale * p.inv_dof[k], p.power[k] * kLn2, p.peak[k], p.inv_dof[k]};
  }
};

// The note about a slab's classes.
struct Logits {
  Logit logit[kPanel];
  Flag series;

  STUDENT_DEVICE void store(unsigned thread, Logit own) {
    logit[thread] = own;
    series.store(thread, needs_series(own.inv_dof));
  }

  // In place.
  STUDENT_DEVICE void cosines_to_z(Slab& z) const {
    const auto convert = [&](auto lg2_1p) {
      STUDENT_CELLS(c) {
        const Logit of = logit[Slab::column(c)];
        STUDENT_ROWS(r) { z.at(r, c) = of.peak - of.drop * lg2_1p(of.rate, gap_of(z.at(r, c))); }
      }
    };
    if (any_lane(series.is_set())) {
      convert([](float rate, float gap) { return fast_log1p(rate * gap) * kLog2E; });
    } else {
      convert([](float rate, float gap) { return __log2f(1 + rate * gap); });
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
STUDENT_DEVICE float largest_of_row(Slab& z, int r) {
  float largest = kOutside<float>;
  STUDENT_CELLS(c) largest = fmaxf(largest, z.at(r, c));
  return across_row(largest, Max{});
}

// Adds row r of the slab to `kept`, which only the row's first lane touches.
STUDENT_DEVICE void add_row(Slab& z, int r, int left, int last, Leaders& kept) {
  const bool keeps = z.place() == 0;
  float largest = largest_of_row(z, r), sum = 0;
  const float top = across_row(keeps ? fmaxf(kept.top(), largest) : largest, Max{});
  STUDENT_CELLS(c) sum += fast_exp(z.at(r, c) - top);
  sum = across_row(sum);
  if (keeps) kept.sum = kept.sum * fast_exp(kept.top() - top) + sum;

  // Each round takes every row's largest z out of the slab, until no row gains by that.
#pragma unroll 1
  while (true) {
    const bool gains = keeps && largest > fmaxf(kept.z[last], kLowest<float>);
    if (whole_warp(!gains)) return;
    int cell = Slab::kCells;  // whose column is beyond the slab
    STUDENT_UNROLL for (int c = Slab::kCells - 1; c >= 0; --c) {
      if (z.at(r, c) == largest) cell = c;
    }
    const int own = z.column(cell), column = across_row(own, Min{});
    if (gains) kept.insert(last, largest, left + column);
    if (own != column) cell = Slab::kCells;
    STUDENT_CELLS(c) z.at(r, c) = c == cell ? kOutside<float> : z.at(r, c);
    largest = largest_of_row(z, r);
  }
}

// A row's first lane keeps its Leaders.
STUDENT_RING_KERNEL fused_best_kernel(STUDENT_ARGUMENT Cosines cosines, Problem<float> p,
                                      Leaders* parts) {
  __shared__ Leaders rows[kBand];
  const auto load = [&](int k) { return Logit::of(p, k); };
  cosines.run<false, Logits>(load, [&](auto for_slabs) {
    Leaders empty{};
    STUDENT_UNROLL for (float& z : empty.z) z = -INFINITY;
    if (Slab::place() == 0) STUDENT_ROWS(r) rows[Slab::row(r)] = empty;
    for_slabs([&](int left, Slab& z, const Logits& logits) {
      logits.cosines_to_z(z);
      STUDENT_ROWS(r) add_row(z, r, left, p.best.count - 1, rows[Slab::row(r)]);
    });
    STUDENT_ROWS(r) {
      const int64_t i = Cosines::top() + Slab::row(r);
      if (i >= p.batch || Slab::place() != 0) continue;
      parts[i * cosines.split.parts + Cosines::part()] = rows[Slab::row(r)];
    }
  });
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
    const Cosines cosines =
        Cosines::of<Logits>(card_, false, halves, p.batch, halves.from_row(p.batch), p.classes,
                            most_parts, kBand * sizeof(Leaders));
    Leaders* parts = scratch<Leaders>(p.batch * cosines.split.parts);
    stream_.launch(split_kernel, ceil_div(rows, kWarps), p, halves);
    stream_.launch(fused_best_kernel, cosines.grid(), cosines, p, parts);
    stream_.launch(fold_best_kernel, ceil_div(p.batch, kWarps), p,
                   static_cast<const Leaders*>(parts), cosines.split.parts);
    return true;
  }
}

template class CudaKernels<float>;
template class CudaKernels<double>;

}  // namespace student::cuda
