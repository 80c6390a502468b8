// Results shaped like the score matrix: the attention weights, or the bias's gradient summed over
// its broadcast axes. The sums stay in registers, so nothing is expanded and the bits repeat.
#pragma once

#include "kernels/portable/ds.cuh"
#include "kernels/portable/score_tile.cuh"

namespace foveate::portable {

constexpr bool kGradient = kConfig.pass == Pass::kBiasGradient;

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

extern "C" __global__ void __launch_bounds__(kShape.threads(), kShape.resident)
    foveate_portable_score_output(const __grid_constant__ ScoreOutputParams params) {
  follow_previous_kernel();
  Scores sums;
  sums.clear();
  each_item(params.common,
            schedule::ScoreTileScheduler(params.common.schedule, params.result.shape, blockIdx.x,
                                         gridDim.x),
            [&](const WorkItem& item) {
              if (item.task != schedule::Task::kCloseTile) return add_item(params, item, sums);
              store_tile(params.result, item, sums);
              sums.clear();
            });
}

}  // namespace foveate::portable
