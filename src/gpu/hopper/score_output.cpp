// Launches kernels/hopper/backward/score_output.cuh.
#include "gpu/hopper/operands.hpp"
#include "gpu/hopper/plans.hpp"

namespace foveate::hopper {
namespace {

class ScoreOutput final : public gpu::ScoreOutput {
 public:
  ScoreOutput(gpu::GpuPlan& plan, const ScoreOutputConfig& config)
      : gpu::ScoreOutput(plan, kernel_of(config),
                         {config.rows(), config.shape.columns, plan.device.multiprocessors,
                          plan.device.multiprocessors}),
        config_(config) {}

 private:
  void launch_tiles(const Operands& given, const Arguments& arguments,
                    gpu::Launches& launches) const override {
    // The kernel for the weights reads the mask itself.
    const Operands operands = config_.gradient ? given : Operands{given.problem, given.buffers};
    const ScoreOutputParams params{
        .common = common_params(operands, config_.variant, arguments.schedule, tiling_.rows),
        .inputs = tma_inputs(operands, tiling_.rows, tiling_.columns),
        .dout = config_.gradient ? map_of(operands, Operand::kDout, tiling_.rows) : TensorMap{},
        .normalizers = arguments.normalizers,
        .delta = arguments.delta,
        .result = arguments.result,
        .shape = shape_,
        .wide_stores = !arguments.in_parts && suits_tma(operands.problem, result_) &&
                       reinterpret_cast<std::uintptr_t>(arguments.result.data) % 16 == 0,
        .in_parts = arguments.in_parts};
    launches.add(kernel_, ctas_, &params);
  }

  ScoreOutputConfig config_;
};

}  // namespace

std::unique_ptr<gpu::ScoreOutput> plan_score_output(gpu::GpuPlan& plan,
                                                    const ScoreOutputConfig& config) {
  return std::make_unique<ScoreOutput>(plan, config);
}

}  // namespace foveate::hopper
