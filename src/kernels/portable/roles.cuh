// A warp's part of a tile, and how work reaches the CTA. Expects `constexpr Config kConfig`, as do
// all the headers here.
#pragma once

#include "kernels/common/teams.cuh"
#include "kernels/fragment/logits.cuh"
#include "kernels/portable/config.hpp"
#include "kernels/portable/params.hpp"
#include "kernels/ptx/wave.cuh"

namespace foveate::portable {

using kernels::Both;
using kernels::Cell;
using kernels::Finish;
using kernels::Fragment;
using kernels::Row;
using schedule::WorkItem;

constexpr Variant kVariant = kConfig.variant;
constexpr Shape kShape = kConfig.shape;
constexpr Element kElement = kVariant.element;
constexpr Side kSide = kConfig.side();
constexpr int kColumns = kShape.columns;
constexpr int kStripes = kShape.stripes;
constexpr int kElementBytes = kConfig.element_bytes();
constexpr schedule::TileShape kTileShape{kSide, kShape.rows(), kColumns, kConfig.packs_and_splits,
                                         kConfig.packs_and_splits};
constexpr bool kDynamicMask = kVariant.key_intervals != Access::kNone;
// NVIDIA's tensor cores do, as they add.
constexpr bool kTruncates = wave::kWarps == 1 && kElement != Element::kFloat32;
constexpr bool kHasRuns = kTruncates || kElement == Element::kFloat32;  // see Carry

static_assert(!kDynamicMask || kShape.rows() <= rules::PackedKeyBlock::kSize);
static_assert(kShape.warps % wave::kWarps == 0, "the warps of a wave take the same slice");

using Logits = kernels::Logits<kVariant, kSide>;
constexpr int kScoreColumns = kConfig.score_columns();
using Scores = Fragment<kScoreColumns>;

template <class T>
FOVEATE_DEVICE T& shared_at(u32 offset) {
  return *reinterpret_cast<T*>(&ptx::dynamic_shared<char>() + offset);
}

// Something for each of a warp's stripes.
template <class T>
struct Striped {
  T of[kStripes];

  FOVEATE_DEVICE T& operator[](int stripe) { return of[stripe]; }
  FOVEATE_DEVICE const T& operator[](int stripe) const { return of[stripe]; }
};

template <class Make>
FOVEATE_DEVICE auto striped(Make make) {
  using Made = Striped<decltype(make(0))>;
  if constexpr (sizeof(Made) == sizeof(make(0))) {
    return Made{{make(0)}};
  } else {
    return Made{{make(0), make(1)}};
  }
}

template <class Visit>
FOVEATE_DEVICE void each_stripe(Visit visit) {
  FOVEATE_UNROLL
  for (int stripe = 0; stripe < kStripes; ++stripe) visit(stripe);
}

FOVEATE_DEVICE int warp_index() { return static_cast<int>(threadIdx.x / 32); }
FOVEATE_DEVICE int warp_slice() { return kShape.slices == 1 ? 0 : warp_index() / kShape.warps; }

// The first of a block's columns whose scores the warp finds.
FOVEATE_DEVICE int score_column() { return kConfig.fused ? warp_slice() * kScoreColumns : 0; }

// The first row of one of the warp's stripes, in the tile.
FOVEATE_DEVICE int stripe_row(int stripe) {
  return (warp_index() % kShape.warps * kStripes + stripe) * kStripeRows;
}

FOVEATE_DEVICE int pack_of(const CommonParams& params) {
  return kConfig.packs_and_splits ? params.schedule.tiling.pack : 1;
}

FOVEATE_DEVICE Both<Row> rows_of(const CommonParams& params, const WorkItem& item, int stripe) {
  return kernels::thread_rows(item, kSide, stripe_row(stripe), pack_of(params));
}

// The rules for a stripe's rows. With keys for rows, Logits::enter is yet to come.
FOVEATE_DEVICE Logits logits_for(const CommonParams& params, const WorkItem& item, int stripe) {
  const Both<Row> rows = rows_of(params, item, stripe);
  Logits logits(params.scores);
  logits.begin(item.visibility(params.schedule.tiling.band), rows, item.columns);
  if (kConfig.fused || Logits::kLearns) logits.hide_unused(rows);
  if (kSide == Side::kQuery) {
    logits.enter(item.sequence, {{rows[0].position.head, rows[1].position.head}});
  }
  return logits;
}

FOVEATE_DEVICE Striped<Logits> logits_for(const CommonParams& params, const WorkItem& item) {
  return striped([&](int stripe) { return logits_for(params, item, stripe); });
}

// Its item stays in shared memory, which spares registers.
struct Control {
  WorkItem item;
  schedule::SmallTable table;  // only a kernel that splits has room for it
};
static_assert((kConfig.packs_and_splits ? sizeof(Control) : sizeof(WorkItem)) <=
              kConfig.control_bytes());

FOVEATE_DEVICE auto tile_scheduler(const schedule::Schedule& schedule, schedule::Table* table) {
  return schedule::Scheduler<kernels::WarpTeam, kTileShape>(schedule, table,
                                                            {blockIdx.x, gridDim.x}, {});
}

FOVEATE_DEVICE void follow_previous_kernel() {
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
}

// The first warp runs the scheduler, and all visit each item.
template <schedule::AnyScheduler Scheduler, class Visit>
FOVEATE_DEVICE void each_item(const CommonParams& params, Scheduler scheduler, Visit visit) {
  WorkItem& item = shared_at<WorkItem>(0);
  FOVEATE_NO_UNROLL
  for (;;) {
    if (warp_index() == 0) {
      const WorkItem next = scheduler.next();
      if (ptx::lane() == 0) item = next;
      if (kDynamicMask && next.blocks > 0) {
        __syncwarp();
        kernels::narrow<kTileShape>(params.scores.key_intervals, item);
      }
    }
    __syncthreads();
    if (item.blocks == 0) return;
    visit(item);
    __syncthreads();
  }
}

template <class Visit>
FOVEATE_DEVICE void each_tile(const CommonParams& params, Visit visit) {
  each_item(params, tile_scheduler(params.schedule, params.schedule.table), visit);
}

}  // namespace foveate::portable
