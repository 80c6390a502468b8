// Joins the results over the parts of each list, a warp for each head of each query. Expects
// `constexpr Element kElement`.
#pragma once

#include "kernels/fragment/row_end.cuh"
#include "kernels/sparse/queries.cuh"

namespace foveate::sparse {

extern "C" __global__ void __launch_bounds__(kSmallThreads)
    foveate_sparse_combine(const __grid_constant__ Params params) {
  const rules::SparseOperands& operands = params.operands;
  const Parts& parts = params.parts;
  share_among_warps(operands.all_queries() * operands.heads, [&](i64 index) {
    const PlacedQuery query(params, index / operands.heads);
    const auto group = static_cast<int>(index % operands.heads) / operands.members();
    const auto member = static_cast<int>(index % operands.members());
    const kernels::Row row = query.head_row(group, operands.members(), member);
    const kernels::SplitResults& results = parts.results;
    const int tiles = ceil_div(operands.members(), results.rows);
    const auto first_part = static_cast<int>(
        (index / operands.members() * tiles + member / results.rows) * parts.count);
    // Lane n speaks for part n.
    const rules::SoftmaxState own =
        ptx::lane() < parts.count ? results.state(first_part + ptx::lane(), member % results.rows)
                                  : rules::SoftmaxState{-ptx::infinity(), 0};
    rules::SoftmaxState all = own;
    for (int step = 1; step < 32; step *= 2) all.top = fmaxf(all.top, ptx::exchange(all.top, step));
    const float share =
        own.top == all.top ? 1 : kernels::natural_exp((own.top - all.top) * parts.unit);
    all.sum = own.sum * share;
    for (int step = 1; step < 32; step *= 2) all.sum += ptx::exchange(all.sum, step);
    // A part that met a missing page has NaN for its values, and may have no other sign of it.
    const float first_value = results.row_of(first_part, member % results.rows)[0];
    if (all.sum == 0 && first_value != 0) all.sum = ptx::not_a_number();
    const kernels::Finish finish =
        kernels::end_row(params.results, row, all, kernels::Units(parts.unit), ptx::lane() == 0);

    char* out = operands.out.row_at(query.batch, query.row, row.position.head);
    for (int first = 0; first < operands.value_dim; first += 32) {
      const int column = lesser(first + ptx::lane(), operands.value_dim - 1);
      float sum = 0;
      for (int part = 0; part < parts.count; ++part) {
        sum = fmaf(ptx::from_lane(share, part),
                   results.row_of(first_part + part, member % results.rows)[column], sum);
      }
      if (column != first + ptx::lane()) continue;
      store_element<kElement>(out + column * operands.out.column_bytes(), finish.scaled(sum));
    }
  });
}

}  // namespace foveate::sparse
