// Results shaped like the score matrix: the attention weights, or the bias's gradient summed over
// its broadcast axes. The sums stay in registers, so nothing is expanded and the bits repeat.
#pragma once

#include "kernels/portable/ds.cuh"

namespace foveate::portable {

constexpr bool kGradient = kConfig.pass == Pass::kBiasGradient;
static_assert(kStripes == 1 && kShape.slices == 1);

FOVEATE_DEVICE void add_item(const ScoreOutputParams& params, const WorkItem& item, Scores& sums) {
  const CommonParams& common = params.common;
  const Both<Row> rows = rows_of(common, item, 0);
  const Striped<Logits> logits = logits_for(common, item);
  kernels::RowLseDelta lse_delta{};
  lse_delta.read<kGradient>(params.normalizers, params.delta, rows);
  const auto add = [&](Scores& cells) {
    cells.each(
        [&](float& x, Cell cell) { sums.value[cell.index] += rows[cell.half()].used ? x : 0; });
  };

  const auto lse_delta_of = [&](int) -> const auto& { return lse_delta; };
  const auto q = held_heads(common, item);
  if constexpr (kGradient) {
    const auto dout = held_values(common, item);
    each_block(common, item, [&](const Block& block, const Stage& stage) {
      Striped<Scores> weights = dots_of(q, stage.heads());
      const auto find_dp = [&] { return dots_of(dout, stage.values()); };
      add(ds_of(common, item, block, logits, weights, find_dp, lse_delta_of)[0]);
    });
  } else {
    each_block(common, item, [&](const Block& block, const Stage& stage) {
      Striped<Scores> weights = dots_of(q, stage.heads());
      logits[0].apply(weights[0], StripeBlock{block, common, item, 0});
      find_exponents(weights, logits[0].units(), lse_delta_of);
      const auto survivors = logits[0].survivors<kColumns>(block.column);
      weights[0].each(
          [&](float& x, Cell cell) { x = survivors.has(cell) ? ptx::exp2(x) : -ptx::exp2(x); });
      add(weights[0]);
    });
  }
}

// Sums in shared memory over whichever axes of the tile the result lacks, and writes it. Each
// warp passes its stripe through the first stage in turn.
FOVEATE_DEVICE void store_tile(const ScoreOutputParams& params, const WorkItem& tile,
                               Scores& sums) {
  using Stripe = float[kStripeRows][kColumns];
  static_assert(sizeof(Stripe) <= kConfig.stage_bytes() && kShape.threads() >= kColumns);
  const schedule::ResultShape& shape = params.shape;
  const auto store = [&](int row, int column, float x) {
    const int query = tile.row + row;
    const int key = tile.columns.begin + column;
    if (query >= shape.queries || key >= shape.keys) return;
    if (tile.sequence.faulty != 0) x = ptx::not_a_number();
    if (kElement == Element::kFloat32 || (kGradient && (kVariant.bias_fp32 || params.in_parts))) {
      *params.result.at<float>(tile.sequence.index, tile.head, query, key) = x;
    } else {
      *params.result.at<u16>(tile.sequence.index, tile.head, query, key) =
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

extern "C" __global__ void __launch_bounds__(kShape.threads(), kShape.resident)
    foveate_portable_score_output(const __grid_constant__ ScoreOutputParams params) {
  follow_previous_kernel();
  Scores sums;
  sums.clear();
  each_item(
      params.common,
      schedule::ScoreTileScheduler(params.common.schedule, params.shape, blockIdx.x, gridDim.x),
      [&](const WorkItem& item) {
        if (item.task != schedule::Task::kCloseTile) return add_item(params, item, sums);
        store_tile(params, item, sums);
        sums.clear();
      });
}

}  // namespace foveate::portable
