// The kept design's backward pass: both products of a chunk of E, in one launch.
//
// The first blocks each take a tile of E mu and a share of the classes. They turn E into fp16 on
// its way to the tensor cores, so the means need no second copy.
//
// The others take tiles of E' (c x), and make of each the means' gradient but for the slots. A
// block takes the tiles of the same classes one after another, and sums their columns during the
// first.
#include "cuda/common/scale.cuh"
#include "cuda/fused/columns.cuh"

namespace student::cuda {
namespace {

struct Products {
  Panels kept, means, scaled;
  Rings rings;
  int across;  // tiles along D

  int splits, feature_blocks;

  int mean_tiles;         // along D
  int class_bands, rows;  // `rows` is the length of a group
  int tiles, tiles_each;  // of the means' product, over all groups
  const RowFactor* factors;
  float guess;
};

// A thread's eight neighbouring columns of a row of E are what it needs of the left operand. Its
// rows are not the Slab's, but four lines apart in neighbouring lanes, which spares the banks.
STUDENT_DEVICE int feature_row(int r) {
  const int row = Slab::row(r);
  return (row & ~7) | (row & 1) << 2 | (row & 6) >> 1;
}

STUDENT_DEVICE void load_as_fp16(Pairs& pairs, uint32_t band, const float (&scale)[2]) {
  STUDENT_ROWS(r) {
    STUDENT_UNROLL for (int half = 0; half < 2; ++half) {
      const auto [x, y, z, w] =
          shared_at<uint4>(band + place_in_panel(feature_row(r), 4 * half + Slab::place()));
      const uint32_t kept[] = {x, y, z, w};
      STUDENT_UNROLL for (int j = 0; j < 4; ++j) {
        pairs[8 * half + 2 * j + r] = pair_of<Dtype::kF16>(scale[r] * bfloat_of(kept[j], 0),
                                                           scale[r] * bfloat_of(kept[j], 1));
      }
    }
  }
}

// Neighbouring blocks take the same classes, so E and the means leave memory once.
template <int kSlabs>
struct FeatureTile {
  const Products& x;
  int top, left, split;

  STUDENT_DEVICE explicit FeatureTile(const Products& x) : x(x) {
    const unsigned tiles = x.feature_blocks / x.splits, tile = blockIdx.x % tiles;
    top = tile / x.across * kBand, left = tile % x.across * kSlabs * kPanel;
    split = blockIdx.x / tiles;
  }

  STUDENT_DEVICE void copy(Feed& feed) const {
#pragma unroll 1
    for (int plane = split; plane < x.kept.planes; plane += x.splits) {
      feed.stages.fill([&](auto panel) {
        panel(x.kept, top, 0, plane), panel(x.kept, top + kPanel, 0, plane);
        STUDENT_UNROLL for (int j = 0; j < kSlabs; ++j) {
          panel(x.means, plane * kPanel, left + j * kPanel);
        }
      });
    }
  }

  // Each split has its own sum, to which every chunk adds.
  STUDENT_DEVICE void work(Feed& feed, const Problem<float>& p, const Matrix& sums,
                           bool first_chunk) const {
    float scale[2];  // puts the row's highest E just under the top of fp16
    STUDENT_ROWS(r) {
      const Row<float>& row = p.row[min(top + feature_row(r), int(p.batch) - 1)];
      scale[r] = power_of_two(14 + row.shift - highest_level(row));
    }
    Slab slabs[kSlabs] = {};
#pragma unroll 1
    for (int plane = split; plane < x.kept.planes; plane += x.splits) {
      const uint32_t stage = feed.stages.take();
      Pairs pairs;
      load_as_fp16(pairs, stage, scale);
      multiply([&] { add_pairs(slabs, pairs, stage + 2 * kPanelBytes); }, [] {}, slabs, pairs);
      feed.stages.give_back();
    }
    STUDENT_ROWS(r) {
      const int i = top + feature_row(r), start = left + Slab::column(0);
      if (i >= p.batch) continue;
      float* to = wide_at<float>(sums, split * p.batch + i, start);
      const float factor = 1 / scale[r];
      STUDENT_UNROLL for (int column = 0; column < kSlabs * kPanel; column += 8) {
        if (start + column >= int(sums.pitch)) break;
        Slab& slab = slabs[column / kPanel];
        const int c = column % kPanel / 4;
        float2& sum = *reinterpret_cast<float2*>(to + column);
        const float2 before = first_chunk ? float2{0, 0} : sum;
        sum = {before.x + factor * slab.at(r, c), before.y + factor * slab.at(r, c + 1)};
      }
    }
  }
};

// The block's tiles of the means' product: those of a band of classes and a group of rows, in turn.
template <int kSlabs>
struct MeanTiles {
  const Products& x;

