// The tangent pass of every family: mask summary, schedule tables, and the family's own kernel.
#pragma once

#include <optional>

#include "gpu/steps/mask_summarizer.hpp"
#include "gpu/steps/planned_schedule.hpp"

namespace foveate::gpu {

class TangentPlan : public GpuPlan {
 public:
  using GpuPlan::GpuPlan;

 protected:
  virtual void differentiate(const Operands& operands, const schedule::Schedule& schedule,
                             const kernels::TangentOperands& own, Launches& launches) const = 0;

  // A family's constructor calls this, and sets the schedule.
  void add_steps(const kernels::Variant& variant) {
    unit_ = score_params(problem, {}).unit_of(variant);
    if (variant.mask == kernels::Access::kStaged) summarizer_.emplace(*this);
  }

  PlannedSchedule schedule_;

 private:
  void launch(Operands operands, Launches& launches) const final {
    using enum Operand;
    if (summarizer_) operands.mask = summarizer_->launch(operands, launches);
    const schedule::Schedule schedule =
        schedule_.bind(batch_of(problem, operands.buffers), operands.buffers);
    prepare({schedule}, launches);
    const auto [out, batch, head, row] = operands.halfwords(kOut);
    differentiate(operands, schedule,
                  {.out = {out, batch, head, row},
                   .residuals = operands.direct<const char>(kOutResidual),
                   .normalizers = operands.normalizers(unit_),
                   .sinks = operands.broadcast(kSinks),
                   .dsinks = operands.broadcast(kDsinks),
                   .dbias = operands.broadcast(kDbias),
                   .dout = operands.halfwords(kDout),
                   .dlse = operands.direct<float>(kDlse)},
                  launches);
  }

  float unit_ = 0;
  std::optional<MaskSummarizer> summarizer_;
};

}  // namespace foveate::gpu
