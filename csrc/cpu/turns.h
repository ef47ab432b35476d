// Rows in turns. A turn's rows all take one step before the next, since a row's steps wait on each
// other while those of several rows overlap. A number for each of its rows fills one vector.
#pragma once

#include <array>
#include <functional>
#include <tuple>

#include "cpu/vectors.h"

namespace student::cpu {

// A vector loop over a turn's places takes all of them, so no result depends on a row's place.
constexpr int kTurn = kLanes;

struct Turn {
  int count = 0;
  int64_t row[kTurn];

  // Calls step(i, r) for each row i and its place r.
  template <class Step>
  STUDENT_WIDE void each(Step step) const {
    STUDENT_SCALAR for (int r = 0; r < count; ++r) step(row[r], r);
  }
};

// The most numbers that a turn's rows have together, so that they stay in the L1 cache.
constexpr int kTurnSize = 4096;

// Calls use(turn) for the rows in [begin, end) that count, each of which has `width` numbers. It
// asks counts(i) once for each row, before the row's turn.
template <class Counts, class Use>
STUDENT_WIDE void for_each_turn(int64_t begin, int64_t end, int64_t width, Counts counts, Use use) {
  const int most = int(std::clamp<int64_t>(kTurnSize / width, 2, kTurn));
  for (int64_t i = begin; i < end;) {
    Turn turn;
    for (; i < end && turn.count < most; ++i) {
      if (counts(i)) turn.row[turn.count++] = i;
    }
    if (turn.count > 0) use(turn);
  }
}

template <class T, class Use>
STUDENT_WIDE void for_each_turn(const Problem<T>& p, int64_t begin, int64_t end, int64_t width,
                                Use use) {
  for_each_turn(begin, end, width, [&](int64_t i) { return p.row[i].counted; }, use);
}

// One number for each place of a turn.
template <class T>
using ForTurn = std::array<T, kTurn>;

// Lanes for each row of a turn. To add up all rows at once takes a third of the operations.
template <class T>
class TurnLanes {
 public:
  // From a start of +0, GCC makes a slow string instruction.
  explicit TurnLanes(T start = T(-0.0)) {
    STUDENT_CPU_UNROLL for (int r = 0; r < kTurn; ++r) {
      STUDENT_SIMD for (int l = 0; l < kLanes; ++l) lanes_[r * kLanes + l] = start;
    }
  }

  T* operator[](int r) { return lanes_ + r * kLanes; }

  // Joins each row's lanes.
  template <class Join = std::plus<T>>
  ForTurn<T> fold(Join join = {}) const {
    ForTurn<T> out;
    fold_pairs<kTurn * kLanes, kTurn>(lanes_, out.data(), join);
    return out;
  }

 private:
  alignas(64) T lanes_[kTurn * kLanes];
};

// Some fields of each row of a turn, given by std::tie. They lie field by field, as vectors do.
template <class T, int kFields>
class TurnFields {
 public:
  template <class Tied>
  STUDENT_INLINE void set(int r, const Tied& tied) {
    static_assert(std::tuple_size_v<Tied> == kFields);
    int j = 0;
    std::apply([&](auto&... field) { ((lanes_[j++][r] = field), ...); }, tied);
  }

  template <class Tied>
  STUDENT_INLINE void get(int r, const Tied& tied) const {
    int j = 0;
    std::apply([&](auto&... field) { ((field = lanes_[j++][r]), ...); }, tied);
  }

 private:
  alignas(64) T lanes_[kFields][kTurn] = {};
};

}  // namespace student::cpu
