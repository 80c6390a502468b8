// The forward kernel's shared memory. Expects `constexpr ForwardConfig kConfig`.
#pragma once

#include "kernels/hopper/blocks.cuh"
#include "kernels/hopper/forward/staged_results.cuh"

namespace foveate::hopper {

static_assert(kConfig.valid());

constexpr Variant kVariant = kConfig.variant;
constexpr Shape kShape = kConfig.shape;
constexpr Element kElement = kVariant.element;
constexpr int kKeys = kShape.columns;
constexpr bool kOwnValues = !kConfig.values_in_keys;
constexpr int kQueryParts = kConfig.q_parts();
constexpr int kSiblings = kConfig.tile().siblings;
constexpr int kWideningWarps = kConfig.warps().producer_warpgroups == 1 ? 2 : 4;
// FP8 products keep only 14 bits as they add, and truncate. That will do for a score, but a row's
// sum of values would lose 1% in 800 keys. So V is widened, to fp16, which takes one instruction.
// NVRTC 12.1 needs the cast.
constexpr Element kWeight = kVariant.fp8 && kOwnValues ? Element::kFloat16 : Element(kElement);

// The buffers that blocks of K, or of V, pass through. FP8 blocks land in the narrow ones first,
// unless the products take them as they are.
template <class Previous, int kDim, int kStages, bool kValues>
struct Stream {
  static constexpr int kNarrowStages =
      kStages > 0 && (!kConfig.fp8_products || kValues) ? kConfig.fp8_stages : 0;

  BuffersAfter<Previous, Tile<kKeys, kDim>, kStages> wide;
  BuffersAfter<decltype(wide), Tile<kKeys, ceil_div(kDim, 2)>, kNarrowStages> narrow;
  Pipeline<greater(kStages, 1)> pipe;
  Pipeline<greater(kNarrowStages, 1)> narrow_pipe;

  static constexpr u32 kEnd = decltype(narrow)::kEnd;

  FOVEATE_DEVICE void init() {
    constexpr int kLoaders = kConfig.kv == Load::kCpAsync ? 32 : 1;
    if (kStages > 0)
      pipe.init(kNarrowStages > 0 ? kWideningWarps : kLoaders, kShape.consumer_warps());
    if (kNarrowStages > 0) narrow_pipe.init(kLoaders, kWideningWarps);
  }
};

struct Shared {
  BuffersAfter<Control, Tile<kConfig.rows() / kQueryParts, kConfig.q_tile_dim()>,
               kShape.tile_stages * kQueryParts>
      q;
  Stream<decltype(q), kConfig.k_tile_dim(), kShape.head_stages, false> keys;
  Stream<decltype(keys), kConfig.v_tile_dim(), kShape.value_stages, true> values;
  StagedResults<decltype(values), kConfig> results;
  Blocks<decltype(results), kVariant, Side::kQuery, kConfig.tile().rows, kKeys> blocks;
  // What each warpgroup sees of each item in the queue.
  BuffersAfter<decltype(blocks), rules::Reach[kShape.warpgroups],
               kConfig.lazy ? WorkQueue::kDepth : 0>
      reaches;
  BuffersAfter<decltype(reaches), schedule::SmallTable, kConfig.split_kv ? 1 : 0> table;
  Pipeline<kShape.tile_stages * kQueryParts> q_pipe;
  WorkQueue work;

  FOVEATE_DEVICE void init() {
    q_pipe.init(kConfig.q == Load::kCpAsync ? 32 : 1, kShape.consumer_warps() / kQueryParts);
    keys.init();
    values.init();
    blocks.init(kShape.consumer_warps());
    results.init();
    work.init(kShape.consumer_warps() + (kConfig.stage_output ? 1 : 0));
  }
};
static_assert(fits_in<Shared, decltype(Shared::table)>(kConfig.shared_bytes()));

using KeyBlocks = decltype(Shared::blocks);
using Work = WorkQueue::Cursor;

FOVEATE_DEVICE int pack_of(const ForwardParams& params) {
  return kConfig.pack_gqa ? params.common.schedule.tiling.pack : 1;
}

FOVEATE_DEVICE int kv_head_of(const ForwardParams& params, const schedule::WorkItem& item) {
  return item.head * kSiblings * pack_of(params) / params.common.group_size;
}

}  // namespace foveate::hopper
