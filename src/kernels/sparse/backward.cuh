// The backward pass of sparse attention. A CTA goes over its list twice: first for each row's
// softmax and delta, and then for dS, which it adds to its own dQ. It scatters dK and dV to the
// keys' sums, or hands their factors over to key_gradient.cuh.
#pragma once

#include "kernels/sparse/scatter.cuh"
#include "kernels/sparse/weights.cuh"
#ifdef FOVEATE_SPARSE_HANDS_OVER
#include "kernels/sparse/hand_over.cuh"
#endif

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

// Leaves dS and the weights in the exchanges, and ends with a barrier.
template <class ProductsOf>
FOVEATE_DEVICE void post_factors(const RowSoftmax& softmax, const Both<float>& deltas,
                                 const Block& block, ProductsOf products_of) {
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
}

// A template, so that only a kernel that hands over looks for hand_over.cuh's names.
template <class AnyTile, class Kept>
FOVEATE_DEVICE void differentiate(const Params& params, const AnyTile& tile, Kept kept) {
  const rules::SparseOperands& operands = params.operands;
  tile.hold(kQ, operands.q);
  tile.hold(kDout, operands.dout);
  const Range slots = tile.live_slots();
  const RowSoftmax softmax(
      params, tile, slots, operands.scale,
      [&](const Block& block, const Products& products) { kept.keep(block, products); });
  const Both<float> deltas = find_deltas(params, tile, softmax);
  const bool measuring = kConfig.fixed_point && params.sums.measuring;

  auto dq = portable::zero_slices<kHeadDim>();
  kept.rewind(slots);
  tile.each_block(slots, [&](const Block& block) {
    post_factors(softmax, deltas, block, [&](const Block& one) { return kept.take(one, slots); });
    if constexpr (kConfig.hands_over) {
      hand_over(params, tile, block, dq[0]);
    } else {
      add_to_keys(params, tile, block);
      if (!measuring) portable::add_weighted(dq, Exchange<0>::read(), block.keys());
    }
  });

  if (measuring) return;
  const Both<Row> rows = tile.rows();
  const auto finish = kernels::both(
      [&](int half) { return kernels::Finish(rows[half], operands.scale, !slots.empty()); });
  portable::store_slice<kHeadDim>(params.dq, rows, dq[0], finish);
}

#ifndef FOVEATE_SPARSE_HANDS_OVER
// The second time round, the products are found again.
struct KeptProducts {
  FOVEATE_DEVICE explicit KeptProducts(const Params& /*params*/) {}
  FOVEATE_DEVICE static void keep(const Block& /*block*/, const Products& /*products*/) {}
  FOVEATE_DEVICE static void rewind(Range /*slots*/) {}
  FOVEATE_DEVICE static Products take(const Block& block, Range /*slots*/) {
    return products_of(block);
  }
};
#endif

extern "C" __global__ void __launch_bounds__(kShape.threads(), kConfig.resident())
    foveate_sparse_backward(const __grid_constant__ Params params) {
  const i64 first = params.factors.first * tiles_a_group(params);
  const i64 tiles =
      kConfig.hands_over ? i64{params.factors.groups} * tiles_a_group(params) : all_tiles(params);
  share_among_ctas(tiles, [&](i64 index) {
    differentiate(params, HeadTile(params, first + index), KeptProducts(params));
  });
}

}  // namespace foveate::sparse
