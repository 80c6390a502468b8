// The preprocess or the postprocess of a fused key-gradient kernel. A CTA takes one tile of
// queries, or one share of a schedule::Overlap. Expects `constexpr PrePostConfig kConfig`.
#pragma once

#include "kernels/common/teams.cuh"
#include "kernels/hopper/backward/query_slab.cuh"

namespace foveate::hopper {

FOVEATE_DEVICE void process(const PrePostOperands& pre_post, const schedule::WorkItem& item,
                            int warp_row) {
  const QuerySlab<kConfig.element, kConfig.head_dim, kConfig.value_dim> slab(pre_post, item,
                                                                             warp_row);
  if constexpr (kConfig.post) {
    slab.round(slab.read());
  } else {
    slab.prepare();
  }
}

// Prepares the first units, or rounds what the key tiles have left, which is mostly the last.
FOVEATE_DEVICE void process_share(const PrePostParams& params) {
  const schedule::Overlap& overlap = params.pre_post.overlap;
  const int share = static_cast<int>(kConfig.post ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
  const int unit = share / overlap.tiles;
  if constexpr (kConfig.post) {
    if (unit < overlap.units - overlap.lag && overlap.rounded[share] != 0) return;
  } else {
    FOVEATE_NO_UNROLL
    for (u32 i = blockIdx.x * kConfig.kThreads + threadIdx.x; i < static_cast<u32>(overlap.units);
         i += gridDim.x * kConfig.kThreads) {
      overlap.prepared[i] = overlap.summed[i] = 0;
    }
  }
  FOVEATE_NO_UNROLL
  for (int index = ptx::warp(); index < overlap.share_slabs; index += kConfig.kThreads / 32) {
    process(params.pre_post,
            overlap.slab(params.schedule.batch, unit, share % overlap.tiles, index), 0);
  }
}

extern "C" __global__ void __launch_bounds__(kConfig.kThreads)
    foveate_pre_post(const __grid_constant__ PrePostParams params) {
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  if (params.pre_post.overlap.units > 0) return process_share(params);
  const schedule::WorkItem item = schedule::Scheduler<kernels::WarpTeam, kConfig.kTile>(
                                      params.schedule, params.schedule.table, {blockIdx.x, 0}, {})
                                      .next();
  process(params.pre_post, item, ptx::warp() * kWarpRows);
}

}  // namespace foveate::hopper
