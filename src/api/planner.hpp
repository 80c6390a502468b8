// The library's back ends, and the way from a problem to a plan that can run.
#pragma once

#include <array>

#include "aot/list_kernels.hpp"
#include "api/edition.hpp"
#include "cpu/backend.hpp"
#include "gpu/hopper/plans.hpp"
#include "gpu/portable/plans.hpp"
#include "gpu/runtime/loader.hpp"

namespace foveate {

inline Backends built_backends() {
  static constexpr std::array kBackends{&hopper::kBackend, &portable::kBackend, &cpu::kBackend};
  return kBackends;
}

// Plans for the problem's device, if this edition offers the problem, and loads the plan's kernels.
inline std::unique_ptr<Plan> make_plan(const Problem& problem, Backends backends) {
  std::unique_ptr<Plan> plan;
  const auto entry = [&] { return aot::entry_of(problem); };
  serve({problem.device_type, problem.device_index}, entry, [&] {
    check_requested_backend(problem, backends);
    const gpu::DeviceInfo device = problem.device_type == FOVEATE_DEVICE_CPU
                                       ? gpu::DeviceInfo{}
                                       : gpu::device_for_planning(problem.device_index);
    plan = best_backend_for(problem, device, backends).plan(problem, device);
    gpu::load_kernels(problem.device_index, plan->kernels, fetch_kernel);
  });
  return plan;
}

// Loads the kernels of every problem that has this one's manifest entry.
inline void warm_up(const Problem& problem, Backends backends) {
  make_plan(problem, backends);
  if (problem.device_type == FOVEATE_DEVICE_CPU) return;
  const auto entry = [&] { return aot::entry_of(problem); };
  serve({problem.device_type, problem.device_index}, entry, [&] {
    const gpu::DeviceInfo device = gpu::device_for_planning(problem.device_index);
    std::vector<const Backend*> chosen = rivals_for(problem, device, backends);
    chosen.insert(chosen.begin(), &backend_for(problem, device, backends));
    gpu::KernelList kernels = aot::list_kernels(entry(), device, chosen);
    gpu::load_kernels(problem.device_index, kernels, fetch_kernel);
  });
}

}  // namespace foveate
