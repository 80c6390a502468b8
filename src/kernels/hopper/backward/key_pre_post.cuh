// Clears the sums of a split key-gradient kernel, or rounds them. A CTA takes one tile of keys.
// Expects `constexpr KeyPrePostConfig kConfig`.
#pragma once

#include "kernels/common/teams.cuh"
#include "kernels/hopper/backward/key_sums.cuh"

namespace foveate::hopper {

constexpr bool kHalved = needs_halves(greater(kConfig.head_dim, kConfig.value_dim));

extern "C" __global__ void __launch_bounds__(kConfig.threads(), 1)
    foveate_key_pre_post(const __grid_constant__ KeyPrePostParams params) {
  constexpr schedule::TileShape kTile{Side::kKey, kConfig.rows, kConfig.rows};
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  const schedule::WorkItem item = schedule::Scheduler<kernels::WarpTeam, kTile>(
                                      params.schedule, params.schedule.table, {blockIdx.x, 0}, {})
                                      .next();
  if (item.blocks == 0) return;
  const auto rows = kernels::thread_rows(item, Side::kKey, ptx::warp() * kWarpRows);
  const KeySlab<kConfig.head_dim, kHalved> dk(params.split.dk, rows);
  const KeySlab<kConfig.value_dim, kHalved> dv(params.split.dv, rows);
  if constexpr (kConfig.post) {
    dk.round<kConfig.element>();
    dv.round<kConfig.element>();
  } else {
    dk.clear();
    dv.clear();
  }
}

}  // namespace foveate::hopper
