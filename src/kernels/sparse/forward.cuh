// The forward pass of sparse attention. The slices share out a block's scores. Then each takes the
// softmax of them all, and sums its own columns of the values.
#pragma once

#include "kernels/fragment/carry.cuh"
#include "kernels/fragment/row_end.cuh"
#include "kernels/sparse/weights.cuh"

namespace foveate::sparse {

using Out = portable::Slice<kValueDim>;

FOVEATE_DEVICE Range part_of(Range slots, int part, int parts) {
  const int each = ceil_div(ceil_div(slots.end, int{kColumns}), parts) * kColumns;
  return slots.meet({part * each, (part + 1) * each});
}

FOVEATE_DEVICE void finish(const Params& params, const HeadTile& tile, int part_index,
                           const portable::Softmax& softmax, const Out& out) {
  const rules::SparseOperands& operands = params.operands;
  const Parts& parts = params.parts;
  const kernels::Units units(1);
  const Both<Row> rows = tile.rows();
  const Both<kernels::Finish> finish = kernels::both([&](int half) {
    const Row& row = rows[half];
    const auto total = softmax.total<kElement>(half, units);
    kernels::Finish last(row, 1, total.state.sum != 0);
    if (parts.count == 1 && row.owned) {
      last = kernels::end_row(params.results, row, total.state, units, is_writer());
    }
    last.factor *= total.correction;
    if (row.used) last.factor *= operands.value_scale(tile.query, tile.group);
    if (parts.count > 1 && row.owned) {
      const int in_tile = first_row() + kernels::thread_row(half);
      if (is_writer()) parts.results.state(part_index, in_tile) = total.state;
      portable::store_floats<kValueDim>(parts.results.row_of(part_index, in_tile), out, half, last);
    }
    return last;
  });
  if (parts.count == 1) portable::store_slice<kValueDim>(params.results.out, rows, out, finish);
}

FOVEATE_DEVICE void attend(const Params& params, i64 index) {
  const int parts = params.parts.count;
  const HeadTile tile(params, index / parts);
  const rules::SparseOperands& operands = params.operands;
  const kernels::Units units(1);
  tile.hold(kQ, operands.q);
  const float scale =
      operands.scale * (tile.query.used() ? operands.key_scale(tile.query, tile.group) : 1);
  portable::Softmax softmax;
  softmax.begin();
  Striped<Out> out = portable::zero_slices<kValueDim>();
  kernels::Carry<portable::kShape.slice_of(kValueDim)> carry;
  bool carried = false;

  tile.each_block(part_of(tile.live_slots(), static_cast<int>(index % parts), parts),
                  [&](const Block& block) {
                    constexpr u32 kBlocksARun = kernels::keys_a_run(kElement) / kColumns;
                    if (kConfig.long_lists && block.count > 0 && block.count % kBlocksARun == 0) {
                      if (carried) carry.add_to(out[0], softmax, units);
                      carry.keep(out[0], softmax);
                      out[0].clear();
                      carried = true;
                    }
                    if (has_share())
                      Exchange<0>::write(logits_of(params, block, products_of(block).dots, scale));
                    __syncthreads();
                    auto weights = Exchange<0>::read();
                    softmax.absorb(weights[0], units);
                    if (ptx::any_lane(softmax.shrink(0) != 1 || softmax.shrink(1) != 1)) {
                      out[0].each([&](float& x, Cell cell) { x *= softmax.shrink(cell.half()); });
                    }
                    portable::add_weighted(out, weights, block.values());
                  });

  if (kConfig.long_lists && carried) carry.add_to(out[0], softmax, units);
  finish(params, tile, static_cast<int>(index), softmax, out[0]);
}

extern "C" __global__ void __launch_bounds__(kShape.threads(), kConfig.resident())
    foveate_sparse_forward(const __grid_constant__ Params params) {
  share_among_ctas(all_tiles(params) * params.parts.count,
                   [&](i64 index) { attend(params, index); });
}

}  // namespace foveate::sparse
