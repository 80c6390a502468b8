// Each entry's share of the weights. One CTA takes all the heads of a list in turn, so its sums
// have a fixed order.
#pragma once

#include "kernels/sparse/weights.cuh"

namespace foveate::sparse {

FOVEATE_DEVICE void add_mass(const Params& params, const HeadTile& tile, float* mass) {
  const rules::SparseOperands& operands = params.operands;
  tile.hold(kQ, operands.q);
  const float scale =
      operands.scale * (tile.query.used() ? operands.key_scale(tile.query, tile.group) : 1);
  const int heads = operands.heads / operands.lists.count;
  const int block_size = operands.lists.block;
  const Range slots = tile.live_slots();
  const RowSoftmax softmax(params, tile, slots, scale);
  tile.each_block(slots, [&](const Block& block) {
    if (has_share()) Exchange<0>::write(softmax.weights_of(block, products_of(block).dots));
    __syncthreads();
    const auto column = static_cast<int>(threadIdx.x);
    if (column < kColumns) {
      float sum = 0;
      for (int row = 0; row < kRows; ++row) sum += Exchange<0>::at(row, column);
      Exchange<0>::at(0, column) = block.slot(column).row == rules::kNoKey ? 0 : sum;
    }
    __syncthreads();
    // The thread of an entry's first slot in the block takes the others too.
    const int slot = block.first_slot + column;
    if (column >= kColumns || slot >= slots.end || (column > 0 && slot % block_size != 0)) return;
    const int end = lesser(column + block_size - slot % block_size, int{kColumns});
    float sum = 0;
    for (int other = column; other < end; ++other) sum += Exchange<0>::at(0, other);
    mass[slot / block_size * operands.mass.dim_stride] += sum / static_cast<float>(heads);
  });
}

extern "C" __global__ void __launch_bounds__(kShape.threads(), kConfig.resident())
    foveate_sparse_mass(const __grid_constant__ Params params) {
  const rules::SparseOperands& operands = params.operands;
  const int lists = operands.lists.count;
  const int tiles = operands.groups / lists * tiles_a_group(params);
  share_among_ctas(operands.all_queries() * lists, [&](i64 index) {
    const PlacedQuery query(params, index / lists);
    float* mass =
        &rules::float_at(operands.mass, query.batch, query.row, static_cast<int>(index % lists));
    for (int place = static_cast<int>(threadIdx.x); place < operands.lists.keep;
         place += kShape.threads()) {
      mass[place * operands.mass.dim_stride] = query.faulty != 0 ? ptx::not_a_number() : 0;
    }
    FOVEATE_NO_UNROLL
    for (int i = 0; i < tiles; ++i) add_mass(params, HeadTile(params, index * tiles + i), mass);
  });
}

}  // namespace foveate::sparse
