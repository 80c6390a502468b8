#include "gpu/steps/forward.hpp"

namespace foveate::gpu {

using enum Operand;

bool ForwardPlan::needs_audit(bool passes_over_blocks) const {
  const schedule::Tiling& tiling = schedule_.tiling();
  return problem.has(kPageTable) &&
         (passes_over_blocks || i64{problem.rows_q} * tiling.pack > tiling.rows);
}

void ForwardPlan::add_first_steps(const kernels::Variant& variant, bool audits) {
  unit_ = score_params(problem, {}).unit_of(variant);
  if (problem.has(kKNew) || audits) append_.emplace(*this);
  if (variant.mask == kernels::Access::kStaged) summarizer_.emplace(*this);
  if (problem.flex.graph != nullptr) graph_steps_.emplace(*this);
}

void ForwardPlan::add_combine(int columns) {
  const int count = schedule_.most_split_results();
  if (count == 0) return;
  const int rows = std::min(schedule_.tiling().rows, problem.rows_q * schedule_.tiling().pack);
  combine_ = {list(Small::kCombineSplits),
              reserve<int>(1),
              reserve<schedule::WorkItem>(count),
              {*this, count, rows, columns}};
}

void ForwardPlan::add_weights(std::unique_ptr<ScoreOutput> weights) {
  weights_ = std::move(weights);
  if (states_layout_.present) return;
  states_layout_ = own_softmax_state(problem);
  own_states_ = reserve<float>(states_layout_.sizes[0] * states_layout_.batch);
}

void ForwardPlan::launch(Operands operands, Launches& launches) const {
  const Buffers& buffers = operands.buffers;
  const Appended appended = append_ ? append_->launch(operands, launches)
                                    : Appended{{}, buffers.data[kQ], problem.layouts[kQ]};
  if (summarizer_) operands.mask = summarizer_->launch(operands, launches);
  std::optional<BoundFlex> flex;
  if (graph_steps_)
    operands.graph = &flex.emplace(graph_steps_->begin(operands, launches)).arguments;
  rules::Batch batch = batch_of(problem, buffers);
  batch.cache.faults = appended.faults;
  const schedule::Schedule schedule = schedule_.bind(batch, buffers);
  prepare({schedule}, launches);

  void* states = own_states_ ? own_states_->in(buffers) : buffers.data[kSoftmaxState];
  const kernels::Results results{operands.halfwords(kOut),
                                 operands.direct<float>(kLse),
                                 operands.broadcast(kSinks),
                                 operands.direct<char>(kOutResidual),
                                 {strided<float>(states_layout_, states), states_layout_.dim},
                                 operands.direct<float>(kMaxScores)};
  const auto split_results = combine_ ? combine_->bind(buffers) : kernels::SplitResults{};
  attend(operands, {schedule, appended.q_layout, appended.q, results, split_results}, launches);

  if (combine_) {
    const kernels::CombineParams params{split_results, results, schedule.tiling.pack,
                                        problem.value_dim, unit_};
    const int ctas = std::min(schedule_.most_split_results(), 6 * device.multiprocessors);
    launches.add(*combine_->kernel, ctas, &params);
  }
  if (weights_) {
    const kernels::Normalizers normalizers{strided<const float>(states_layout_, states),
                                           states_layout_.dim, true, unit_};
    weights_->launch(operands, schedule, normalizers, {}, launches);
  }
}

}  // namespace foveate::gpu
