// The arguments of the kernel that fills in a run's schedule tables.
#pragma once

#include "schedule/scheduler.hpp"

namespace foveate::kernels {

struct PrepareParams {
  static constexpr int kThreads = 256;
  static constexpr int kMostSchedules = 2;

  schedule::Schedule schedules[kMostSchedules];  // one a block
};

}  // namespace foveate::kernels
