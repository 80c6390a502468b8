// What the backward pass keeps of each query in the workspace.
#pragma once

#include "gpu/planned_schedule.hpp"
#include "kernels/common/params.hpp"

namespace foveate::gpu {

class PlannedStatistics {
 public:
  PlannedStatistics(const Problem& problem, WorkspaceLayout& workspace)
      : heads_(problem.heads), rows_(problem.rows_q) {
    const std::size_t bytes = sizeof(float) * problem.batch_entries() * heads_ * rows_;
    shift_ = workspace.reserve(bytes);
    delta_ = workspace.reserve(bytes);
  }

  kernels::RowStatistics bind(void* workspace) const {
    const auto plane = [&](std::size_t offset) {
      return kernels::Strided<float>{WorkspaceLayout::at<float>(workspace, offset), rows_ * heads_,
                                     rows_, 1};
    };
    return {plane(shift_), plane(delta_)};
  }

 private:
  i64 heads_;
  i64 rows_;
  std::size_t shift_, delta_;
};

}  // namespace foveate::gpu
