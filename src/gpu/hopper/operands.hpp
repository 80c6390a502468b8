// A problem's tensors as the Hopper kernels take them.
#pragma once

#include "core/problem.hpp"
#include "kernels/hopper/params.hpp"

namespace foveate::hopper {

// Both throw FOVEATE_UNSUPPORTED_LAYOUT for a tensor that the copy engine can't address.
void check_strides(const Problem& problem);
void check_alignment(const Problem& problem, const Buffers& buffers);

// For boxes of `box_rows` rows and one panel of columns.
TensorMap tensor_map(const Problem& problem, const Buffers& buffers, Operand operand, int box_rows);

// Null for an absent operand.
template <class T>
Strided<T> strided(const Problem& problem, const Buffers& buffers, Operand operand) {
  const Layout& layout = problem.layouts[operand];
  return {static_cast<T*>(buffers.data[operand]), layout.batch, layout.head, layout.row};
}

}  // namespace foveate::hopper
