// The gradient of an indexer's scores. Its lists hold the keys that gave the scores.
#pragma once

#include "kernels/sparse/scatter.cuh"

namespace foveate::sparse {

FOVEATE_DEVICE void differentiate(const Params& params, const HeadTile& tile) {
  const rules::SparseOperands& operands = params.operands;
  const auto of_head = [&](const rules::View& view, const Row& row) -> float& {
    return rules::float_at(view, tile.query.batch, tile.query.row, row.position.head);
  };
  tile.hold(kQ, operands.q);
  const Both<Row> rows = tile.rows();
  const Both<float> weights = kernels::both([&](int half) {
    return !rows[half].used   ? 0.0F
           : kConfig.weighted ? of_head(operands.weights, rows[half])
                              : 1.0F;
  });
  const bool measuring = kConfig.fixed_point && params.sums.measuring;

  auto dq = portable::zero_slices<kHeadDim>();
  float own_dweights[2] = {};
  tile.each_block(tile.live_slots(), [&](const Block& block) {
    if (has_share()) {
      Share ds{};
      if constexpr (kConfig.weighted) ds = Block::dots(Tile(kQ), block.keys());
      ds.each([&](float& x, Cell cell) {
        const int slot =
            block.first_slot + share_column() + kernels::thread_column() + cell.column();
        const float dscore = block.hides(cell) ? 0
                                               : rules::float_at(operands.dscores, tile.query.batch,
                                                                 tile.query.row, tile.group, slot);
        own_dweights[cell.half()] += dscore * rules::rectified(x);
        x = kConfig.weighted && x <= 0 ? 0 : dscore * weights[cell.half()];
      });
      Exchange<0>::write(ds);
    }
    __syncthreads();
    const KeyFactors ds(Exchange<0>::read_columns(first_key()));
    scatter<0, kHeadDim>(params, tile, block, [&](int step) { return ds.sums_of(Tile(kQ), step); });
    if (!measuring) portable::add_weighted(dq, Exchange<0>::read(), block.keys());
  });

  if (measuring) return;
  const Both<kernels::Finish> finish = kernels::scaling(rows, 1);
  portable::store_slice<kHeadDim>(params.dq, rows, dq[0], finish);
  if constexpr (kConfig.weighted) {
    const Both<float> dweights = Exchange<0>::totals(own_dweights);
    FOVEATE_UNROLL
    for (int half = 0; half < 2; ++half) {
      if (!rows[half].owned || !is_writer()) continue;
      of_head(operands.dweights, rows[half]) = finish[half].scaled(dweights[half]);
    }
  }
}

extern "C" __global__ void __launch_bounds__(kShape.threads(), kConfig.resident())
    foveate_sparse_score_gradient(const __grid_constant__ Params params) {
  share_among_ctas(all_tiles(params),
                   [&](i64 index) { differentiate(params, HeadTile(params, index)); });
}

}  // namespace foveate::sparse
