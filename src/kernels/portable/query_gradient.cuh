// dQ, and the row statistics that the other gradients need. A CTA holds a tile of Q and dO and
// streams keys and values past it.
#pragma once

#include "kernels/portable/ds.cuh"
#include "kernels/portable/row_lse_delta.cuh"

namespace foveate::portable {

FOVEATE_DEVICE void find_query_gradient(const QueryGradientParams& params, const WorkItem& item) {
  const CommonParams& common = params.common;
  const auto q = held_heads(common, item);
  const auto dout = held_values(common, item);
  const auto lse_delta =
      striped([&](int stripe) { return find_lse_delta(params, rows_of(common, item, stripe)); });
  const Striped<Logits> logits = logits_for(common, item);
  auto dq = zero_slices<kVariant.head_dim>();

  each_block(common, item, [&](const Block& block, const Stage& stage) {
    Striped<Scores> weights = dots_of(q, stage.heads());
    const Striped<Scores> ds = ds_of(
        common, item, block, logits, weights, [&] { return dots_of(dout, stage.values()); },
        [&](int stripe) -> const auto& { return lse_delta[stripe]; });
    add_weighted(dq, ds, stage.heads());
  });

  each_stripe([&](int stripe) {
    const Both<Row> rows = rows_of(common, item, stripe);
    publish(params.statistics, rows, lse_delta[stripe]);
    store_slice<kVariant.head_dim>(params.dq, rows, dq[stripe], scaling(rows, common.scores.scale));
  });
}

extern "C" __global__ void __launch_bounds__(kShape.threads(), kShape.resident)
    foveate_portable_query_gradient(
        const __grid_constant__ kernels::Launched<QueryGradientParams> params) {
  follow_previous_kernel();
  each_tile(params.common, [&](const WorkItem& item) { find_query_gradient(params, item); });
}

}  // namespace foveate::portable
