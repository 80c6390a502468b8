// Launches kernels/hopper/tangent/tangent.cuh.
#include "gpu/steps/tangent.hpp"

#include "gpu/hopper/operands.hpp"
#include "gpu/hopper/plans.hpp"

namespace foveate::hopper {
namespace {

class TangentPlan final : public gpu::TangentPlan {
 public:
  TangentPlan(const Problem& posed, const gpu::DeviceInfo& info, const TangentConfig& config)
      : gpu::TangentPlan(posed, info, kTarget), config_(config), kernel_(*list(kernel_of(config))) {
    schedule_ = {*this, {Side::kQuery, config.rows(), config.shape.columns}, problem.schedule};
    add_steps(config.variant);
    if (config.variant.bias == Access::kStaged) require_alignment(Operand::kBias);
  }

  std::string summary() const override {
    return concat("hopper tangent (", schedule_.summary(), ")");
  }

 private:
  void differentiate(const Operands& operands, const schedule::Schedule& schedule,
                     const kernels::TangentOperands& own, gpu::Launches& launches) const override {
    const int rows = config_.rows();
    const int keys = config_.shape.columns;
    const TangentParams params{
        .common = common_params(operands, config_.variant, schedule, rows),
        .inputs = tma_inputs(operands, rows, keys),
        .tangents = {map_of(operands, Operand::kDq, rows), map_of(operands, Operand::kDk, keys),
                     map_of(operands, Operand::kDv, keys)},
        .operands = own};
    launches.add(kernel_, schedule_.ctas(), &params);
  }

  TangentConfig config_;
  const gpu::Kernel& kernel_;
};

}  // namespace

std::unique_ptr<Plan> plan_tangent(const Problem& problem, const gpu::DeviceInfo& device,
                                   const TangentConfig& config) {
  return std::make_unique<TangentPlan>(problem, device, config);
}

}  // namespace foveate::hopper
