// The latent kernel's loader.
#pragma once

#include "kernels/hopper/latent/shared.cuh"
#include "kernels/hopper/pages_tma.cuh"

namespace foveate::hopper {

// The CTAs of a pair take the panels in turn.
FOVEATE_DEVICE void load_block(Shared& shared, const TensorMap& map, PagedBlocks<kKeys>& blocks,
                               u32 step, bool once) {
  ptx::Barrier& full = shared.key_pipe.claim(step);
  if (ptx::elect()) full.arrive_expecting(KeyBlock::kBytes);
  blocks.each_box([&](const Box& box, int row) {
    FOVEATE_UNROLL
    for (int panel = 0; panel < KeyBlock::kPanels; ++panel) {
      const u32 to =
          shared.block(step).address() + panel * KeyBlock::kPanelBytes + row * KeyBlock::kRowBytes;
      const ptx::Corner corner = box.corner(panel * kPanelColumns);
      if constexpr (!kPaired) {
        ptx::load_box(to, &map, corner, full, once);
      } else if (panel % 2 == ptx::rank_in_pair()) {
        ptx::load_box_for_pair(to, &map, corner, full, once);
      }
    }
  });
  blocks.leave_block();
}

FOVEATE_DEVICE void load_keys(Shared& shared, const ForwardParams& params) {
  const schedule::Tiling& tiling = params.common.schedule.tiling;
  ptx::prefetch_map(&params.tma.k);
  u32 step = 0;
  for (auto work = shared.work.first(); work; work = work.next()) {
    const schedule::WorkItem& item = work.item();
    const bool once =
        tiling.sharing_heads == 1 && item.sequence.q.span * tiling.pack <= kConfig.tile().rows;
    PagedBlocks<kKeys> blocks(params.cp_async.pages, params.tma.k, tiling.band, item,
                              item.head / tiling.sharing_heads);
    FOVEATE_NO_UNROLL
    for (int left = work.blocks(); left > 0; --left, ++step) {
      shared.work.report_blocks_left(left, work.blocks());
      blocks.advance();
      load_block(shared, params.tma.k, blocks, step, once);
    }
  }
  if constexpr (kPaired) {
    // The CTA must outlast its partner's last releases.
    FOVEATE_NO_UNROLL
    for (int i = 0; i < kStages; ++i) shared.key_pipe.claim(step + i);
  }
}

}  // namespace foveate::hopper
