// The backward pass of sparse attention. A CTA goes over its list twice: first for each row's
// softmax and delta, and then for dS, which it adds to its own dQ and scatters to the keys' sums.
#pragma once

#include "kernels/sparse/scatter.cuh"
#include "kernels/sparse/weights.cuh"

namespace foveate::sparse {

FOVEATE_DEVICE Both<float> find_deltas(const Params& params, const HeadTile& tile,
                                       const RowSoftmax& softmax) {
  const rules::View& dlse = params.operands.dlse;
  const Both<Row> rows = tile.rows();
  return kernels::both([&](int half) {
    const kernels::Position at = rows[half].position;
    float delta = softmax.mean_dp(half);
    if (dlse.given() && softmax.has_weight(half))
      delta -= rules::float_at(dlse, at.batch, at.row, at.head);
    if (params.sink_terms.data != nullptr && rows[half].owned && is_writer()) {
      *params.sink_terms.at(at) = softmax.sink_weight(half) * delta;
    }
    return delta;
  });
}

FOVEATE_DEVICE void add_to_keys(const Params& params, const HeadTile& tile, const Block& block) {
  const KeyFactors ds(Exchange<0>::read_columns(first_key()));
  const KeyFactors weights(Exchange<1>::read_columns(first_key()));
  scatter<0, kHeadDim>(params, tile, block, [&](int step) {
    Fragment<16> terms = ds.sums_of(Tile(kQ), step);
    terms.each([&](float& x, Cell) { x *= params.operands.scale; });
    if constexpr (!kConfig.separate_dv) {
      // Without a branch, the two products overlap.
      constexpr int kLast = padded(kValueDim) / 16 - 1;
      const Fragment<16> of_values = weights.sums_of(Tile(kDout), lesser(step, int{kLast}));
      terms.each(
          [&](float& x, Cell cell) { x += step <= kLast ? of_values.value[cell.index] : 0; });
    }
    return terms;
  });
  if constexpr (kConfig.separate_dv) {
    scatter<1, kValueDim>(params, tile, block,
                          [&](int step) { return weights.sums_of(Tile(kDout), step); });
  }
}

FOVEATE_DEVICE void differentiate(const Params& params, const HeadTile& tile) {
  const rules::SparseOperands& operands = params.operands;
  tile.hold(kQ, operands.q);
  tile.hold(kDout, operands.dout);
  const Range slots = tile.live_slots();
  const RowSoftmax softmax(params, tile, slots, operands.scale);
  const Both<float> deltas = find_deltas(params, tile, softmax);
  const bool measuring = kConfig.fixed_point && params.sums.measuring;

  auto dq = portable::zero_slices<kHeadDim>();
  tile.each_block(slots, [&](const Block& block) {
    if (has_share()) {
      const Products products = products_of(block);
      Share ds = products.dp;
      ds.each([&](float& x, Cell cell) { x -= deltas[cell.half()]; });
      const Share weights = softmax.weights_of(
          block, products.dots,
          [&](Cell cell, float derivative) { ds.value[cell.index] *= derivative; });
      ds.each([&](float& x, Cell cell) { x *= weights.value[cell.index]; });
      Exchange<0>::write(ds);
      Exchange<1>::write(weights);
    }
    __syncthreads();
    add_to_keys(params, tile, block);
    if (!measuring) portable::add_weighted(dq, Exchange<0>::read(), block.keys());
  });

  if (measuring) return;
  const Both<Row> rows = tile.rows();
  const auto finish = kernels::both(
      [&](int half) { return kernels::Finish(rows[half], operands.scale, !slots.empty()); });
  portable::store_slice<kHeadDim>(params.dq, rows, dq[0], finish);
}

extern "C" __global__ void __launch_bounds__(kShape.threads(), kConfig.resident())
    foveate_sparse_backward(const __grid_constant__ Params params) {
  share_among_ctas(all_tiles(params),
                   [&](i64 index) { differentiate(params, HeadTile(params, index)); });
}

}  // namespace foveate::sparse
