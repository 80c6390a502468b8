// The forward kernel's loads by TMA: whole tiles, for a few instructions of one thread.
#pragma once

#include "kernels/hopper/forward/shared.cuh"

namespace foveate::hopper::tma {

// A warpgroup's rows, or with `warpgroup` 0 the start of a whole tile's. The sequence has `count`.
FOVEATE_DEVICE Window rows_of(const schedule::WorkItem& item, int warpgroup, int count) {
  const int row = item.row + (kConfig.siblings ? 0 : warpgroup * kWarpgroupRows);
  const int head = kConfig.siblings ? item.head * kSiblings + warpgroup : item.head;
  return {{item.sequence.batch, head, item.sequence.q.start + row}, row < 0 ? 0 : count - row};
}

// For the warp that loads K, unless Q comes another way.
FOVEATE_DEVICE void load_queries(Shared& shared, const ForwardParams& params, const Work& work) {
  if constexpr (kConfig.q == Load::kTma) {
    FOVEATE_NO_UNROLL
    for (int part = 0; part < kQueryParts; ++part) {
      load_next(shared.q_pipe, shared.q, work.count() * kQueryParts + part, params.tma.q,
                rows_of(work.item(), part, work.item().sequence.q.length));
    }
  }
}

FOVEATE_DEVICE void load_values(Shared& shared, const ForwardParams& params, u32 step,
                                const Window& window) {
  if constexpr (kConfig.fp8_products) {
    load_next(shared.values.narrow_pipe, shared.values.narrow, step, params.tma.v, window);
  } else {
    load_next(shared.values.pipe, shared.values.wide, step, params.tma.v, window);
  }
}

FOVEATE_DEVICE void load_keys_and_values(Shared& shared, const ForwardParams& params) {
  constexpr bool kQueries = kConfig.q == Load::kTma;
  const TmaInputs& inputs = params.tma;
  if (kQueries) ptx::prefetch_map(&inputs.q);
  ptx::prefetch_map(&inputs.k);
  ptx::prefetch_map(&inputs.v);
  u32 step = 0;
  for (auto work = shared.work.first(); work; work = work.next()) {
    const schedule::WorkItem& item = work.item();
    const auto keys = [&](int column) {
      return streamed_window(item, Side::kKey, kv_head_of(params, item), column);
    };
    // One buffer for all the warpgroups comes free too late to hide a trip to memory.
    if (kQueries && kShape.tile_stages * kQueryParts == 1 && ptx::elect()) {
      shared.q[0].prefetch(inputs.q, rows_of(item, 0, item.sequence.q.length));
    }
    KeyBlocks::Iterator blocks(item);
    int column = 0;
    FOVEATE_NO_UNROLL
    for (int left = work.blocks(); left > 0; --left, ++step) {
      const bool first = left == work.blocks();
      shared.work.report_blocks_left(left, work.blocks(), KeyBlocks::notice(item));
      if (first && kShape.tile_stages > 1) load_queries(shared, params, work);
      const schedule::Block block = KeyBlocks::next(blocks, params.common, item);
      load_next(shared.keys.pipe, shared.keys.wide, step, inputs.k, keys(block.column));
      if (first && kShape.tile_stages == 1) load_queries(shared, params, work);
      // These keys are wanted together with the last block's values, and their buffer is free
      // sooner.
      if (!first) load_values(shared, params, step - 1, keys(column));
      shared.blocks.load(step, params.common, item, item.head, block);
      column = block.column;
    }
    load_values(shared, params, step - 1, keys(column));
  }
}

}  // namespace foveate::hopper::tma
