// A product whose bands are too few to fill the card is cut along them into parts.
#pragma once

#include "cuda/common/tensor_cores.cuh"

namespace student::cuda {

struct Split {
  int bands, parts;
  int length;  // of a part, in columns

  // Takes the number of parts with which the last wave of blocks ends first. A block's start and
  // end cost as much as `idle` slabs.
  static Split of(const Card& card, int64_t rows, int64_t columns, int idle, int64_t most_parts) {
    const int64_t bands = ceil_div(rows, kBand), slabs = ceil_div(columns, kPanel);
    int64_t chosen = slabs, least = INT64_MAX;
    for (int64_t waves = 1; waves <= 8 && bands > 0; ++waves) {
      const int64_t parts = std::min(waves * card.processors / bands, most_parts);
      const int64_t each = ceil_div(slabs, std::max<int64_t>(parts, 1));
      const int64_t time = ceil_div(bands * ceil_div(slabs, each), card.processors) * (each + idle);
      if (time < least) least = time, chosen = each;
    }
    return {int(bands), int(ceil_div(slabs, chosen)), int(chosen * kPanel)};
  }
};

}  // namespace student::cuda
