// The forward kernel's loads of K and V by cp.async: row by row from any address, with a warp for
// each tensor.
#pragma once

#include "kernels/hopper/cp_async.cuh"
#include "kernels/hopper/forward/load_tma.cuh"

namespace foveate::hopper::cp_async {

// Claims the pipeline's next buffer, and fills it.
template <int kBytes, int kStages, class Tiles, int kCount>
FOVEATE_DEVICE void load_next(Pipeline<kStages>& pipe, Tiles tiles, u32 use,
                              const u64 (&rows)[kCount]) {
  ptx::Barrier& full = pipe.claim(use);
  copy_rows<kBytes, kShape.warpgroups == 1 ? 8 : 4>(tiles[pipe.stage(use)], rows);
  full.arrive_after_copies();
}

// K or V. The warp that leads also loads whatever else goes with a block or a tile.
template <int kDim, bool kLeads, class StreamType, int kColumns = kKeys>
FOVEATE_DEVICE void load_blocks(Shared& shared, const ForwardParams& params,
                                const Strided<const char>& tensor, StreamType& stream) {
  u32 step = 0;
  for (auto work = shared.work.first(); work; work = work.next()) {
    const schedule::WorkItem& item = work.item();
    Strided<const char> head = tensor;
    head.data = tensor.at({0, kv_head_of(params, item), 0});
    BlockRows<kColumns> looked_up(params.cp_async.pages, params.common.schedule.tiling.band, item);
    KeyBlocks::Iterator blocks(item);
    schedule::Block ahead{};
    // The first iteration only looks up.
    FOVEATE_NO_UNROLL
    for (int left = work.blocks(); left >= 0; --left) {
      const schedule::Block block = ahead;
      u64 rows[kColumns / 32];
      if (left < work.blocks()) looked_up.addresses(head, rows);
      ahead = left > 0 ? KeyBlocks::next(blocks, params.common, item) : schedule::Block{-kKeys, 0};
      looked_up.look_up(ahead.column);
      if (left == work.blocks()) continue;
      if (kLeads) shared.work.report_blocks_left(left + 1, work.blocks());
      if constexpr (StreamType::kNarrowStages > 0) {
        load_next<kDim>(stream.narrow_pipe, stream.narrow, step, rows);
      } else {
        load_next<kVariant.fp8 ? kDim : 2 * kDim>(stream.pipe, stream.wide, step, rows);
      }
      if (kLeads && left + 1 == work.blocks()) tma::load_queries(shared, params, work);
      if (kLeads) shared.blocks.load(step, params.common, item, item.head, block);
      ++step;
    }
  }
}

}  // namespace foveate::hopper::cp_async
