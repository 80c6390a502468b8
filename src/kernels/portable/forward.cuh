// The forward pass. A CTA holds a tile of queries and streams keys and values past it.
#pragma once

#include "kernels/common/split_table.cuh"
#include "kernels/fragment/carry.cuh"
#include "kernels/fragment/row_end.cuh"
#include "kernels/portable/arithmetic.cuh"
#include "schedule/stream_k.hpp"

namespace foveate::portable {

using Out = Slice<kVariant.value_dim>;

// Writes a stripe's results, or its part of them.
FOVEATE_DEVICE void finish_stripe(const ForwardParams& params, const WorkItem& item, int stripe,
                                  const Logits& logits, const Softmax& softmax, const Out& out) {
  const Both<Row> rows = rows_of(params.common, item, stripe);
  const bool whole = !kConfig.packs_and_splits || item.splits == 1;
  const bool writer = kernels::thread_column() == 0 && warp_slice() == 0;
  const Both<Finish> finish = kernels::both([&](int half) {
    const Row& row = rows[half];
    const auto total = softmax.total<kElement>(half, logits.units());
    Finish last = whole ? kernels::end_row(params.results, row, total.state, logits.units(), writer)
                        : Finish(row, 1, total.state.sum != 0);
    if (kVariant.max_scores && whole && writer) {
      kernels::write_max_score(params.results, row, total.state, logits.units());
    }
    last.factor *= total.correction * logits.survivor_scale();
    if (kVariant.fp8 && row.used && params.value_scale.given()) {
      last.factor *= *params.value_scale.at<float>(item.sequence.index, row.position.head);
    }
    if (!whole && row.owned) {
      const int row_in_tile = stripe_row(stripe) + kernels::thread_row(half);
      if (writer) params.split_results.state(item.split_result, row_in_tile) = total.state;
      store_floats<kVariant.value_dim>(params.split_results.row_of(item.split_result, row_in_tile),
                                       out, half, last);
    }
    return last;
  });
  if (!whole) return;
  store_slice<kVariant.value_dim>(params.results.out, rows, out, finish);
  if constexpr (!kVariant.fp8) store_slice_residuals(params.results.residuals, rows, out, finish);
}

// Whether the rows' sums start afresh with this block, which comes after those with later keys.
FOVEATE_DEVICE bool starts_run(const CommonParams& params, const WorkItem& item,
                               const Block& block) {
  const int end = block.column + kColumns;
  return static_cast<u32>(end) % kernels::keys_a_run(kElement) == 0 && end < item.columns.end &&
         kernels::has_runs(params.schedule.tiling.band, kElement);
}

FOVEATE_DEVICE void attend(const ForwardParams& params, const WorkItem& item) {
  const CommonParams& common = params.common;
  const auto q = held_heads(common, item, params.q_rope);
  const Striped<Logits> logits = logits_for(common, item);
  Striped<Softmax> softmax;
  each_stripe([&](int stripe) { softmax[stripe].begin(); });
  Striped<Out> out = zero_slices<kVariant.value_dim>();
  Striped<kernels::Carry<kShape.slice_of(kVariant.value_dim)>> carry;
  bool carried = false;
  const auto add_carried = [&](int stripe) {
    if (carried) carry[stripe].add_to(out[stripe], softmax[stripe], logits[stripe].units());
  };

  each_block(common, item, [&](const Block& block, const Stage& stage) {
    if (kHasRuns && starts_run(common, item, block)) {
      each_stripe([&](int stripe) {
        add_carried(stripe);
        carry[stripe].keep(out[stripe], softmax[stripe]);
        out[stripe].clear();
      });
      carried = true;
    }
    Striped<Scores> weights = dots_of(q, stage.heads());
    each_stripe([&](int stripe) {
      apply_rules(logits[stripe], weights[stripe], {block, common, item, stripe});
    });
    each_stripe([&](int stripe) {
      softmax[stripe].absorb(weights[stripe], logits[stripe].units());
      out[stripe].each([&](float& x, Cell cell) { x *= softmax[stripe].shrink(cell.half()); });
      const auto survivors = logits[stripe].survivors<kColumns>(block.column);
      weights[stripe].each([&](float& x, Cell cell) { x = survivors.keep(cell, x); });
    });
    add_weighted(out, weights, stage.values());
  });

  each_stripe([&](int stripe) {
    add_carried(stripe);
    finish_stripe(params, item, stripe, logits[stripe], softmax[stripe], out[stripe]);
  });
}

FOVEATE_DEVICE void attend_to_tiles(const ForwardParams& params) {
  const schedule::Schedule& schedule = params.common.schedule;
  const bool lists = kConfig.packs_and_splits && warp_index() == 0;
  each_item(params.common,
            tile_scheduler(schedule,
                           lists ? kernels::table_of_parts<kTileShape>(
                                       schedule, params.split_results, shared_at<Control>(0).table)
                                 : schedule.table),
            [&](const WorkItem& item) {
              attend(params, item);
              if (kConfig.packs_and_splits && item.splits > 1 && threadIdx.x == 0)
                params.split_results.items[item.split_result] = item;
            });
}

// A share may end one sequence and begin another, so a CTA has two places to list parts in.
FOVEATE_DEVICE void attend_by_stream_k(const ForwardParams& params) {
  const schedule::Schedule& schedule = params.common.schedule;
  const kernels::SplitResults& split_results = params.split_results;
  if (split_results.count != nullptr && threadIdx.x == 0) {
    if (blockIdx.x == 0) *split_results.count = 2 * static_cast<int>(gridDim.x);
    split_results.items[blockIdx.x].splits = split_results.items[gridDim.x + blockIdx.x].splits = 1;
  }
  const schedule::StreamKSchedule stream_k{schedule.tiling.with(kTileShape), schedule.batch,
                                           static_cast<int>(gridDim.x) / schedule.tiling.heads};
  kernels::WarpTeam team;
  each_item(params.common, schedule::StreamK<>(stream_k, blockIdx.x, team),
            [&](const WorkItem& item) {
              attend(params, item);
              if (item.splits > 1 && threadIdx.x == 0)
                split_results.items[(item.split == 0 ? gridDim.x : 0) + blockIdx.x] = item;
            });
}

extern "C" __global__ void __launch_bounds__(kShape.threads(), kShape.resident)
    foveate_portable_forward(const __grid_constant__ kernels::Launched<ForwardParams> params) {
  follow_previous_kernel();
  if constexpr (kConfig.stream_k) {
    attend_by_stream_k(params);
  } else {
    attend_to_tiles(params);
  }
}

}  // namespace foveate::portable
