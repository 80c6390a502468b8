// Launches kernels/hopper/forward.cuh.
#include <vector>

#include "core/error.hpp"
#include "gpu/hopper/operands.hpp"
#include "gpu/hopper/plans.hpp"

namespace foveate::hopper {
namespace {

class ForwardPlan final : public Plan {
 public:
  explicit ForwardPlan(const Problem& problem)
      : problem_(problem), stage_(problem, forward_config(problem), Side::kQuery, workspace_) {
    std::vector requests{stage_.request()};
    if (stage_.schedule.needs_table()) requests.push_back(gpu::prepare_request(kTarget, prepare_));
    gpu::load_kernels(problem.device_index, requests);
  }

  std::size_t workspace_bytes() const override { return workspace_.bytes(); }

  std::string summary() const override {
    return concat("hopper forward (", stage_.schedule.summary(), ")");
  }

  void run(const Buffers& buffers) const override {
    using enum Operand;
    check_alignment(problem_, buffers);
    const gpu::DeviceScope scope(problem_.device_index);
    gpu::check_index_data_if_asked(problem_, buffers);

    const ForwardConfig& config = stage_.config;
    const ForwardParams params{
        .q = tensor_map(problem_, buffers, kQ, config.rows()),
        .k = tensor_map(problem_, buffers, kK, config.shape.columns),
        .v = tensor_map(problem_, buffers, kV, config.shape.columns),
        .out_map = tensor_map(problem_, buffers, kOut, kWarpRows),
        .out = strided<u16>(problem_, buffers, kOut),
        .lse = strided<float>(problem_, buffers, kLse),
        .schedule = stage_.schedule.bind(batch_of(problem_, buffers), buffers.workspace),
        .scores = problem_.scores,
        .group_size = problem_.group_size()};
    gpu::Launches launches(buffers.stream);
    launches.prepare(prepare_, {params.schedule});
    launches.add(stage_.kernel, stage_.schedule.blocks(), &params);
  }

 private:
  Problem problem_;
  gpu::WorkspaceLayout workspace_;
  Stage<ForwardConfig> stage_;
  gpu::Kernel prepare_;
};

}  // namespace

std::unique_ptr<Plan> plan_forward(const Problem& problem) {
  return std::make_unique<ForwardPlan>(problem);
}

}  // namespace foveate::hopper
