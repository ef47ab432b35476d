// Who touched each byte, and which accesses a thread is ordered after.
//
// A block has one counter, which every synchronisation advances. Each warp knows up to which count
// it has heard from each warp. Two accesses race if one writes and neither has heard of the other.
#pragma once

#include <algorithm>
#include <span>
#include <unordered_map>
#include <vector>

#include "numbers.h"

namespace ptx {

struct Stamp {
  static constexpr u32 kNobody = ~0u, kInFlight = ~0u;

  u32 block = kNobody;
  u32 time = 0;  // kInFlight for a copy that nobody has waited for
  u32 pc = 0;
  uint16_t thread = 0;
  bool strong : 1 = false;      // atomic or volatile. Two such accesses do not race
  bool whole_warp : 1 = false;  // by an instruction that the lanes run in step
  bool copy : 1 = false;        // by cp.async
  bool bulk : 1 = false;        // by the tensor memory accelerator, which needs no proxy fence

  explicit operator bool() const { return block != kNobody; }
  int warp() const { return thread / kLanes; }
};

using Clock = std::array<u32, 32>;

inline void hear(Clock& known, const Clock& news) {
  for (size_t warp = 0; warp < known.size(); ++warp)
    known[warp] = std::max(known[warp], news[warp]);
}

// Whether the thread that made `later`, knowing `known`, is ordered after `earlier` of its block.
inline bool follows(const Stamp& later, const Clock& known, const Stamp& earlier) {
  if (earlier.block != later.block) return false;
  const bool own =
      earlier.whole_warp ? earlier.warp() == later.warp() : earlier.thread == later.thread;
  return own ? earlier.time <= later.time : earlier.time < known[earlier.warp()];
}

// What a thread hands to other blocks with a fence and an atomic.
struct Release {
  Stamp stamp;
  Clock known;
};

struct Cell {
  Stamp write, read;
  Stamp other_read;  // not ordered before `read`
};

// A cell for every 16 bytes, or for fewer on pages that have seen narrower accesses.
class History {
 public:
  // `bytes` is a power of two that divides `address`.
  std::span<Cell> cells(u64 address, u32 bytes) {
    if (address / kPage != number_) page_ = &pages_[number_ = address / kPage];
    if ((1u << page_->shift) > bytes) page_->split(std::countr_zero(bytes));
    return {&page_->cells[address % kPage >> page_->shift], bytes >> page_->shift};
  }

  // How many distinct bytes have been read, and written.
  std::pair<u64, u64> traffic() const {
    u64 read = 0, written = 0;
    for (const auto& [number, page] : pages_) {
      for (const Cell& cell : page.cells) {
        read += u64(bool(cell.read)) << page.shift;
        written += u64(bool(cell.write)) << page.shift;
      }
    }
    return {read, written};
  }

 private:
  static constexpr u64 kPage = 256;

  struct Page {
    int shift = 4;
    std::vector<Cell> cells = std::vector<Cell>(kPage >> shift);

    void split(int finer) {
      std::vector<Cell> parts(kPage >> finer);
      for (size_t at = 0; at < parts.size(); ++at) parts[at] = cells[at >> (shift - finer)];
      cells = std::move(parts), shift = finer;
    }
  };

  std::unordered_map<u64, Page> pages_;
  u64 number_ = ~0ull;
  Page* page_ = nullptr;
};

}  // namespace ptx
