#include "api/checked_plan.hpp"

#include "api/planner.hpp"
#include "problem/environment.hpp"
#include "problem/error.hpp"
#include "problem/operands.hpp"
#include "problem/pointers.hpp"
#include "problem/validate.hpp"

namespace foveate {

CheckedPlan::CheckedPlan(const Description& description, Backends backends)
    : description_(description),
      plan_(make_plan(validate(description), backends)),
      workspace_bytes_(plan_->workspace_bytes()),
      step_schedule_bytes_(plan_->step_schedule_bytes()),
      summary_(plan_->summary()) {
  description.present.for_each([&](Operand operand) {
    const TensorDescription& tensor = description.tensor(operand);
    if (tensor.empty()) return;
    accesses_.push_back({operand, static_cast<unsigned>(bytes_of(tensor.dtype)),
                         spec_of(operand).written(description.direction, description.present)});
  });
  log_line("planned ", summary_);
}

void CheckedPlan::run(const foveate_problem* problem, void* workspace, std::size_t workspace_size,
                      void* stream) const {
  Buffers buffers{.data = {}, .workspace = workspace, .stream = stream};
  admit(problem, buffers);
  check_data(buffers.data);
  require_alignment(buffers.mask_summary, "mask_summary", FOVEATE_MASK_SUMMARY_ALIGNMENT);
  if (description_.dropout() != 0) {
    require_pointer(buffers.dropout_state, "with dropout, dropout_state");
    require_alignment(buffers.dropout_state, "dropout_state", sizeof(i64));
  }
  check_room("workspace", workspace, workspace_size, workspace_bytes_);
  plan_->run(buffers);
}

void CheckedPlan::fill_step_schedule(const foveate_problem* problem, void* stream) const {
  Buffers buffers{.data = {}, .stream = stream};
  admit(problem, buffers);
  if (description_.scheduled == 0) {
    fail(FOVEATE_INVALID_ARGUMENT, "scheduled is 0, but only a scheduled problem has a schedule");
  }
  for (const Access& access : accesses_) {
    if (spec_of(access.operand).typing != Typing::kInt32) continue;
    check_address(name_of(access.operand), buffers.data[access.operand], access.element_bytes);
  }
  plan_->fill_step_schedule(buffers);
}

void CheckedPlan::admit(const foveate_problem* problem, Buffers& buffers) const {
  Description given = describe(problem, buffers);
  // A plan for an unaligned cache serves any, and the others check the address themselves.
  given.cache_starts_unaligned = description_.cache_starts_unaligned;
  if (given != description_) {
    fail(FOVEATE_INVALID_ARGUMENT,
         "the problem isn't the planned one: ", first_difference(given, description_));
  }
  if (description_.scheduled == 0 && buffers.step_schedule != nullptr) {
    fail(FOVEATE_INVALID_ARGUMENT, "step_schedule is given, but scheduled is 0");
  }
  check_room("step_schedule", buffers.step_schedule, buffers.step_schedule_size,
             step_schedule_bytes_);
  check_stream(description_.device_type, buffers.stream);
}

void CheckedPlan::check_data(const PerOperand<void*>& data) const {
  for (const Access& access : accesses_) {
    const void* address = data[access.operand];
    check_address(name_of(access.operand), address, access.element_bytes);
    if (!access.written) continue;
    for (const Access& other : accesses_) {
      if (&other != &access && data[other.operand] == address) {
        fail_for_shared_address(name_of(access.operand), name_of(other.operand));
      }
    }
  }
}

}  // namespace foveate
