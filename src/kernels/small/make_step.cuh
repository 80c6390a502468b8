// Makes a step's schedule, in one CTA.
#pragma once

#include "kernels/common/teams.cuh"
#include "kernels/small/step_params.hpp"

namespace foveate::kernels {

extern "C" __global__ void __launch_bounds__(kSmallKernelThreads, 1)
    foveate_make_step(const __grid_constant__ StepParams params) {
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  CtaTeam<kSmallKernelThreads> team;
  if (team.rank() == 0) params.step.table->tickets_drawn = 0;
  schedule::StepMaker(params.recipe, params.step, params.batch).make(params.pages, team);
}

}  // namespace foveate::kernels
