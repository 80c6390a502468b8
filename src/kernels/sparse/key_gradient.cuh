// Adds to the keys' sums from the factors that backward has handed over, on Hopper. Atomic
// additions bound it. So a CTA takes all the heads of a group, but only a piece of the columns, and
// the CTAs that run together take the same piece, whose sums then stay in L2.
#pragma once

#include "kernels/sparse/scatter.cuh"

namespace foveate::sparse {

constexpr int kPanelColumns = kPanelBytes / 2;
constexpr int kPanelsAPiece = kPieceColumns / kPanelColumns;
static_assert(kHeadDim % kPanelColumns == 0 && kValueDim % kPanelColumns == 0 &&
              kColumns == 4 * kStripeRows && !kConfig.separate_dv);

// `matrix` is 0 for Q and 1 for dO.
FOVEATE_DEVICE Tile<kRows, kPanelColumns> panel_of(int matrix, int in_piece) {
  return {static_cast<u32>(kConfig.control_bytes() +
                           (matrix * kPanelsAPiece + in_piece) * kRows * kPanelBytes)};
}

// One matrix's factors for a warp's 16 keys.
class HandedFactors {
 public:
  FOVEATE_DEVICE explicit HandedFactors(const u32* first) {
    FOVEATE_UNROLL
    for (int step = 0; step < kRows / 16; ++step) {
      words_[step] = ptx::load_global(first + 4 * (32 * step + ptx::lane()));
    }
  }

  FOVEATE_DEVICE void weigh(Fragment<kPanelColumns>& sums, Tile<kRows, kPanelColumns> heads,
                            bool add) const {
    const ptx::Descriptor b = descriptor_of(heads, 0);
    pin(sums);
    ptx::wgmma_begin();
    FOVEATE_UNROLL
    for (int step = 0; step < kRows / 16; ++step) {
      ptx::Wgmma<kElement, kPanelColumns>::from_registers<1>(
          sums.value, words_[step].word, b.at(16 * step * kPanelBytes), add || step > 0);
    }
    ptx::wgmma_commit();
    wait_for(sums);
  }

 private:
  ptx::Words words_[kRows / 16];
};

FOVEATE_DEVICE void add_piece(const Params& params, const HeadTile& tile, int first_column) {
  const rules::SparseOperands& operands = params.operands;
  const auto panels_below = [&](int dim) {
    return clamped((dim - first_column) / kPanelColumns, 0, int{kPanelsAPiece});
  };
  const int panels[2] = {panels_below(kHeadDim), panels_below(kValueDim)};
  FOVEATE_UNROLL
  for (int matrix = 0; matrix < 2; ++matrix) {
    rules::View view = matrix == 0 ? operands.q : operands.dout;
    view.data += 2 * first_column;
    for (int i = 0; i < panels[matrix]; ++i, view.data += kPanelBytes) {
      tile.hold(panel_of(matrix, i), view);
    }
  }
  const int end = ptx::uniform(tile.live_slots().end);
  await_tiles();

  FOVEATE_NO_UNROLL
  for (int block = ptx::warp() / 4 * kColumns; block < end; block += kWarps / 4 * kColumns) {
    const int slot = block + first_key();
    const HandedFactors ds(params.factors.square(tile.among_groups, slot, 0, 0));
    const HandedFactors weights(params.factors.square(tile.among_groups, slot, 1, 0));
    const auto rows = kernels::both([&](int half) {
      const rules::CacheSlot key = tile.locate(slot + kernels::thread_row(half), {0, end});
      const i64 first = row_of(operands, key, tile.kv_head) * params.sums.pitch + first_column;
      return FloatSums(params.sums, first + 2 * kernels::thread_column(), 0,
                       key.row != rules::kNoKey);
    });
    FOVEATE_NO_UNROLL
    for (int i = 0; i < panels[0]; ++i) {
      Fragment<kPanelColumns> terms{};
      ds.weigh(terms, panel_of(0, i), false);
      terms.each([&](float& x, Cell) { x *= operands.scale; });
      if (i < panels[1]) weights.weigh(terms, panel_of(1, i), true);
      FOVEATE_UNROLL
      for (int step = 0; step < 4; ++step) add_terms(rows, 4 * i + step, &terms.value[8 * step]);
    }
  }
  __syncthreads();
}

extern "C" __global__ void __launch_bounds__(kShape.threads(), kConfig.resident())
    foveate_sparse_key_gradient(const __grid_constant__ Params params) {
  const KeyFactorSlab& slab = params.factors;
  share_among_ctas(i64{slab.groups} * ceil_div(kHeadDim, kPieceColumns), [&](i64 index) {
    add_piece(params, HeadTile(params, slab.first + index % slab.groups),
              static_cast<int>(index / slab.groups) * kPieceColumns);
  });
}

}  // namespace foveate::sparse
