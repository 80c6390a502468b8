// A problem's tensors as the Hopper kernels take them.
#pragma once

#include "gpu/steps/planned_schedule.hpp"
#include "kernels/hopper/config.hpp"
#include "kernels/hopper/params.hpp"

namespace foveate::hopper {

using gpu::Operands;

// Whether TMA can address the tensor, going by its strides.
bool suits_tma(const Problem& problem, Operand operand);

// Whether PagedBlocks can load the keys and values, in boxes of at least 16 rows.
bool suits_paged_tma(const Problem& problem);
// For PagedBlocks of `keys`.
TensorMap paged_map_of(const Operands& operands, Operand operand, int keys);

// Throws FOVEATE_UNSUPPORTED_LAYOUT for a tensor that the kernels can't reach in place.
void check_strides(const Problem& problem);

// The slabs of one head's QuerySums.
inline int slabs_a_head(const Problem& problem) {
  return ceil_div(problem.rows_q, QuerySums::kSlabRows) + (problem.packed ? problem.sequences : 0);
}

// The size of the problem's QuerySums.
inline i64 sum_floats(const Problem& problem) {
  const int slabs =
      gpu::checked_items(i64{slabs_a_head(problem)} * problem.batch_entries(), problem.heads);
  return i64{slabs} * QuerySums::kSlabRows * QuerySums::columns(problem.head_dim);
}

// For boxes of `box_rows` rows and one panel of columns.
TensorMap map_of(const Operands& operands, const Layout& layout, const void* data, int box_rows);
inline TensorMap map_of(const Operands& operands, Operand operand, int box_rows) {
  return map_of(operands, operands.problem.layouts[operand], operands.buffers.data[operand],
                box_rows);
}

inline TmaInputs tma_inputs(const Operands& operands, int queries, int keys) {
  return {map_of(operands, Operand::kQ, queries), map_of(operands, Operand::kK, keys),
          map_of(operands, Operand::kV, keys)};
}

// `q` may be a rotated copy.
inline CpAsyncInputs cp_async_inputs(const Operands& operands, const Layout& q_layout,
                                     const void* q) {
  return {gpu::in_bytes(q_layout, q), operands.bytes(Operand::kK), operands.bytes(Operand::kV),
          pages_of(operands.problem, operands.buffers)};
}

// `queries` is the number in one tile or block of the kernel.
inline CommonParams common_params(const Operands& operands, const Variant& variant,
                                  const schedule::Schedule& schedule, int queries) {
  const bool staged = variant.bias == Access::kStaged;
  return operands.common<CommonParams>(
      schedule, staged ? map_of(operands, Operand::kBias, queries) : TensorMap{});
}

}  // namespace foveate::hopper
