// The whole backward pass of sequences that fit one tile of queries and one block of keys, with a
// KV head for each head. Each operand is read once. A CTA takes a run of sequences, and sums the
// gradient of a bias that they share in its registers.
#pragma once

#include "kernels/portable/ds.cuh"
#include "kernels/portable/row_lse_delta.cuh"
#include "kernels/portable/score_tile.cuh"

namespace foveate::portable {

static_assert(kShape.rows() == kColumns && kShape.stages == 1 && wave::kWarps == 1);

// The queries by the keys. Two take the place of K and V.
using Handed = Tile<kColumns, kColumns>;
using PackedScores = kernels::Packed<kElement, kColumns>;

FOVEATE_DEVICE void hand_over(Handed to, const PackedScores& scores) {
  to = to.moved(stripe_row(0), 0);
  FOVEATE_UNROLL
  for (int i = 0; i < PackedScores::kSize; ++i) {
    const Cell cell{2 * i};
    shared_at<u32>(to.offset(kernels::thread_row(0), 2 * kernels::thread_column(), cell.half(),
                             2 * cell.column())) = scores.value[i];
  }
}

// The rows of a held matrix, each times what the warp's keys take from its query.
template <int kDim>
FOVEATE_DEVICE void store_for_keys(const Result& tensor, const WorkItem& item, Handed factors,
                                   const Held<kDim>& held, float scale) {
  auto sums = zero_slices<kDim>();
  factors = factors.moved(0, 2 * stripe_row(0));
  const auto left_of = [&](int /*stripe*/, int i) {
    return wave::load_left_transposed(factors.operand(kStripeRows * i, 0));
  };
  add_products(sums, left_of, held.tile());
  const Both<Row> keys = kernels::thread_rows(item, Side::kKey, stripe_row(0));
  store_slice<kDim>(tensor, keys, sums[0], scaling(keys, scale));
}

FOVEATE_DEVICE void differentiate(const ShortBackwardParams& params, const WorkItem& item,
                                  Scores& dbias) {
  const CommonParams& common = params.of_queries.common;
  const auto q = held_heads(common, item);
  const auto dout = held_values(common, item);
  const Stage stage(0);
  Block block = MemberBlocks(common, item).next();
  if (block) Loader(common, item).load(block, stage);
  wave::commit_copies();
  const Both<Row> rows = rows_of(common, item, 0);
  const kernels::RowLseDelta lse_delta = find_lse_delta(params.of_queries, rows);
  publish(params.of_queries.statistics, rows, lse_delta);
  const Striped<Logits> logits = logits_for(common, item);
  wave::wait_for_copies<0>();
  __syncthreads();

  PackedScores packed_weights{};
  PackedScores packed_ds{};
  auto dq = zero_slices<kVariant.head_dim>();
  if (block) {  // unless a mask hides all of it
    Striped<Scores> weights = dots_of(q, stage.heads());
    Striped<Scores> ds = ds_of(
        common, item, block, logits, weights, [&] { return dots_of(dout, stage.values()); },
        [&](int /*stripe*/) { return lse_delta; });
    if constexpr (kVariant.bias != Access::kNone) {
      ds[0].each(
          [&](float& x, Cell cell) { dbias.value[cell.index] += rows[cell.half()].used ? x : 0; });
    }
    packed_weights.assign(weights[0]);
    packed_ds.assign(ds[0]);
    FOVEATE_UNROLL
    for (int i = 0; i < PackedScores::kSize; ++i) {
      if (!rows[i % 2].used) packed_weights.value[i] = packed_ds.value[i] = 0;
    }
    const auto left_of = [&](int /*stripe*/, int i) {
      const u32* x = &packed_ds.value[4 * i];
      return wave::Left{{x[0], x[1], x[2], x[3]}};
    };
    add_products(dq, left_of, stage.heads());
  }
  store_slice<kVariant.head_dim>(params.of_queries.dq, rows, dq[0],
                                 scaling(rows, common.scores.scale));

  const Handed ds{stage.heads().start};
  const Handed weights{stage.values().start};
  __syncthreads();
  hand_over(ds, packed_ds);
  hand_over(weights, packed_weights);
  __syncthreads();
  store_for_keys(params.dk, item, ds, q, common.scores.scale);
  store_for_keys(params.dv, item, weights, dout, logits[0].survivor_scale());
}

extern "C" __global__ void __launch_bounds__(kShape.threads(), kShape.resident)
    foveate_portable_short_backward(const __grid_constant__ ShortBackwardParams params) {
  follow_previous_kernel();
  const CommonParams& common = params.of_queries.common;
  Scores dbias;
  dbias.clear();
  each_item(
      common,
      schedule::ScoreTileScheduler(common.schedule, params.dbias.shape, blockIdx.x, gridDim.x),
      [&](const WorkItem& item) {
        if (item.task != schedule::Task::kCloseTile) return differentiate(params, item, dbias);
        if (kVariant.bias != Access::kNone && params.dbias.view.given())
          store_tile(params.dbias, item, dbias);
        dbias.clear();
      });
}

}  // namespace foveate::portable
