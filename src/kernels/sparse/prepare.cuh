// Comes first where it is needed: lists the queries of a packed batch, and clears the keys' sums.
#pragma once

#include "kernels/common/teams.cuh"
#include "kernels/sparse/queries.cuh"

namespace foveate::sparse {

// Each CTA checks all the offsets by itself.
FOVEATE_DEVICE void list_queries(const Params& params, i64 first, i64 step) {
  using Team = kernels::CtaTeam<kSmallThreads>;
  const rules::Queries& queries = params.operands.queries;
  u32 falls = 0;
  for (int seq = Team::rank(); seq < queries.batch.all_sequences(); seq += Team::size()) {
    falls |= queries.batch.in_order(seq) ? 0 : 1;
  }
  const bool disordered = Team::either(falls) != 0;
  if (first == 0) *params.table.disordered = disordered ? 1 : 0;
  for (i64 index = first; index < params.operands.rows_q(); index += step) {
    const auto row = static_cast<int>(index);
    params.table.queries[row] =
        disordered ? queries.of(queries.batch.spoiled(), row) : queries.at(0, row);
  }
}

extern "C" __global__ void __launch_bounds__(kSmallThreads)
    foveate_sparse_prepare(const __grid_constant__ Params params) {
  const i64 first_of_cta = i64{blockIdx.x} * kSmallThreads;
  const i64 first = first_of_cta + threadIdx.x;
  const i64 step = i64{gridDim.x} * kSmallThreads;
  if (params.table.disordered != nullptr && first_of_cta <= params.operands.rows_q()) {
    list_queries(params, first, step);
  }
  const KeySums& sums = params.sums;
  const bool fixed_point = sums.bounds != nullptr;
  for (i64 i = first; i < sums.rows * sums.pitch / (fixed_point ? 2 : 4); i += step) {
    static_cast<ptx::Words*>(sums.data)[i] = {};
  }
  for (i64 i = first; fixed_point && i < 2 * sums.rows; i += step) sums.bounds[i] = 0;
}

}  // namespace foveate::sparse
