// The backward pass's arithmetic on one block, shared by all its kernels: from the dot products and
// dP to the weights and dS.
#pragma once

#include "kernels/hopper/blocks.cuh"
#include "kernels/hopper/row_terms.cuh"

namespace foveate::hopper {

using kernels::ColumnTerms;

// Takes two running products: `weights` holds the dot products, and `slopes`, started second, dP.
// Leaves the weights before dropout, and the gradient of the scaled dot products. `midway()` comes
// after the exponentials.
template <Variant kVariant, Side kSide, int kColumns, class Block, class Terms, class Survivors,
          class Midway>
FOVEATE_DEVICE void finish_weights_and_slopes(Fragment<kColumns>& weights,
                                              Fragment<kColumns>& slopes,
                                              const kernels::Logits<kVariant, kSide>& logits,
                                              const Block& block, const Terms& terms,
                                              const Survivors& survivors, Midway midway) {
  const bool large = ptx::any_lane(terms.large());
  const auto centre = [&](Cell cell) {
    float& x = slopes.value[cell.index];
    x = survivors.keep(cell, x) * logits.survivor_scale() - terms.delta(cell);
  };
  // The cap's derivative goes into dP as soon as it is known, as there is no room to keep it.
  // Without a cap, dP has until the exponentials are done.
  wait_for_products<kVariant.softcap ? 0 : 1>(weights);
  if constexpr (kVariant.softcap) pin(slopes);
  logits.apply(weights, block, [&](Cell cell, float cap_slope) {
    centre(cell);
    slopes.value[cell.index] *= cap_slope;
  });
  kernels::recompute_weights(weights, logits.units(), large,
                             [&](Cell cell) { return terms.shift(cell); });
  midway();
  wait_for_products<0>(slopes);
  slopes.each([&](float& x, Cell cell) {
    if constexpr (!kVariant.softcap) centre(cell);
    x *= weights.value[cell.index];
  });
}

}  // namespace foveate::hopper
