// The draw takes two launches, and an update of RowAdam takes one.
#include "cuda/common/team.cuh"
#include "cuda/sparse.h"

#undef NDEBUG  // the checks of labels and rows are part of the interface
#include <assert.h>

namespace student::cuda {
namespace {

// One block lists the batch's distinct classes. Each thread takes a run of the sorted labels.
template <class T>
STUDENT_KERNEL(1)
own_classes_kernel(Draw<T> d) {
  __shared__ int64_t counts[kThreads];
  const int64_t length = ceil_div(d.size, kThreads), begin = threadIdx.x * length;
  const int64_t end = at_most(begin + length, d.size);
  int64_t count = 0, place = 0;
  for (int64_t j = begin; j < end; ++j) count += d.is_new(j);
  counts[threadIdx.x] = count;
  __syncthreads();
  for (unsigned other = 0; other < threadIdx.x; ++other) place += counts[other];
  for (int64_t j = begin; j < end; ++j) {
    if (d.is_new(j)) d.own[place++] = d.sorted[j] - d.first;
  }
  if (threadIdx.x == kThreads - 1) d.own[d.size] = place;
}

// There are more places than labels, so the first threads take one of each.
template <class T>
STUDENT_KERNEL(1)
draw_kernel(Draw<T> d) {
  const int64_t at = thread_index(blockIdx.x);
  if (at < d.count) fill_place(d, at);
  if (at >= d.size) return;
  const int64_t label = d.labels[at];
  const bool label_in_range = label == d.ignore_index || (label >= 0 && label < d.total);
  assert(label_in_range && "target holds a label outside [0, num_classes)");
  place_label(d, at);
}

// A team takes one row of the gradient.
template <class T>
STUDENT_KERNEL(resident<T>(3))
adam_kernel(RowAdam<T> a, Teams team) {
  const int64_t j = team.row(blockIdx.x);
  if (j >= a.count) return;
  const int64_t row = a.rows[j];
  const auto has_values = [&](int64_t at) { return uint64_t(a.order[at]) < uint64_t(a.count); };
  const bool row_in_range = uint64_t(row) < uint64_t(a.height) && has_values(j);
  assert(row_in_range && "a sparse gradient names a row that its parameter lacks");
  if (!row_in_range || !a.leads(j)) return;

  const float step = a.step[row] + 1;
  team.sync();  // all have read the step before one writes it
  if (team.rank() == 0) a.step[row] = step;
  const RowUpdate<T> update(a, T(step));
  team.for_packs<T>(a.width, [&](int64_t column, int left) {
    const int64_t at = row * a.width + column;
    Pack<T> parameter = read<T>(a.parameter + at, left), exp_avg = read<T>(a.exp_avg + at, left);
    Pack<T> exp_avg_sq = read<T>(a.exp_avg_sq + at, left), grad = filled(T(0));
#pragma unroll 1
    for (int64_t next = j; next < a.count && a.rows[next] == row && has_values(next); ++next) {
      const Pack<T> more = read<T>(a.values + a.order[next] * a.width + column, left);
      STUDENT_EACH(T, e) grad[e] += more[e];
    }
    STUDENT_EACH(T, e) update(grad[e], parameter[e], exp_avg[e], exp_avg_sq[e]);
    write(a.parameter + at, left, parameter);
    write(a.exp_avg + at, left, exp_avg);
    write(a.exp_avg_sq + at, left, exp_avg_sq);
  });
}

}  // namespace

template <class T>
void draw(const Draw<T>& d, int device, void* handle) {
  const Stream stream(device, handle);
  stream.launch(own_classes_kernel<T>, 1, d);
  stream.launch(draw_kernel<T>, ceil_div(d.count, kThreads), d);
}

template <class T>
void adam(const RowAdam<T>& a, int device, void* handle) {
  const Teams teams = Teams::for_rows_of<T>(a.width);
  Stream(device, handle).launch(adam_kernel<T>, teams.blocks(a.count), a, teams);
}

template void draw(const Draw<float>&, int, void*);
template void draw(const Draw<double>&, int, void*);
template void adam(const RowAdam<float>&, int, void*);
template void adam(const RowAdam<double>&, int, void*);

}  // namespace student::cuda
