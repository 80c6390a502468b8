#include "cpu/backend.hpp"

#include "cpu/instruction_sets.hpp"
#include "cpu/pass.hpp"
#include "problem/error.hpp"

namespace foveate::cpu {
namespace {

// Keeps a padded width within an int.
constexpr int kMostDim = 1 << 30;

std::optional<std::string> why_unsupported(const Problem& problem,
                                           const gpu::DeviceInfo& /*device*/) {
  if (problem.schedule != FOVEATE_SCHEDULE_AUTO) {
    return "a forced schedule, which only concerns GPUs";
  }
  if (greater(problem.head_dim, problem.value_dim) > kMostDim) {
    return concat("a head dim above ", kMostDim);
  }
  return std::nullopt;
}

std::unique_ptr<Plan> plan(const Problem& problem, const gpu::DeviceInfo& /*device*/) {
  const Kernels& kernels = kernels_for(problem.dtype);
  if (problem.has(Operand::kKeyScores)) return plan_dynamic_mask(problem, kernels);
  if (problem.direction == FOVEATE_TANGENT) return plan_tangent(problem, kernels);
  return problem.direction == FOVEATE_FORWARD ? plan_forward(problem, kernels)
                                              : plan_backward(problem, kernels);
}

}  // namespace

constinit const Backend kBackend{"cpu",
                                 FOVEATE_BACKEND_CPU,
                                 FOVEATE_DEVICE_CPU,
                                 why_unsupported,
                                 plan,
                                 Features::through(Feature::kFlex)};

}  // namespace foveate::cpu