  struct Run {
    int top, group;
    int begin, end;   // rows of the batch
    int left, right;  // columns of the gradient
  };

  template <class Use>
  STUDENT_DEVICE void for_runs(Use use) const {
    constexpr int kWidth = kSlabs * kPanel;
    int tile = (blockIdx.x - x.feature_blocks) * x.tiles_each;
    const int last = min(tile + x.tiles_each, x.tiles);
#pragma unroll 1
    while (tile < last) {
      const int run = tile / x.mean_tiles, first = tile % x.mean_tiles, group = run / x.class_bands;
      const int count = min(x.mean_tiles - first, last - tile), begin = group * x.rows;
      use(Run{run % x.class_bands * kBand, group, begin, min(begin + x.rows, x.kept.rows),
              first * kWidth, (first + count) * kWidth});
      tile += count;
    }
  }

  STUDENT_DEVICE void copy(Feed& feed) const {
    for_runs([&](Run run) {
      const int plane = run.top / kPanel;
      // Every other tile takes the rows backwards, and so finds the last of them in the L2 cache.
      int row = run.begin, step = kPanel;
#pragma unroll 1
      for (int left = run.left; left < run.right; left += kSlabs * kPanel) {
        const Reuse reuse = left + kSlabs * kPanel < run.right ? Reuse::kLikely : Reuse::kNone;
#pragma unroll 1
        for (; row >= run.begin && row < run.end; row += step) {
          feed.stages.fill([&](auto panel) {
            panel(x.kept, row, 0, plane, reuse), panel(x.kept, row, 0, plane + 1, reuse);
            STUDENT_UNROLL for (int j = 0; j < kSlabs; ++j) panel(x.scaled, row, left + j * kPanel);
          });
        }
        step = -step, row += step;
      }
    });
  }

  STUDENT_DEVICE void write(Feed& feed, const Problem<float>& p, const Gradients<float>& g,
                            const Chunk& chunk, const Backward<float>& backward) const {
    const float from_tile = TileScale<float>(p, g, backward).from_tile;
    const auto load = [&](int i) { return i < x.kept.rows ? x.factors[i] : RowFactor{-0.0f, 0}; };
    SlotFinder slots;
    for_runs([&](Run run) {
#pragma unroll 1
      for (int c = run.top + Kept::order(writer()); c < run.top + kBand; c += kPanel) {
        const int k = int(chunk.first) + c;
        const bool some_wait = backward.direct && g.mean_part.data;
        const NextSlot first = some_wait ? slots.find(backward.pulls, k, 0) : NextSlot{};
        auto entry =
            ColumnNote::Entry::of(p, k, int(chunk.first + chunk.width), x.guess, from_tile);
        entry.outlet = outlet_of(g, chunk, backward, run.group, c, first);
        feed.held_notes.write<ColumnNote>(entry);
      }
      feed.notes.write_all<RowFactors>(run.begin, run.end, load);
    });
  }

