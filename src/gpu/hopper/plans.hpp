// The Hopper back end's plans, and what they share.
#pragma once

#include <memory>

#include "core/backend.hpp"
#include "gpu/hopper/tiles.hpp"
#include "gpu/planned_schedule.hpp"

namespace foveate::hopper {

std::unique_ptr<Plan> plan_forward(const Problem& problem);
std::unique_ptr<Plan> plan_backward(const Problem& problem);

// One kernel of a plan, with its configuration and schedule.
template <class Config>
struct Stage {
  Config config;
  gpu::PlannedSchedule schedule;
  gpu::Kernel kernel;

  Stage(const Problem& problem, const Config& chosen, Side side, gpu::WorkspaceLayout& workspace)
      : config(chosen),
        schedule(problem, gpu::device_info(problem.device_index), side, chosen.rows(),
                 chosen.shape.columns, workspace) {}

  gpu::KernelRequest request() {
    return {spec_of(config), config.shape.threads(), config.shared_bytes(), &kernel};
  }
};

}  // namespace foveate::hopper
