// For a batch that is large, or crowded into few classes: merge the runs, and sum the segments.
#include "cuda/common/pulls.cuh"
#include "cuda/common/team.cuh"

namespace student::cuda {
namespace {

constexpr int64_t kCrowd = 32;  // slots to a class, from which segments are worth their launch
constexpr int kLeastSegmentBits = 4;
constexpr int64_t kMostSegments = 4096;

// Merges neighbouring runs. Each slot counts those of the other run that go before it.
template <class T>
STUDENT_KERNEL(1)
merge_kernel(Pulls<T> from, Pull<T>* to, unsigned run) {
  const unsigned at = unsigned(thread_index(blockIdx.x)), count = unsigned(from.count);
  if (at >= count) return;
  const Pull<T> pull = from.sorted[at];
  const bool second = at & run;
  const unsigned other = min((at ^ run) & ~(run - 1), count);
  const Range others{other, min(other + run, count)};
  const unsigned before = lower_bound(from.sorted, others, pull.k + second) - other;
  to[(at & ~run) + before] = pull;
}

template <class T>
STUDENT_KERNEL(resident<T>(2))
segments_kernel(Problem<T> p, Pulls<T> pulls, Teams team) {
  const int64_t segment = team.row(blockIdx.x);
  const int64_t begin = segment << pulls.segment_bits, end = (segment + 1) << pulls.segment_bits;
  if (end > pulls.count) return;
  const int64_t k = pulls.sorted[begin].k;
  if (k == p.classes || k != pulls.sorted[end - 1].k) return;

  T dof = 0;
  for (int64_t at = begin + team.rank(); at < end; at += team.size()) {
    dof += pulls.sorted[at].dof;
  }
  dof = team.across(dof);
  if (team.rank() == 0) pulls.dof_sums[segment] = dof;
  if (!pulls.mean_sums.data) return;

  team.for_packs<T>(p.dim, [&](int64_t column, int left) {
    const Pack<T> radial = load_radial(p, k, column, left);
    Pack<T> sum = filled(T(0));
#pragma unroll 1
    for (int64_t at = begin; at < end; ++at) {
      add_pull(p, pulls.sorted[at], radial, column, left, sum);
    }
    write(wide_at<T>(pulls.mean_sums, segment, column), left, sum);
  });
}

}  // namespace

template <class T>
unsigned CudaKernels<T>::begin_pulls(const Problem<T>& p, const Gradients<T>& g) {
  if (!g.means.data && !g.dof) return 0;
  const int64_t count = p.batch * backward_.pulls_of_row(p);
  if (count > INT_MAX) throw std::invalid_argument("too many labels for one launch");
  backward_.pulls = {scratch<Pull<T>>(count), count, 62, {}, nullptr};  // no segments
  return unsigned(ceil_div(count, kSorted));
}

template <class T>
void CudaKernels<T>::merge_pulls(const Problem<T>& p, const Gradients<T>& g) {
  Pulls<T>& pulls = backward_.pulls;
  if (pulls.count <= std::min<int64_t>(kRun, kCrowd * p.total)) return;
  Pull<T>* spare = pulls.count > kRun ? scratch<Pull<T>>(pulls.count) : nullptr;
  for (unsigned run = kRun; run < pulls.count; run *= 2) {
    stream_.launch(merge_kernel<T>, ceil_div(pulls.count, kThreads), pulls, spare, run);
    std::swap(pulls.sorted, spare);
  }

  pulls.segment_bits = kLeastSegmentBits;
  while (pulls.count >> pulls.segment_bits > kMostSegments) ++pulls.segment_bits;
  const int64_t segments = pulls.count >> pulls.segment_bits;
  pulls.dof_sums = scratch<T>(segments);
  if (g.means.data) pulls.mean_sums = {scratch<T>(segments * p.dim), kDtype<T>, p.dim};
  const Teams teams = Teams::for_rows_of<T>(p.dim);
  stream_.launch(segments_kernel<T>, teams.blocks(segments), p, pulls, teams);
}

template class CudaKernels<float>;
template class CudaKernels<double>;

}  // namespace student::cuda
