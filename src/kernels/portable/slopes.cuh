// The backward pass's arithmetic on one block, shared by all its kernels.
#pragma once

#include "kernels/portable/arithmetic.cuh"

namespace foveate::portable {

// Takes the dot products in `weights` and dP in `slopes`. Leaves the weights after dropout, not yet
// scaled for it, and the gradient of the scaled dot products, or of the logits for a bias.
template <class Terms>
FOVEATE_DEVICE void find_weights_and_slopes(Scores& weights, Scores& slopes, const Logits& logits,
                                            const StripeBlock& block, const Terms& terms) {
  const auto survivors = logits.survivors<kScoreColumns>(block.column);
  const auto centred = [&](float x, Cell cell) {
    return survivors.keep(cell, x) * logits.survivor_scale() - terms.delta(cell);
  };
  constexpr bool kThroughCap = kVariant.softcap && kConfig.pass != Pass::kBiasGradient;
  apply_rules(logits, weights, block, [&](Cell cell, float cap_slope) {
    float& x = slopes.value[cell.index];
    if (kThroughCap) x = centred(x, cell) * cap_slope;
  });
  recompute_weights(weights, logits.units(), terms);
  slopes.each([&](float& x, Cell cell) {
    float& weight = weights.value[cell.index];
    x = (kThroughCap ? x : centred(x, cell)) * weight;
    weight = survivors.keep(cell, weight);
  });
}

}  // namespace foveate::portable
