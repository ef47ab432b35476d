// Where the O(B + K) vectors lie in the buffer that is saved between the two passes.
#pragma once

#include <algorithm>
#include <cmath>
#include <stdexcept>

#include "problem.h"

namespace student {

constexpr int64_t kAlignment = 64;  // bytes, of each array in the buffer
constexpr int64_t kPitch = 16;      // the rows of a tile are a multiple of this many columns

// On a GPU a small batch keeps each row's sums in several parts, up to this many in all: one warp
// each, and about as many as a large card runs at once.
constexpr int64_t kCudaSpareRows = 4096;

// What `lay_out` takes at most, in bytes.
template <class T>
struct StateBytes {
  static constexpr int64_t part = sizeof(Sums<T>) + sizeof(DenseSums<T>);  // x (B + spare rows)
  static constexpr int64_t row = sizeof(Row<T>);                           // x B
  static constexpr int64_t slot = sizeof(Found<T>) + sizeof(Slot<T>);      // x B S
  static constexpr int64_t per_class = 7 * sizeof(T);                      // x K
  static constexpr int64_t fixed = 14 * kAlignment;
};

class Carver {
 public:
  Carver(void* data, int64_t bytes) : data_(static_cast<char*>(data)), bytes_(bytes) {}

  template <class Record>
  Record* take(int64_t count, int64_t alignment = kAlignment) {
    const int64_t start = round_up(used_, alignment);
    used_ = start + count * sizeof(Record);
    if (used_ > bytes_) throw std::invalid_argument("the saved buffer is too small");
    return reinterpret_cast<Record*>(data_ + start);
  }

 private:
  char* data_;
  int64_t bytes_, used_ = 0;
};

template <class T>
Message<T> carve_message(const Problem<T>& p, Carver& carver) {
  return {carver.take<Sums<T>>(p.parts * p.batch), carver.take<DenseSums<T>>(p.parts * p.batch),
          carver.take<Found<T>>(p.batch * p.slots)};
}

// Completes a problem whose spec, sizes and inputs are set, as a problem of one rank.
template <class T>
void lay_out(Problem<T>& p, Carver& state, int64_t spare_rows) {
  p.slots = p.given + p.draws();
  p.delta = T(std::log(double(p.dim)) / 2);
  // From `total`, not `classes`: all ranks must agree.
  const int64_t most = std::max<int64_t>(spare_rows / std::max<int64_t>(p.batch, 1), 1);
  p.parts = int(std::min({most, ceil_div(p.total, 2048), int64_t{64}}));

  p.peers = p.own = carve_message(p, state);
  p.peer_stride = 0;
  p.ranks = 1;
  p.totals = state.take<Totals<T>>(1);
  p.row = state.take<Row<T>>(p.batch);
  p.slot = state.take<Slot<T>>(p.batch * p.slots);
  for (T** vector :
       {&p.inv_norm, &p.deficit, &p.peak, &p.power, &p.inv_dof, &p.peak_slope, &p.lift}) {
    *vector = state.take<T>(p.classes);
  }
}

// How many bytes at the buffer's start go to the other ranks. Stacked messages stay aligned, and
// even that of no rows is not empty.
template <class T>
int64_t message_bytes(const Problem<T>& p) {
  const auto start = reinterpret_cast<const char*>(p.own.sums);
  return std::max<int64_t>(reinterpret_cast<const char*>(p.totals) - start, kAlignment);
}

// Makes the later stages read the gathered messages [ranks, stride bytes] instead of their own.
template <class T>
void attach_peers(Problem<T>& p, void* messages, int ranks, int64_t stride) {
  Carver first(messages, stride);
  p.peers = carve_message(p, first);
  p.peer_stride = stride;
  p.ranks = ranks;
}

}  // namespace student
