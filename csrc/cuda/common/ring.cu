// The host's half of ring.cuh and panels.cuh.
#include <cuda.h>

#include "cuda/common/ring.cuh"

namespace student::cuda {
namespace {

// Through the runtime, as the module must load where there is no driver to link to.
auto tensor_map_encoder() {
  void* found = nullptr;
#if CUDART_VERSION >= 12050
  check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &found, 12000, 0, nullptr));
#else
  check(cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &found, 0, nullptr));
#endif
  if (!found) throw std::runtime_error("student-ext: the driver has no cuTensorMapEncodeTiled");
  return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(found);
}

}  // namespace

Panels Panels::of(const Card& card, const Matrix& matrix, int64_t rows, int64_t planes) {
  Panels panels{
      {}, static_cast<const char*>(matrix.data), int(rows), int(matrix.pitch), int(planes)};
  if (!card.hopper) return panels;
  static const auto encode = tensor_map_encoder();
  const cuuint64_t sizes[] = {cuuint64_t(matrix.pitch), cuuint64_t(rows), cuuint64_t(planes)};
  const cuuint64_t strides[] = {2 * sizes[0], 2 * sizes[0] * sizes[1]};
  const cuuint32_t box[] = {kPanel, kPanel, 1}, steps[] = {1, 1, 1};
  CUtensorMap map;
  const CUresult error =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 3, matrix.data, sizes, strides, box, steps,
             CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (error) {
    throw std::runtime_error("student-ext: cuTensorMapEncodeTiled gave " + std::to_string(error));
  }
  static_assert(sizeof map == sizeof panels.map);
  memcpy(panels.map, &map, sizeof map);
  return panels;
}

Rings Rings::of(const Card& card, Sizes sizes, int fixed_bytes) {
  Rings rings{{2, sizes.held * kPanelBytes},
              {0, sizes.stage * kPanelBytes},
              {4, sizes.held_note},
              {kMostSlots, sizes.note}};
  // The driver keeps 1 KiB for each block, and the barriers take less than another.
  const auto stages = [&] {
    return (card.shared_bytes - 2048 - fixed_bytes - rings.grid(0).shared_bytes) /
           rings.stages.bytes;
  };
  if (stages() < 4) rings.held.slots = 1;
  rings.stages.slots = std::min(stages(), kMostSlots);
  return rings;
}

Grid Rings::grid(int64_t blocks, int parts) const {
  int bytes = kRingAlignment;
  for (const Shape& ring : {held, stages, held_notes, notes}) bytes += ring.slots * ring.bytes;
  return {blocks, parts, bytes, kRingThreads};
}

}  // namespace student::cuda
