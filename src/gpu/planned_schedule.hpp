// The host's side of scheduling: a kernel's policy and grid, and the launches of one run.
#pragma once

#include <cstddef>
#include <initializer_list>
#include <string>

#include "gpu/device.hpp"
#include "schedule/scheduler.hpp"

namespace foveate::gpu {

// Hands out aligned pieces of a plan's workspace.
class WorkspaceLayout {
 public:
  // Returns the piece's offset.
  std::size_t reserve(std::size_t bytes);
  std::size_t bytes() const { return bytes_; }

 private:
  std::size_t bytes_ = 0;
};

class PlannedSchedule {
 public:
  // For a kernel that holds `rows` of `side` and streams blocks of `columns`.
  PlannedSchedule(const Problem& problem, const DeviceInfo& device, Side side, int rows,
                  int columns, WorkspaceLayout& workspace);

  // 0 when there is nothing to write.
  unsigned blocks() const { return blocks_; }
  bool needs_table() const { return needs_table_; }
  schedule::Schedule bind(const rules::Batch& batch, void* workspace) const;
  std::string summary() const;

 private:
  schedule::Tiling tiling_;
  schedule::Policy policy_;
  unsigned blocks_;
  bool needs_table_;
  std::size_t table_offset_ = 0;
};

// The kernel that fills in schedule tables.
KernelRequest prepare_request(const std::string& target, Kernel& result);

// The launches of one run. Each starts under the end of the one before.
class Launches {
 public:
  explicit Launches(void* stream) : stream_(stream) {}

  // Fills in the tables of those schedules that have one.
  void prepare(const Kernel& kernel, std::initializer_list<schedule::Schedule> schedules);
  void add(const Kernel& kernel, unsigned blocks, const void* params);

 private:
  void* stream_;
  Start start_ = Start::kAfterPrevious;
};

}  // namespace foveate::gpu
