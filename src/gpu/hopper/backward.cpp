// Launches kernels/hopper/query_gradient.cuh, then key_gradient.cuh, then those for the gradients
// of the bias and the sinks. No two blocks add to the same result, so backward needs no fp32 copy
// of a gradient and always repeats bit for bit.
#include <optional>
#include <vector>

#include "core/error.hpp"
#include "gpu/hopper/plans.hpp"
#include "gpu/hopper/squares.hpp"
#include "gpu/hopper/tiles.hpp"
#include "gpu/mask_summarizer.hpp"
#include "gpu/row_statistics.hpp"

namespace foveate::hopper {
namespace {

// One of the two main kernels.
template <class Config>
struct Stage {
  Config config;
  gpu::PlannedSchedule schedule;
  gpu::Kernel kernel;

  Stage(const Problem& problem, const gpu::DeviceInfo& device, const Config& chosen, Side side,
        gpu::WorkspaceLayout& workspace)
      : config(chosen),
        schedule(problem, device, {side, chosen.rows(), chosen.shape.columns}, workspace) {}

  CommonParams common(const Operands& operands, const rules::MaskSummary& mask, int queries) const {
    const rules::Batch batch = batch_of(operands.problem, operands.buffers);
    return operands.common(config.variant, schedule.bind(batch, operands.buffers.workspace), mask,
                           queries);
  }
};

class BackwardPlan final : public Plan {
 public:
  BackwardPlan(const Problem& problem, const gpu::DeviceInfo& device)
      : problem_(problem),
        queries_(problem, device, query_gradient_config(problem), Side::kQuery, workspace_),
        keys_(problem, device, key_gradient_config(problem), Side::kKey, workspace_),
        statistics_(problem, workspace_) {
    std::vector requests{request_for(queries_.config, queries_.kernel),
                         request_for(keys_.config, keys_.kernel)};
    if (problem.has(kMask)) {
      summarizer_.emplace(problem, device, workspace_);
      if (summarizer_->needs_kernel()) requests.push_back(summarizer_->request(kTarget));
    }
    if (queries_.schedule.needs_table() || keys_.schedule.needs_table()) {
      requests.push_back(gpu::small_kernel_request("prepare", kTarget, prepare_));
    }
    if (problem.has(kDbias)) requests.push_back(bias_.emplace(problem, device).request());
    if (problem.has(kDsinks))
      requests.push_back(gpu::small_kernel_request("sink_gradient", kTarget, sinks_));
    gpu::load_kernels(problem.device_index, requests);
  }

  std::size_t workspace_bytes() const override { return workspace_.bytes(); }

  std::string summary() const override {
    return concat("hopper backward: dq (", queries_.schedule.summary(), "), then dk and dv (",
                  keys_.schedule.summary(), ")");
  }

  void run(const Buffers& buffers) const override {
    check_alignment(problem_, buffers, queries_.config.variant);
    const gpu::DeviceScope scope(problem_.device_index);
    gpu::check_index_data_if_asked(problem_, buffers);

    const Operands operands{problem_, buffers};
    gpu::Launches launches(buffers.stream);
    const rules::MaskSummary mask =
        summarizer_ ? summarizer_->launch(buffers, launches) : rules::MaskSummary{};
    const QueryGradientParams query_params = bind_queries(operands, mask);
    const KeyGradientParams key_params = bind_keys(operands, mask);
    launches.prepare(prepare_, {query_params.common.schedule, key_params.common.schedule});
    launches.add(queries_.kernel, queries_.schedule.blocks(), &query_params);
    launches.add(keys_.kernel, keys_.schedule.blocks(), &key_params);

    const Strided<float>& delta = query_params.statistics.delta;
    if (bias_) bias_->launch(operands, query_params.common.schedule, mask, delta, launches);
    if (problem_.has(kDsinks)) {
      const kernels::SinkGradientParams params{query_params.lse,         delta,
                                               operands.plane(kSinks),   operands.plane(kDsinks),
                                               problem_.batch_entries(), problem_.rows_q};
      launches.add(sinks_, problem_.heads, &params);
    }
  }

 private:
  using enum Operand;

  QueryGradientParams bind_queries(const Operands& operands, const rules::MaskSummary& mask) const {
    const int queries = queries_.config.rows();
    return {.common = queries_.common(operands, mask, queries),
            .inputs = operands.inputs(queries, queries_.config.shape.columns),
            .dout_map = operands.map(kDout, queries),
            .out_map = operands.map(kOut, queries),
            .out = operands.direct<const u16>(kOut),
            .dout = operands.direct<const u16>(kDout),
            .lse = operands.direct<const float>(kLse),
            .dlse = operands.direct<const float>(kDlse),
            .dq = operands.direct<u16>(kDq),
            .statistics = statistics_.bind(operands.buffers.workspace)};
  }

  KeyGradientParams bind_keys(const Operands& operands, const rules::MaskSummary& mask) const {
    const int queries = keys_.config.shape.columns;
    return {.common = keys_.common(operands, mask, queries),
            .inputs = operands.inputs(queries, keys_.config.rows()),
            .dout = operands.map(kDout, queries),
            .dk = operands.direct<u16>(kDk),
            .dv = operands.direct<u16>(kDv),
            .statistics = statistics_.bind(operands.buffers.workspace)};
  }

  Problem problem_;
  gpu::WorkspaceLayout workspace_;
  Stage<QueryGradientConfig> queries_;
  Stage<KeyGradientConfig> keys_;
  gpu::PlannedStatistics statistics_;
  std::optional<gpu::MaskSummarizer> summarizer_;
  gpu::Kernel prepare_;
  std::optional<Squares> bias_;
  gpu::Kernel sinks_;
};

}  // namespace

std::unique_ptr<Plan> plan_backward(const Problem& problem) {
  return std::make_unique<BackwardPlan>(problem, gpu::device_info(problem.device_index));
}

}  // namespace foveate::hopper