  STUDENT_DEVICE void work(Feed& feed, const Problem<float>& p, const Gradients<float>& g,
                           const Chunk& chunk, const Backward<float>& backward) const {
    const uint32_t own = warpgroup() * kPanelBytes;
    Slab slabs[kSlabs] = {};
    for_runs([&](Run run) {
      const ColumnNote& note = feed.held_notes.take_band<ColumnNote>();
      const auto class_of = [&](int r) { return run.top + Kept::order(Slab::row(r)); };
      const auto mean_of = [&](int r) {
        return wide_at<__half>(p.operand_means,
                               chunk.first + min(class_of(r), int(chunk.width) - 1), 0);
      };
      // step(panel, issue) multiplies, with the warpgroup's panel of E.
      const auto multiply_tile = [&](auto step) {
        int row = run.begin;
#pragma unroll 1
        do {
          const uint32_t stage = feed.stages.take();
          step(stage + own, [&] {
            add_product<Dtype::kBF16, false>(slabs, stage + own, stage + 2 * kPanelBytes,
                                             row > run.begin);
          });
          feed.stages.give_back();
        } while ((row += kPanel) < run.end);
      };

      // The loads go first, since they would queue behind the product's.
      ColumnSums sums(note);
      STUDENT_ROWS(r) prefetch_mean(p, mean_of(r), run.left);
      multiply_tile([&](uint32_t panel, auto issue) {
        const RowFactors& factors = shared_at<RowFactors>(feed.notes.take());
        const ColumnSums::Step step = sums.load(panel, factors);
        multiply(issue, [&] { sums.add(step, factors); }, slabs);
        feed.notes.give_back();
      });
      Fours means[2];
      float along[2];
      STUDENT_ROWS(r) load_mean(p, mean_of(r), run.left, means[r]);
      STUDENT_ROWS(r) {
        const ColumnSums::Totals totals = sums.totals(p, r, note.of_row(r));
        along[r] = totals.along;
        if (class_of(r) < chunk.width && run.left == 0 && Slab::place() == 0) {
          backward.dof_parts[run.group * chunk.width + class_of(r)] = totals.dof;
        }
      }
#pragma unroll 1
      for (int left = run.left;;) {
        STUDENT_ROWS(r)
        write_row(p, g.means.dtype, slabs, r, note.of_row(r), along[r], means[r], left);
        if ((left += kSlabs * kPanel) == run.right) break;
        STUDENT_ROWS(r) load_mean(p, mean_of(r), left, means[r]);
        multiply_tile([&](uint32_t, auto issue) { multiply(issue, [] {}, slabs); });
      }
      feed.held_notes.give_back_band();
    });
  }

 private:
  // A row's lanes each ask for a slab's line, which then waits in the L2 cache.
  STUDENT_DEVICE static void prefetch_mean(const Problem<float>& p, const __half* mean, int left) {
    const int column = left + Slab::place() * kPanel;
    if (Slab::place() >= kSlabs || column >= int(p.dim)) return;
    asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(mean + column)));
  }

  // The order of Operands::scaled makes four cells that follow each other neighbouring columns.
  static constexpr int kFours = kSlabs * Slab::kCells / 4;
  using Fours = uint2[kFours];

  STUDENT_DEVICE static void load_mean(const Problem<float>& p, const __half* mean, int left,
                                       Fours& means) {
    const int start = left + 4 * Slab::place(), room = int(p.dim) - start;
    STUDENT_UNROLL for (int j = 0; j < kFours; ++j) {
      means[j] = load_if(16 * j < room, reinterpret_cast<const uint2*>(mean + start) + 4 * j);
    }
  }

  STUDENT_DEVICE static void write_row(const Problem<float>& p, Dtype dtype, Slab (&slabs)[kSlabs],
                                       int r, const ColumnNote::Entry& own, float along,
                                       const Fours& means, int left) {
    const float factor = own.to_gradient;
    Outlet{own.outlet}.from(left + 4 * Slab::place(), int(p.dim), dtype, [&](auto put) {
      STUDENT_UNROLL for (int j = 0; j < kFours; ++j) {
        const float2 low = __half22float2(bit_cast<__half2_raw>(means[j].x));
        const float2 high = __half22float2(bit_cast<__half2_raw>(means[j].y));
        const auto grad = [&](int c, float mean) {
          return factor * (slabs[j / 4].at(r, j % 4 * 4 + c) - along * mean);
        };
        put(16 * j, {grad(0, low.x), grad(1, low.y), grad(2, high.x), grad(3, high.y)});
      }
    });
  }
};

