// The backward pass of every family: mask summary, schedule tables, the family's own kernels, and
// the gradients of the bias and the sinks.
#pragma once

#include <optional>

#include "gpu/steps/graph_steps.hpp"
#include "gpu/steps/mask_summarizer.hpp"
#include "gpu/steps/score_output.hpp"

namespace foveate::gpu {

class BackwardPlan : public GpuPlan {
 public:
  using GpuPlan::GpuPlan;

 protected:
  struct Arguments {
    schedule::Schedule by_queries;
    schedule::Schedule by_keys;
    kernels::Normalizers normalizers;
    kernels::RowStatistics statistics;
  };

  // Launches the kernels that write the statistics, dQ, dK and dV.
  virtual void differentiate(const Operands& operands, const Arguments& arguments,
                             Launches& launches) const = 0;

  // A family's constructor calls these, and sets the members below.
  void reserve_statistics() { statistics_ = reserve<float>(3 * statistics_rows()); }
  void add_steps(const kernels::Variant& variant);

  // The end of a summary. `note` follows the schedule of a fused kernel.
  std::string schedules_summary(bool fused, const char* note = "") const;
  std::string bias_summary() const;  // its last part

  PlannedSchedule by_queries_;
  PlannedSchedule by_keys_;
  std::unique_ptr<ScoreOutput> bias_gradient_;

 private:
  i64 statistics_rows() const {
    return i64{problem.batch_entries()} * problem.heads * problem.rows_q;
  }
  void launch(Operands operands, Launches& launches) const final;

  float unit_ = 0;
  Reserved<float> statistics_;
  std::optional<MaskSummarizer> summarizer_;
  std::optional<GraphSteps> graph_steps_;
  const Kernel* sink_gradient_ = nullptr;
};

}  // namespace foveate::gpu
