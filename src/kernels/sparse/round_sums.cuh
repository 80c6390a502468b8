// Ends a backward pass: turns the keys' sums into dK and dV, a warp for each row. Expects
// `constexpr Element kElement`.
#pragma once

#include "kernels/sparse/queries.cuh"

namespace foveate::sparse {

FOVEATE_DEVICE float sum_at(const KeySums& sums, i64 row, int matrix, int column) {
  const i64 at = row * sums.pitch + matrix * sums.first_of_dv + KeySums::place_of(column);
  if (sums.bounds == nullptr) return static_cast<const float*>(sums.data)[at];
  const u32 bound = sums.bounds[2 * row + matrix];
  if (KeySums::is_spoiled(bound)) return ptx::not_a_number();
  return times_power_of_two(static_cast<float>(static_cast<const i64*>(sums.data)[at]),
                            -sums.shift_for(bound));
}

extern "C" __global__ void __launch_bounds__(kSmallThreads)
    foveate_sparse_round_sums(const __grid_constant__ Params params) {
  const rules::SparseOperands& operands = params.operands;
  const bool disordered = params.table.disordered != nullptr && *params.table.disordered != 0;
  share_among_warps(params.sums.rows, [&](i64 index) {
    const auto head = static_cast<int>(index % operands.kv_heads);
    const auto row = static_cast<int>(index / operands.kv_heads % operands.rows_k());
    const auto batch = static_cast<int>(index / operands.kv_heads / operands.rows_k());
    const bool faulty =
        disordered || operands.queries.sequence_at(Side::kKey, batch, row).faulty != 0;
    const auto store = [&](const rules::View& view, int matrix, int dim) {
      char* to = view.row_at(batch, row, head);
      for (int column = ptx::lane(); column < dim; column += 32) {
        store_element<kElement>(
            to + column * view.column_bytes(),
            faulty ? ptx::not_a_number() : sum_at(params.sums, index, matrix, column));
      }
    };
    store(operands.dk, 0, operands.head_dim);
    if (params.sums.first_of_dv != 0) store(operands.dv, 1, operands.value_dim);
  });
}

}  // namespace foveate::sparse
