// The Hopper back end, and its plans.
#pragma once

#include "gpu/hopper/specs.hpp"
#include "gpu/hopper/tiles.hpp"
#include "gpu/steps/forward.hpp"
#include "gpu/steps/step_schedule.hpp"
#include "kernels/hopper/params.hpp"

namespace foveate::hopper {

extern const Backend kBackend;

// Every plan asks for a schedule of the same size, even one that is quicker without it.
class ForwardPlan : public gpu::ForwardPlan {
 public:
  ForwardPlan(const Problem& posed, const gpu::DeviceInfo& info)
      : gpu::ForwardPlan(posed, info, kTarget) {}

  std::size_t step_schedule_bytes() const final {
    return problem.scheduled ? gpu::step_bytes(problem, device) : 0;
  }
};

std::unique_ptr<Plan> plan_forward(const Problem& problem, const gpu::DeviceInfo& device,
                                   const ForwardConfig& config);
std::unique_ptr<Plan> plan_decode(const Problem& problem, const gpu::DeviceInfo& device,
                                  const DecodeConfig& config);
// Unless it `expects_long` requests, the forward kernel is there for shared prefixes.
std::unique_ptr<Plan> plan_step(const Problem& problem, const gpu::DeviceInfo& device,
                                const ForwardConfig& tiles,
                                const std::optional<DecodeConfig>& decodes, bool expects_long);
std::unique_ptr<Plan> plan_backward(const Problem& problem, const gpu::DeviceInfo& device,
                                    const SizeClass& size);
std::unique_ptr<Plan> plan_tangent(const Problem& problem, const gpu::DeviceInfo& device,
                                   const TangentConfig& config);
std::unique_ptr<gpu::ScoreOutput> plan_score_output(gpu::GpuPlan& plan,
                                                    const ScoreOutputConfig& config);

// What a step shares with the plans of its two kernels.
const char* load_name(const ForwardConfig& config);
ForwardParams forward_params(const gpu::Operands& operands, const gpu::ForwardArguments& arguments,
                             const ForwardConfig& config);
schedule::Tiling decode_tiling(const Problem& problem, const DecodeConfig& config);
int decode_ctas(const Problem& problem, const gpu::DeviceInfo& device, const DecodeConfig& config);
DecodeParams decode_params(const gpu::Operands& operands, const gpu::ForwardArguments& arguments,
                           const schedule::Tiling& tiling, int shares,
                           const kernels::SplitResults& parts);

// In a step the multiprocessors come free one by one, and a third CTA on the first would hold up
// all.
inline gpu::ListedKernel kernel_of(const DecodeConfig& config) {
  const int fewest_bytes = config.source == DecodeConfig::kStep
                               ? kSharedLimit / (DecodeConfig::kMostCtas + 1) + kControlBytes
                               : 0;
  return {spec_of(config), {DecodeConfig::kThreads, greater(config.shared_bytes(), fewest_bytes)}};
}

template <class Config>
gpu::ListedKernel kernel_of(const Config& config) {
  return {spec_of(config), {config.warps().threads(), config.shared_bytes()}};
}

}  // namespace foveate::hopper
