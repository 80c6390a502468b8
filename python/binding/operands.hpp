// Fills the tensor fields of a problem from a dict.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <string_view>
#include <utility>

#include "flex.hpp"
#include "problem/operands.hpp"
#include "status.hpp"
#include "tensors.hpp"

namespace foveate::python {

// The length of the int32 tensor that holds this mask's summary.
inline std::size_t summary_words(const foveate_tensor* mask) {
  std::size_t bytes = 0;
  check(foveate_mask_summary_size(mask, &bytes));
  return ceil_div(bytes, sizeof(std::int32_t));
}

inline const OperandSpec& spec_named(std::string_view name) {
  // With their lengths known, most names are passed over unread.
  static constexpr auto kNames = [] {
    std::array<std::string_view, kOperands> names;
    std::ranges::transform(kOperandSpecs, names.begin(), &OperandSpec::name);
    return names;
  }();
  const auto* const found = std::ranges::find(kNames, name);
  if (found == kNames.end()) throw value_error("no operand is named ", name);
  return kOperandSpecs[found - kNames.begin()];
}

// The library takes a bare address for these, so it can't check their size.
inline void require_vector(const char* name, const foveate_tensor& tensor, foveate_dtype dtype,
                           std::size_t size, const char* expected) {
  if (tensor.dtype == dtype && tensor.rank == 1 && (size <= 1 || tensor.strides[0] == 1) &&
      static_cast<std::size_t>(tensor.shape[0]) == size) {
    return;
  }
  throw value_error(name, " has the wrong shape, strides or dtype; expected ", expected);
}

// On the CPU, PyTorch's allocator aligns less than the library needs, so a schedule starts at the
// first aligned byte of its tensor.
inline void set_step_schedule(const foveate_tensor& buffer, foveate_problem& problem) {
  std::size_t size = buffer.rank == 1 ? buffer.shape[0] : 0;
  require_vector("schedule", buffer, FOVEATE_INT8, size, "what foveate.schedule made");
  void* start = buffer.data;
  problem.scheduled = 1;
  problem.step_schedule = std::align(FOVEATE_WORKSPACE_ALIGNMENT, 0, start, size);
  problem.step_schedule_size = problem.step_schedule == nullptr ? 0 : size;
}

// A table that broadcasts over the batch may leave out its first axes.
inline void complete_rank(const OperandSpec& spec, foveate_tensor& table) {
  using enum Operand;
  const Operand which = spec.operand;
  if (which != kQScale && which != kKScale && which != kVScale && which != kAlibiSlopes) return;
  for (; table.rank < 2; ++table.rank) {
    table.shape[1] = std::exchange(table.shape[0], 1);
    table.strides[1] = std::exchange(table.strides[0], 0);
  }
}

// For a forward pass whose tensors are (batch, heads, length, dim).
inline void put_lengths_first(PerOperand<foveate_tensor>& descriptions) {
  for (const Operand operand : {Operand::kQ, Operand::kK, Operand::kV, Operand::kOut}) {
    foveate_tensor& tensor = descriptions[operand];
    std::swap(tensor.shape[1], tensor.shape[2]);
    std::swap(tensor.strides[1], tensor.strides[2]);
  }
}

// `tensors` maps the names of the problem's fields to tensors on one device, and `flex` to a Flex.
// The problem comes to point into `descriptions`.
inline void set_operands(const nb::dict& tensors, PerOperand<foveate_tensor>& descriptions,
                         foveate_problem& problem) {
  Describer describe;
  std::optional<foveate_tensor> summary;
  for (const auto [key, tensor] : tensors) {
    const char* name = nb::cast<const char*>(key);
    if (name == std::string_view("flex")) {
      problem.flex = nb::cast<const Flex&>(tensor).get();
      continue;
    }
    const foveate_tensor description = describe(name, tensor);
    if (name == std::string_view("mask_summary")) {
      summary = description;
    } else if (name == std::string_view("dropout_state")) {
      require_vector(name, description, FOVEATE_INT64, 2, "two contiguous int64");
      problem.dropout_state = static_cast<const std::int64_t*>(description.data);
    } else if (name == std::string_view("step_schedule")) {
      set_step_schedule(description, problem);
    } else {
      const OperandSpec& spec = spec_named(name);
      descriptions[spec.operand] = description;
      complete_rank(spec, descriptions[spec.operand]);
      problem.*spec.field = &descriptions[spec.operand];
    }
  }
  if (summary) {
    require_vector("mask_summary", *summary, FOVEATE_INT32, summary_words(problem.mask),
                   "the summary of this mask");
    problem.mask_summary = summary->data;
  }
}

}  // namespace foveate::python
