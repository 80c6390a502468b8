// Launches kernels/hopper/decode/decode.cuh, which combines its own splits in a second launch.
#include "gpu/hopper/operands.hpp"
#include "gpu/hopper/plans.hpp"

namespace foveate::hopper {
namespace {

class DecodePlan final : public ForwardPlan {
 public:
  DecodePlan(const Problem& posed, const gpu::DeviceInfo& info, const DecodeConfig& config)
      : ForwardPlan(posed, info), kernel_(*list(kernel_of(config))) {
    schedule_ = gpu::PlannedSchedule::in_stream_k(problem, decode_tiling(problem, config),
                                                  decode_ctas(problem, device, config));
    const schedule::StreamKSchedule stream_k{schedule_.tiling(), {}, shares()};
    const int rows = problem.packed ? config.rows() : problem.rows_q * problem.group_size();
    parts_ = {*this, shares() > 1 ? stream_k.split_results() : 0, rows, problem.value_dim};
    // Every tile reads all of its sequence's pages, and so finds a missing one by itself.
    add_first_steps(config.variant, false);
  }

  std::string summary() const override {
    return concat("hopper forward (decoding, ", schedule_.tiling().rows, "x",
                  schedule_.tiling().columns, ", ", shares(), " stream-K, ", schedule_.ctas(),
                  " blocks)");
  }

 private:
  int shares() const { return static_cast<int>(schedule_.ctas()) / problem.kv_heads; }

  void attend(const Operands& operands, const gpu::ForwardArguments& arguments,
              gpu::Launches& launches) const override {
    DecodeParams params = decode_params(operands, arguments, schedule_.tiling(), shares(),
                                        parts_.bind(operands.buffers));
    launches.add(kernel_, schedule_.ctas(), &params);
    if (splits() == 1) return;
    params.combines = true;
    gpu::Kernel joiner = kernel_;
    joiner.shared_bytes = kControlBytes;
    launches.add(joiner, schedule_.ctas(), &params);
  }

  const gpu::Kernel& kernel_;
  gpu::ReservedParts parts_;
};

}  // namespace

schedule::Tiling decode_tiling(const Problem& problem, const DecodeConfig& config) {
  return {
      problem.band,        Side::kQuery, config.rows(), config.columns(), problem.kv_heads, 1, 0,
      problem.group_size()};
}

// One CTA a multiprocessor keeps enough loads in flight, unless rows are narrow, the number of
// heads would leave many without one, or it often stops between requests.
int decode_ctas(const Problem& problem, const gpu::DeviceInfo& device, const DecodeConfig& config) {
  const bool ragged =
      config.source == DecodeConfig::kStep || (problem.packed && problem.sequences > 1);
  const bool enough = !ragged && config.row_bytes(problem.head_dim + problem.value_dim) >= 256 &&
                      device.multiprocessors % problem.kv_heads <= device.multiprocessors / 8;
  return (enough ? 1 : config.most_ctas()) * device.multiprocessors;
}

DecodeParams decode_params(const Operands& operands, const gpu::ForwardArguments& arguments,
                           const schedule::Tiling& tiling, int shares,
                           const kernels::SplitResults& parts) {
  return {.combines = false,
          .stream_k = {tiling, arguments.schedule.batch, shares},
          .inputs = cp_async_inputs(operands, arguments.q_layout, arguments.q),
          .split_results = parts,
          .results = arguments.results,
          .value_scale = operands.broadcast(Operand::kVScale),
          .scores = gpu::score_params(operands.problem, operands.buffers),
          .step = {}};
}

std::unique_ptr<Plan> plan_decode(const Problem& problem, const gpu::DeviceInfo& device,
                                  const DecodeConfig& config) {
  return std::make_unique<DecodePlan>(problem, device, config);
}

}  // namespace foveate::hopper
