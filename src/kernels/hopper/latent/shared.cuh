// The latent kernel's shared memory. Expects `constexpr ForwardConfig kConfig`.
#pragma once

#include "kernels/hopper/latent/handover.cuh"
#include "kernels/hopper/latent/tickets.cuh"
#include "kernels/hopper/roles.cuh"

namespace foveate::hopper {

static_assert(kConfig.latent && kConfig.valid());

constexpr Variant kVariant = kConfig.variant;
constexpr Element kElement = kVariant.element;
constexpr bool kPaired = kConfig.paired;
constexpr int kStages = kConfig.shape.head_stages;
constexpr int kKeys = kConfig.shape.columns;
constexpr int kValueDim = kVariant.value_dim;
constexpr int kScoreWarps = 4;
constexpr int kValueWarps = 4;
// As many sums as a thread's registers hold.
constexpr int kValueWarpColumns = 448;
constexpr int kScoreWarpColumns = kValueDim - kValueWarpColumns;

using Panel = Tile<kWarpgroupRows, kPanelColumns>;
using Work = WorkQueue::Cursor;

// The values are a block's first columns, and the rotary part of its keys is its last panel.
struct KeyBlock : Tile<kKeys, kVariant.head_dim> {
  // Once the scores are there, the weights take the rotary part's place.
  FOVEATE_DEVICE Panel& weights() {
    return *reinterpret_cast<Panel*>(bytes + kBytes - kPanelBytes);
  }
};

struct Shared {
  BuffersAfter<Control, Panel, 1> q_rope;
  BuffersAfter<decltype(q_rope), KeyBlock, kStages> keys;
  Handover<decltype(keys)> handover;
  Pipeline<kStages> key_pipe;
  ptx::Barrier values_may_start;  // has a phase for each block
  WorkQueue work;
  PairTickets tickets;  // only in a pair

  FOVEATE_DEVICE void init(int loaders = 1) {
    handover.init(kScoreWarps, kValueWarps);
    key_pipe.init(loaders, kConfig.ctas_a_tile() * (kScoreWarps + kValueWarps));
    values_may_start.init(kScoreWarps);
    work.init(kScoreWarps + kValueWarps + 2);  // and the two spare warps
    if constexpr (kPaired) tickets.init();
  }

  FOVEATE_DEVICE KeyBlock& block(u32 step) const { return keys[key_pipe.stage(step)]; }

  // For a whole warp. Each loader of a pair writes to both CTAs, so both must hear of it.
  FOVEATE_DEVICE void release_block(u32 step) {
    if constexpr (kPaired) ptx::arrive_at_partner(key_pipe.free(step));
    key_pipe.release(step);
  }
};
static_assert(fits_in<Shared, decltype(Shared::handover)>(kConfig.shared_bytes()));

// What the schedule knows as a CTA, which may be a pair.
FOVEATE_DEVICE u32 worker() { return blockIdx.x / kConfig.ctas_a_tile(); }

// The CTA's, in the tile.
FOVEATE_DEVICE int first_row() { return kPaired ? ptx::rank_in_pair() * kWarpgroupRows : 0; }

// `warp` counts within its warpgroup.
FOVEATE_DEVICE Both<Row> rows_of(const ForwardParams& params, const schedule::WorkItem& item,
                                 int warp) {
  return kernels::thread_rows(item, Side::kQuery, first_row() + warp * kWarpRows,
                              params.common.schedule.tiling.pack);
}

}  // namespace foveate::hopper
