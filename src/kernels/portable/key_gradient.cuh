// dK and dV. A CTA holds a tile of K and V, and streams Q and dO of every head of the query group
// past it, so the score matrix is transposed here. A fused kernel's source includes fused.cuh
// first.
#pragma once

#include "kernels/portable/ds.cuh"

namespace foveate::portable {

// A stage has one for each run of columns whose scores a warp finds.
using LseDelta = kernels::ColumnLseDelta<kScoreColumns>;

// A sequence's statistics start at any alignment, so the threads copy them word by word.
FOVEATE_DEVICE void load_lse_delta(const KeyGradientParams& params, const WorkItem& item,
                                   const Block& block, const Stage& stage) {
  static_assert(kShape.threads() >= kColumns);
  if (threadIdx.x >= kColumns) return;
  const int query = block.column + static_cast<int>(threadIdx.x);
  const int bytes = query < item.columns.end ? 4 : 0;
  const kernels::Position at{item.sequence.batch, block.query_head(params.common, item),
                             item.sequence.q.start + query};
  const auto copy = [&](u32 to, const float* from) {
    if constexpr (wave::kHasAsyncCopies) {
      wave::copy_async<4>(to, from, bytes);
    } else {
      shared_at<float>(to) = bytes == 0 ? 0 : *from;
    }
  };
  const u32 to = stage.lse_delta() + threadIdx.x / kScoreColumns * sizeof(LseDelta) +
                 4 * (threadIdx.x % kScoreColumns);
  const float* delta = params.statistics.delta.at(at);
  copy(to, delta + params.statistics.apart);
  copy(to + 4 * kScoreColumns, delta + 2 * params.statistics.apart);
  copy(to + 8 * kScoreColumns, delta);
}

// A template, so that only a fused kernel looks for add_gradients.
template <class Params>
FOVEATE_DEVICE void find_key_gradients(const Params& params, const WorkItem& item) {
  const CommonParams& common = params.common;
  const auto k = held_heads(common, item);
  const auto v = held_values(common, item);
  Striped<Logits> logits = logits_for(common, item);
  auto dk = zero_slices<kVariant.head_dim>();
  auto dv = zero_slices<kVariant.value_dim>();
  int member = -1;

  each_block(
      common, item,
      [&](const Block& block, const Stage& stage) { load_lse_delta(params, item, block, stage); },
      [&](const Block& block, const Stage& stage) {
        if (block.member != member) {
          const int head = block.query_head(common, item);
          each_stripe([&](int stripe) { logits[stripe].enter(item.sequence, {{head, head}}); });
          member = block.member;
        }
        Striped<Scores> weights = dots_of(k, stage.heads());
        Block mine = block;
        mine.column += score_column();
        Striped<Scores> ds = ds_of(
            common, item, mine, logits, weights, [&] { return dots_of(v, stage.values()); },
            [&](int) -> const auto& {
              return shared_at<LseDelta>(stage.lse_delta() +
                                         score_column() / kScoreColumns * sizeof(LseDelta));
            });
        each_stripe([&](int stripe) { logits[stripe].add_to_scores(ds[stripe]); });
        if constexpr (kConfig.fused) {
          add_gradients(params, item, block, stage, weights, ds, dk, dv);
        } else {
          add_weighted(dv, weights, stage.values());
          add_weighted(dk, ds, stage.heads());
        }
      });

  each_stripe([&](int stripe) {
    const Both<Row> rows = rows_of(common, item, stripe);
    if (warp_slice() == 0) logits[stripe].store_scores(item.sequence, rows);
    store_slice<kVariant.value_dim>(params.dv, rows, dv[stripe],
                                    scaling(rows, logits[stripe].survivor_scale()));
    store_slice<kVariant.head_dim>(params.dk, rows, dk[stripe], scaling(rows, common.scores.scale));
  });
}

extern "C" __global__ void __launch_bounds__(kShape.threads(), kShape.resident)
    foveate_portable_key_gradient(
        const __grid_constant__ kernels::Launched<KeyGradientParams> params) {
  follow_previous_kernel();
  each_tile(params.common, [&](const WorkItem& item) { find_key_gradients(params, item); });
}

}  // namespace foveate::portable
