// The small launch that starts a run whose schedule lives in the workspace.
#pragma once

#include "kernels/common/prepare_params.hpp"
#include "kernels/ptx/thread.cuh"

namespace foveate::kernels {

struct BlockTeam {
  FOVEATE_DEVICE static int rank() { return static_cast<int>(threadIdx.x); }
  FOVEATE_DEVICE static int size() { return PrepareParams::kThreads; }
  FOVEATE_DEVICE static void sync() { __syncthreads(); }
};

extern "C" __global__ void __launch_bounds__(PrepareParams::kThreads)
    foveate_prepare(const __grid_constant__ PrepareParams params) {
  ptx::let_next_kernel_start();
  const schedule::Schedule& schedule = params.schedules[blockIdx.x];
  BlockTeam team;
  schedule::fill_table(*schedule.table, schedule.tiling, schedule.batch, team);
}

}  // namespace foveate::kernels
