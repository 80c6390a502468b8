#include "gpu/steps/backward.hpp"

namespace foveate::gpu {

using enum Operand;

void BackwardPlan::add_steps(const kernels::Variant& variant) {
  unit_ = score_params(problem, {}).unit_of(variant);
  if (problem.has(kMask)) summarizer_.emplace(*this);
  if (problem.flex.graph != nullptr) graph_steps_.emplace(*this);
  if (problem.has(kDsinks)) sink_gradient_ = list(Small::kSinkGradient);
}

std::string BackwardPlan::bias_summary() const {
  const int parts = bias_gradient_ ? bias_gradient_->parts() : 1;
  return parts > 1 ? concat(", then dbias in ", parts, " parts") : "";
}

std::string BackwardPlan::schedules_summary(bool fused, const char* note) const {
  const std::string bias = bias_summary();
  if (fused) return concat("fused (", by_keys_.summary(), note, ")", bias);
  return concat("dq (", by_queries_.summary(), "), then dk and dv (", by_keys_.summary(), ")",
                bias);
}

void BackwardPlan::launch(Operands operands, Launches& launches) const {
  const Buffers& buffers = operands.buffers;
  if (summarizer_) operands.mask = summarizer_->launch(operands, launches);
  std::optional<BoundFlex> flex;
  if (graph_steps_)
    operands.graph = &flex.emplace(graph_steps_->begin(operands, launches)).arguments;
  const rules::Batch batch = batch_of(problem, buffers);
  const i64 rows = problem.rows_q;
  const kernels::Strided<float> delta{statistics_.in(buffers), rows * problem.heads, rows, 1};
  const Arguments arguments{.by_queries = by_queries_.bind(batch, buffers),
                            .by_keys = by_keys_.bind(batch, buffers),
                            .normalizers = operands.normalizers(unit_),
                            .statistics = {delta, statistics_rows()}};
  prepare({arguments.by_queries, arguments.by_keys}, launches);
  differentiate(operands, arguments, launches);
  if (graph_steps_ && flex) graph_steps_->finish(*flex, launches);

  if (bias_gradient_) {
    bias_gradient_->launch(operands, arguments.by_queries, arguments.normalizers, delta, launches);
  }
  if (sink_gradient_ != nullptr) {
    const kernels::SinkGradientParams params{
        arguments.normalizers,      delta,
        operands.broadcast(kSinks), operands.broadcast(kDsinks),
        problem.batch_entries(),    problem.rows_q};
    launches.add(*sink_gradient_, problem.heads, &params);
  }
}

}  // namespace foveate::gpu
