// The workspace and the two small kernels around a key-gradient kernel that makes dQ too.
#pragma once

#include <vector>

#include "gpu/hopper/operands.hpp"
#include "gpu/planned_schedule.hpp"

namespace foveate::hopper {

// The size of the problem's QuerySums.
i64 sum_floats(const Problem& problem);

class QueryPasses {
 public:
  // Puts the key tiles in order, if they are to relay most of these passes' work.
  QueryPasses(const Problem& problem, const gpu::DeviceInfo& device,
              const KeyGradientConfig& config, gpu::PlannedSchedule& key_tiles,
              gpu::WorkspaceLayout& workspace);

  void request(const Variant& variant, std::vector<gpu::KernelRequest>& requests);

  const gpu::PlannedSchedule& schedule() const { return schedule_; }
  bool relays() const { return relay_.units > 0; }

  QueryEnds bind(const Operands& operands, const RowOperands& rows) const;
  void launch_before(const QueryPassParams& params, gpu::Launches& launches) const;
  void launch_after(const QueryPassParams& params, gpu::Launches& launches) const;

 private:
  gpu::PlannedSchedule schedule_;
  schedule::Relay relay_;
  std::size_t sums_;
  std::size_t counts_;
  gpu::Kernel before_;
  gpu::Kernel after_;
};

}  // namespace foveate::hopper
