// The forward pass of every family: append, mask summary, schedule table, the family's own kernel,
// combine, weights.
#pragma once

#include <optional>

#include "gpu/steps/append.hpp"
#include "gpu/steps/graph_steps.hpp"
#include "gpu/steps/mask_summarizer.hpp"
#include "gpu/steps/score_output.hpp"

namespace foveate::gpu {

struct ForwardArguments {
  const schedule::Schedule& schedule;
  const Layout& q_layout;  // q may be a rotated copy
  const void* q;
  const kernels::Results& results;
  const kernels::SplitResults& split_results;
};

// Room in the workspace for `count` split results.
class ReservedParts {
 public:
  ReservedParts() = default;
  ReservedParts(GpuPlan& plan, int count, int rows, int columns)
      : rows_(rows),
        columns_(round_up(columns, 16)),
        states_(plan.reserve<rules::SoftmaxState>(i64{count} * rows_)),
        values_(plan.reserve<float>(i64{count} * rows_ * columns_)) {}

  kernels::SplitResults bind(const Buffers& buffers, int* count = nullptr,
                             schedule::WorkItem* items = nullptr) const {
    return {count, items, states_.in(buffers), values_.in(buffers), rows_, columns_};
  }

 private:
  int rows_ = 0;
  int columns_ = 0;
  Reserved<rules::SoftmaxState> states_;
  Reserved<float> values_;
};

class ForwardPlan : public GpuPlan {
 public:
  using GpuPlan::GpuPlan;

  int splits() const override { return schedule_.most_splits(); }

 protected:
  // Launches the family's own kernel.
  virtual void attend(const Operands& operands, const ForwardArguments& arguments,
                      Launches& launches) const = 0;

  // A family's constructor sets `schedule_`, then calls these. `columns` are those that its kernel
  // writes of each row of a split result.
  void add_first_steps(const kernels::Variant& variant, bool audits);
  void add_combine(int columns);
  void add_weights(std::unique_ptr<ScoreOutput> weights);

  // A missing page reads as NaN, which spoils the tiles that see it. Only where some rows of a
  // sequence may not meet it must they be told.
  bool needs_audit(bool passes_over_blocks = false) const;
  float unit() const { return unit_; }

  PlannedSchedule schedule_;

 private:
  struct Combine {
    const Kernel* kernel;
    Reserved<int> count;
    Reserved<schedule::WorkItem> items;
    ReservedParts parts;

    kernels::SplitResults bind(const Buffers& buffers) const {
      return parts.bind(buffers, count.in(buffers), items.in(buffers));
    }
  };

  void launch(Operands operands, Launches& launches) const final;

  float unit_ = 0;
  std::optional<Append> append_;
  std::optional<MaskSummarizer> summarizer_;
  std::optional<GraphSteps> graph_steps_;
  std::optional<Combine> combine_;
  std::unique_ptr<ScoreOutput> weights_;
  // The weights need the softmax's states, even if the caller doesn't want them.
  Layout states_layout_ = problem.layouts[Operand::kSoftmaxState];
  std::optional<Reserved<float>> own_states_;
};

}  // namespace foveate::gpu
