#include "core/checked_plan.hpp"

#include <cstdint>

#include "core/environment.hpp"
#include "core/error.hpp"
#include "core/operands.hpp"
#include "core/validate.hpp"

namespace foveate {
namespace {

// `alignment` is a power of two.
bool aligned(const void* pointer, unsigned alignment) {
  return (reinterpret_cast<std::uintptr_t>(pointer) & (alignment - 1)) == 0;
}

}  // namespace

CheckedPlan::CheckedPlan(const Description& description, Backends backends)
    : description_(description),
      plan_(make_plan(validate(description), backends)),
      workspace_bytes_(plan_->workspace_bytes()),
      summary_(plan_->summary()) {
  accesses_.reserve(kOperands);
  for (const OperandSpec& spec : kOperandSpecs) {
    const TensorDescription& tensor = description.tensors[spec.operand];
    if (!description.has(spec.operand) || tensor.empty()) continue;
    accesses_.push_back({spec.operand, static_cast<unsigned>(bytes_of(tensor.dtype)),
                         spec.written(description.direction)});
  }
  log_line("planned ", summary_);
}

void CheckedPlan::run(const foveate_problem* problem, void* workspace, std::size_t workspace_size,
                      void* stream) const {
  Buffers buffers{.data = {}, .workspace = workspace, .stream = stream};
  const Description given = describe(problem, buffers.data);
  if (given != description_) {
    fail(FOVEATE_INVALID_ARGUMENT,
         "the problem isn't the planned one: ", first_difference(given, description_));
  }
  check_data(buffers.data);
  check_workspace(workspace, workspace_size);
  if (stream != nullptr && description_.device_type == FOVEATE_DEVICE_CPU) {
    fail(FOVEATE_INVALID_ARGUMENT, "stream is ", stream, ", but it must be NULL on the CPU");
  }
  plan_->run(buffers);
}

void CheckedPlan::check_data(const PerOperand<void*>& data) const {
  for (const Access& access : accesses_) {
    const void* address = data[access.operand];
    if (address == nullptr) {
      fail(FOVEATE_INVALID_ARGUMENT, name_of(access.operand),
           " has elements, so its data must not be NULL");
    }
    if (!aligned(address, access.element_bytes)) {
      fail(FOVEATE_UNSUPPORTED_LAYOUT, name_of(access.operand), " is at address ", address,
           ", but it must be aligned to its elements' ", access.element_bytes, " bytes");
    }
    if (!access.written) continue;
    // Tensors may interleave, as slices of a packed gradient do, so only a shared first element
    // is a sure sign of overlap.
    for (const Access& other : accesses_) {
      if (&other != &access && data[other.operand] == address) {
        fail(FOVEATE_INVALID_ARGUMENT, name_of(access.operand), " is at the same address as ",
             name_of(other.operand), ", but it is written, so it needs memory of its own");
      }
    }
  }
}

void CheckedPlan::check_workspace(const void* workspace, std::size_t size) const {
  if (workspace_bytes_ == 0) return;
  if (size < workspace_bytes_) {
    fail(FOVEATE_INVALID_ARGUMENT, "workspace_size is ", size, ", but the plan needs ",
         workspace_bytes_, " bytes");
  }
  require_pointer(workspace, "workspace");
  if (!aligned(workspace, FOVEATE_WORKSPACE_ALIGNMENT)) {
    fail(FOVEATE_INVALID_ARGUMENT, "workspace is at address ", workspace,
         ", but it must be aligned to ", int{FOVEATE_WORKSPACE_ALIGNMENT}, " bytes");
  }
}

}  // namespace foveate
