// Forward mode. A CTA holds a tile of Q and its tangent, and streams keys and values past it with
// theirs.
#pragma once

#include "kernels/fragment/tangent.cuh"
#include "kernels/portable/arithmetic.cuh"

namespace foveate::portable {

// A block's tangents follow it in its stage.
FOVEATE_DEVICE Stage tangents_of(Stage stage) {
  stage.start += kConfig.stage_bytes() / 2;
  return stage;
}

FOVEATE_DEVICE void find_tangent(const TangentParams& params, const WorkItem& item) {
  const CommonParams& common = params.common;
  const auto q = held_heads(common, item);
  const Held<kVariant.head_dim> dq{common, item, params.tangents.q,
                                   kConfig.control_bytes() + kConfig.held_bytes(kVariant.head_dim)};
  const Striped<Logits> logits = logits_for(common, item);
  auto tangent = striped([&](int stripe) {
    return kernels::Tangent<kVariant>(params.operands, item, rows_of(common, item, stripe));
  });
  auto sums = zero_slices<kVariant.value_dim>();
  Striped<kernels::TangentRuns<kElement, kColumns>> runs;
  Striped<kernels::Carry<kShape.slice_of(kVariant.value_dim)>> carry;
  Loader loader(params.tangents, item);
  bool centring = kernels::Tangent<kVariant>::kCentres;

  const auto load_tangents = [&](const Block& block, const Stage& stage) {
    loader.load(block, tangents_of(stage));
  };
  const auto add_block = [&](const Block& block, const Stage& stage) {
    Striped<Scores> ds = dots_of(dq, stage.heads());
    Striped<Scores> weights = dots_of(q, tangents_of(stage).heads());
    each_stripe([&](int stripe) {
      ds[stripe].each([&](float& x, Cell cell) { x += weights[stripe].value[cell.index]; });
    });
    weights = dots_of(q, stage.heads());
    each_stripe([&](int stripe) {
      tangent[stripe].weigh(weights[stripe], ds[stripe], logits[stripe], block.column,
                            common.scores.scale, [&](auto on_derivative) {
                              apply_rules(logits[stripe], weights[stripe],
                                          {block, common, item, stripe}, on_derivative);
                            });
    });
    if (centring) return;
    add_weighted(sums, weights, tangents_of(stage).values());
    add_weighted(sums, ds, stage.values());
    if (kHasRuns)
      each_stripe([&](int stripe) { runs[stripe].end_block(sums[stripe], carry[stripe]); });
  };
  FOVEATE_NO_UNROLL
  for (;; centring = false) {
    each_block(common, item, load_tangents, add_block);
    if (!centring) break;
    each_stripe([&](int stripe) { tangent[stripe].centre(); });
  }

  each_stripe([&](int stripe) {
    runs[stripe].join(sums[stripe], carry[stripe]);
    const Both<Finish> finish = tangent[stripe].finish(
        sums[stripe], slice_column<kVariant.value_dim>(), logits[stripe].survivor_scale());
    store_slice<kVariant.value_dim>(params.operands.dout, rows_of(common, item, stripe),
                                    sums[stripe], finish);
  });
}

extern "C" __global__ void __launch_bounds__(kShape.threads(), kShape.resident)
    foveate_portable_tangent(const __grid_constant__ TangentParams params) {
  follow_previous_kernel();
  each_tile(params.common, [&](const WorkItem& item) { find_tangent(params, item); });
}

}  // namespace foveate::portable
