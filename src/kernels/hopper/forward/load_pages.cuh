// The forward kernel's loads from a cache by TMA, with a warp for each tensor.
#pragma once

#include "kernels/hopper/forward/load_tma.cuh"
#include "kernels/hopper/pages_tma.cuh"

namespace foveate::hopper::paged {

// An item's queries and pages take longer to find than a dense tile's.
constexpr int kNotice = 512 / kKeys;

// K or V. The warp that leads also loads whatever else goes with a tile.
template <bool kLeads, class StreamType>
FOVEATE_DEVICE void load_blocks(Shared& shared, const ForwardParams& params, const TensorMap& map,
                                StreamType& stream) {
  ptx::prefetch_map(&map);
  u32 step = 0;
  for (auto work = shared.work.first(); work; work = work.next()) {
    const schedule::WorkItem& item = work.item();
    const bool once = kConfig.pack_gqa && item.sequence.q.span * pack_of(params) <= kConfig.rows();
    PagedBlocks<kKeys> blocks(params.cp_async.pages, map, params.common.schedule.tiling.band, item,
                              kv_head_of(params, item));
    FOVEATE_NO_UNROLL
    for (int left = work.blocks(); left > 0; --left, ++step) {
      if (kLeads) shared.work.report_blocks_left(left, work.blocks(), kNotice);
      blocks.advance();
      const auto fill = [&](auto& pipe, auto tiles) {
        blocks.load(tiles[pipe.stage(step)], pipe.claim(step), once);
      };
      if constexpr (StreamType::kNarrowStages > 0) {
        fill(stream.narrow_pipe, stream.narrow);
      } else {
        fill(stream.pipe, stream.wide);
      }
      if (kLeads && left == work.blocks()) tma::load_queries(shared, params, work);
    }
  }
}

}  // namespace foveate::hopper::paged
