// The first thing that a CTA does if its items come from a step's schedule.
#pragma once

#include "kernels/ptx/copy.cuh"
#include "schedule/step.hpp"

namespace foveate::hopper {

// Returns false if it has no item, and the decoding kernel is waiting for its multiprocessor.
FOVEATE_DEVICE bool takes_part_in(const schedule::Step& step, u32 cta = blockIdx.x) {
  if (threadIdx.x < 2) {
    const schedule::WorkItem* first = step.first_items + lesser(cta, step.multiprocessors - 1);
    ptx::prefetch_line(reinterpret_cast<const char*>(first) + threadIdx.x * (sizeof(*first) - 1));
    ptx::prefetch_line(step.header);
  }
  if (step.shares == 0) return true;
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  return step.turns_of(cta).cta != schedule::Turns::kNone;
}

}  // namespace foveate::hopper