template <bool kWide>
STUDENT_RING_KERNEL products_kernel(STUDENT_ARGUMENT Products x, Problem<float> p,
                                    Gradients<float> g, Chunk chunk, Backward<float> backward) {
  using Features = FeatureTile<kTileSlabs<kWide>>;
  const MeanTiles<kTileSlabs<kWide>> means{x};
  const bool of_features = int(blockIdx.x) < x.feature_blocks;
  run_roles(
      x.rings, [&](Feed& feed) { of_features ? Features(x).copy(feed) : means.copy(feed); },
      [&](Feed& feed) { of_features ? void() : means.write(feed, p, g, chunk, backward); },
      [&](Feed& feed) {
        of_features ? Features(x).work(feed, p, g.feature_sum, chunk.first == 0)
                    : means.work(feed, p, g, chunk, backward);
      });
}

}  // namespace

FusedStep::Tiling FusedStep::tile_products(const Gradients<float>& g, int64_t width,
                                           int64_t most_splits, int64_t most_groups) const {
  constexpr int64_t kLeastSteps = 4;  // of a block, for which its start and its end are worth it
  const int64_t processors = card_.processors, planes = ceil_div(width, kPanel);
  const int64_t bands = ceil_div(p_.batch, kBand), class_bands = ceil_div(width, kBand);
  const auto across = [&](bool wide) {
    return ceil_div(p_.dim, slabs_of_tile(wide, card_.hopper) * kPanel);
  };
  Tiling tiling{bands * across(true) * planes >= processors};
  tiling.across = int(across(tiling.wide));

  const int64_t splits =
      std::min({processors / (bands * tiling.across), planes / kLeastSteps, most_splits});
  tiling.splits = g.features.data ? int(std::max<int64_t>(splits, 1)) : 0;

  const int64_t groups = std::min(
      {processors / (class_bands * tiling.across), p_.batch / (kLeastSteps * kPanel), most_groups});
  tiling.rows = int(round_up(ceil_div(p_.batch, std::max<int64_t>(groups, 1)), kPanel));
  return tiling;
}

void FusedStep::products(const Gradients<float>& g, const Chunk& chunk, const Kept& tile,
                         const Tiling& tiling, const Operands& operands) {
  const Matrix planes{tile.data, Dtype::kBF16, Kept::kPlane};
  static_assert(Kept::kPlane == kPanel);
  Products x{Panels::of(card_, planes, p_.batch, ceil_div(chunk.width, kPanel))};
  x.rings = Rings::of(card_, {0, 2 + slabs_of_tile(tiling.wide, card_.hopper), sizeof(ColumnNote),
                              sizeof(RowFactors)});
  x.across = tiling.across;
  int64_t blocks = 0;
  if (g.features.data) {
    x.means = Panels::of(card_, p_.operand_means.from_row(chunk.first), chunk.width);
    x.splits = tiling.splits;
    blocks = x.feature_blocks = int(ceil_div(p_.batch, kBand)) * tiling.across * tiling.splits;
  }
  if (g.means.data || g.dof) {
    x.scaled = Panels::of(card_, operands.scaled, p_.batch);
    x.class_bands = int(ceil_div(chunk.width, kBand)), x.rows = tiling.rows;
    x.mean_tiles = g.means.data ? x.across : 1;  // the gradient of n takes only the first
    x.tiles = backward_.groups * x.class_bands * x.mean_tiles;
    x.tiles_each = int(ceil_div(x.tiles, card_.processors));
    x.factors = operands.factors, x.guess = guess_;
    blocks += ceil_div(x.tiles, x.tiles_each);
  }
  stream_.launch(tiling.wide ? products_kernel<true> : products_kernel<false>, x.rings.grid(blocks),
                 x, p_, g, chunk, backward_);
}

}  // namespace student::cuda
