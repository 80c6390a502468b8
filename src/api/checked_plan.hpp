// A back end's plan, with the checks that stand between it and a caller's pointers.
#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <vector>

#include "problem/backend.hpp"
#include "problem/description.hpp"

namespace foveate {

class CheckedPlan {
 public:
  // Validates the description and plans it, which may compile kernels.
  CheckedPlan(const Description& description, Backends backends);

  const Description& description() const { return description_; }
  std::size_t workspace_bytes() const { return workspace_bytes_; }
  std::size_t step_schedule_bytes() const { return step_schedule_bytes_; }
  int splits() const { return plan_->splits(); }
  const std::string& summary() const { return summary_; }

  // Allocates nothing unless it throws.
  void run(const foveate_problem* problem, void* workspace, std::size_t workspace_size,
           void* stream) const;
  void fill_step_schedule(const foveate_problem* problem, void* stream) const;

 private:
  // A tensor that has elements, and so needs memory.
  struct Access {
    Operand operand;
    unsigned element_bytes;
    bool written;
  };

  // The checks that running and filling share. The problem's pointers are left in `buffers`.
  void admit(const foveate_problem* problem, Buffers& buffers) const;
  void check_data(const PerOperand<void*>& data) const;

  Description description_;
  std::unique_ptr<Plan> plan_;
  std::size_t workspace_bytes_;
  std::size_t step_schedule_bytes_;
  std::string summary_;
  std::vector<Access> accesses_;
};

}  // namespace foveate
