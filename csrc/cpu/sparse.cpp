#include "cpu/sparse.h"

#include <vector>

#include "cpu/kernels.h"
#include "cpu/pages.h"
#include "cpu/parallel.h"

namespace student::cpu {
namespace {

template <class T>
void update_rows(const RowAdam<T>& a, int64_t begin, int64_t end) {
  constexpr int64_t kAhead = 4;  // drawn rows lie too far apart for the hardware to see them coming
  const int64_t width = a.width;
  std::vector<T> sum(width);
  for (int64_t j = begin; j < end; ++j) {
    if (j + kAhead < end) {
      for (const T* matrix : {a.parameter, a.exp_avg, a.exp_avg_sq}) {
        prefetch(matrix + a.rows[j + kAhead] * width, width * sizeof(T));
      }
    }
    if (!a.leads(j)) continue;
    const T* grad = a.values + a.order[j] * width;
    for (int64_t next = j + 1; next < a.count && !a.leads(next); ++next, grad = sum.data()) {
      const T* more = a.values + a.order[next] * width;
      for (int64_t c = 0; c < width; ++c) sum[c] = grad[c] + more[c];
    }
    const int64_t at = a.rows[j] * width;
    const RowUpdate<T> update(a, T(a.step[a.rows[j]] += 1));
    T *parameter = a.parameter + at, *exp_avg = a.exp_avg + at, *exp_avg_sq = a.exp_avg_sq + at;
    STUDENT_SIMD for (int64_t c = 0; c < width; ++c) {
      update(grad[c], parameter[c], exp_avg[c], exp_avg_sq[c]);
    }
  }
}

}  // namespace

template <class T>
void draw(const Draw<T>& d) {
  check_labels(d.labels, d.size, d.total, d.ignore_index);
  int64_t present = 0;
  for (int64_t j = 0; j < d.size; ++j) {
    if (d.is_new(j)) d.own[present++] = d.sorted[j] - d.first;
  }
  d.own[d.size] = present;
  for (int64_t j = 0; j < d.size; ++j) place_label(d, j);
  in_threads(d.count, 15, [&](int64_t begin, int64_t end) {
    for (int64_t place = begin; place < end; ++place) fill_place(d, place);
  });
}

template <class T>
void adam(const RowAdam<T>& a) {
  for (int64_t j = 0; j < a.count; ++j) {
    if (a.rows[j] < 0 || a.rows[j] >= a.height || a.order[j] < 0 || a.order[j] >= a.count) {
      throw std::invalid_argument("a sparse gradient names a row that its parameter lacks");
    }
  }
  parallel<T>(a.count, 7 + 2 * a.width / 3,
              [&](int64_t begin, int64_t end) { update_rows(a, begin, end); });
}

template void draw(const Draw<float>&);
template void draw(const Draw<double>&);
template void adam(const RowAdam<float>&);
template void adam(const RowAdam<double>&);

}  // namespace student::cpu
