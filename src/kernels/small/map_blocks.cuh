// Makes the map of a graph's lists of blocks, a warp for each row.
#pragma once

#include "kernels/common/params.hpp"
#include "kernels/common/teams.cuh"
#include "rules/block_map.hpp"

namespace foveate::kernels {

extern "C" __global__ void __launch_bounds__(kSmallKernelThreads)
    foveate_map_blocks(const __grid_constant__ rules::BlockLists params) {
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  constexpr i64 kWarps = kSmallKernelThreads / 32;
  for (i64 line = blockIdx.x * kWarps + threadIdx.x / 32; line < params.lines;
       line += gridDim.x * kWarps) {
    params.fill_line<WarpTeam>(line);
  }
}

}  // namespace foveate::kernels
