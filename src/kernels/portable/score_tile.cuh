// Writes a tile of a result that is shaped like the score matrix.
#pragma once

#include "kernels/portable/stream.cuh"

namespace foveate::portable {

static_assert(kStripes == 1 && kShape.slices == 1);

// Sums in shared memory over whichever axes of the tile the result lacks, and writes it. Each
// warp passes its stripe through the first stage in turn.
FOVEATE_DEVICE void store_tile(const ScoreResult& result, const WorkItem& tile, Scores& sums) {
  using Stripe = float[kStripeRows][kColumns];
  static_assert(sizeof(Stripe) <= kConfig.stage_bytes() && kShape.threads() >= kColumns);
  const schedule::ResultShape& shape = result.shape;
  const auto store = [&](int row, int column, float x) {
    const int query = tile.row + row;
    const int key = tile.columns.begin + column;
    if (query >= shape.queries || key >= shape.keys) return;
    if (tile.sequence.faulty != 0) x = ptx::not_a_number();
    if (kElement == Element::kFloat32 ||
        (kConfig.pass != Pass::kWeights && (kVariant.bias_fp32 || result.in_parts))) {
      *result.view.at<float>(tile.sequence.index, tile.head, query, key) = x;
    } else {
      *result.view.at<u16>(tile.sequence.index, tile.head, query, key) =
          static_cast<u16>(ptx::pack<kElement>(x, 0));
    }
  };
  const auto each_cell = [&](auto visit) {
    sums.each([&](float& x, Cell cell) {
      visit(kernels::thread_row(cell.half()), kernels::thread_column() + cell.column(), x);
    });
  };

  if (shape.keys == 1) {  // then only the first column is written
    float across[2] = {};
    sums.each([&](float& x, Cell cell) { across[cell.half()] += x; });
    const auto whole = kernels::both([&](int half) { return kernels::quad_sum(across[half]); });
    sums.each([&](float& x, Cell cell) { x = whole[cell.half()]; });
  }
  if (shape.queries > 1) {
    return each_cell([&](int row, int column, float x) { store(stripe_row(0) + row, column, x); });
  }
  Stripe& stripe = shared_at<Stripe>(Stage(0).start);
  const int column = static_cast<int>(threadIdx.x);
  float down = 0;
  FOVEATE_NO_UNROLL
  for (int warp = 0; warp < kShape.warps; ++warp) {
    if (warp == warp_index()) each_cell([&](int row, int at, float x) { stripe[row][at] = x; });
    __syncthreads();
    float run = 0;
    for (int row = 0; row < kStripeRows && column < kColumns; ++row) run += stripe[row][column];
    down += run;
    __syncthreads();
  }
  if (column < kColumns) store(0, column, down);
}

}  // namespace foveate::portable
