// Launches kernels/hopper/forward/forward.cuh.
#include "gpu/hopper/operands.hpp"
#include "gpu/hopper/plans.hpp"

namespace foveate::hopper {
namespace {

using enum Operand;

class TilePlan final : public ForwardPlan {
 public:
  TilePlan(const Problem& posed, const gpu::DeviceInfo& info, const ForwardConfig& config)
      : ForwardPlan(posed, info), config_(config) {
    schedule_ = {*this, config.tile(), problem.schedule};
    if (problem.has(kWeights))
      add_weights(plan_score_output(*this, score_output_config(problem, {})));
    add_first_steps(config.variant, needs_audit(config.lazy || config.variant.skips() ||
                                                config.kv == Load::kPagedTma));
    add_combine(config.v_tile_dim());
    if (config.variant.bias == Access::kStaged) require_alignment(kBias);
  }

  std::string summary() const override {
    return concat("hopper forward (", load_name(config_), schedule_.summary(), ")");
  }

 private:
  void attend(const Operands& operands, const gpu::ForwardArguments& arguments,
              gpu::Launches& launches) const override {
    const ForwardParams params = forward_params(operands, arguments, config_);
    launches.add(kernel_, schedule_.ctas(), params, operands.graph);
  }

  ForwardConfig config_;
  const gpu::Kernel& kernel_ = *list(kernel_of(config_));
};

}  // namespace

const char* load_name(const ForwardConfig& config) {
  if (config.latent) return config.paired ? "latent, paired, " : "latent, ";
  return config.kv == Load::kCpAsync    ? "cp.async, "
         : config.kv == Load::kPagedTma ? "paged TMA, "
                                        : "";
}

ForwardParams forward_params(const Operands& operands, const gpu::ForwardArguments& arguments,
                             const ForwardConfig& config) {
  const auto& [schedule, q_layout, q, results, split_results] = arguments;
  ForwardParams params{};
  params.common = common_params(operands, config.variant, schedule, config.rows());
  params.results = results;
  params.split_results = split_results;
  params.value_scale = operands.broadcast(kVScale);
  if (config.stage_output) params.out = map_of(operands, kOut, kWarpgroupRows);
  if (config.q != Load::kTma || config.kv != Load::kTma)
    params.cp_async = cp_async_inputs(operands, q_layout, q);
  const bool has_rope = operands.problem.has(kQRope);
  params.q_bytes = has_rope        ? q_layout.sizes[3] * bytes_of(q_layout.dtype)
                   : config.latent ? 2 * config.variant.value_dim
                                   : 0;
  params.q_rope = has_rope ? operands.bytes(kQRope) : params.cp_async.q;
  if (!has_rope) params.q_rope.data += params.q_bytes;
  if (config.q == Load::kTma) {
    params.tma.q = map_of(operands, q_layout, q, config.rows() / config.q_parts());
  }
  if (config.kv != Load::kCpAsync) {
    params.tma.k = paged_map_of(operands, kK, config.shape.columns);
    if (operands.problem.has(kV)) params.tma.v = paged_map_of(operands, kV, config.shape.columns);
  }
  return params;
}

std::unique_ptr<Plan> plan_forward(const Problem& problem, const gpu::DeviceInfo& device,
                                   const ForwardConfig& config) {
  return std::make_unique<TilePlan>(problem, device, config);
}

}  // namespace foveate::hopper
