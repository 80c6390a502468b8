// The backward pass's arithmetic on one block, shared by all its kernels.
#pragma once

#include "kernels/portable/arithmetic.cuh"

namespace foveate::portable {

// Takes the dot products in `weights`, and leaves the weights after dropout, not yet scaled for it.
// Returns the gradient of the scaled dot products, or of the logits for a bias. `find_dp()` makes
// dP, and `lse_delta_of(stripe)` says what to subtract.
template <class FindDp, class LseDeltaOf>
FOVEATE_DEVICE Striped<Scores> ds_of(const CommonParams& params, const WorkItem& item,
                                     const Block& block, const Striped<Logits>& logits,
                                     Striped<Scores>& weights, FindDp find_dp,
                                     LseDeltaOf lse_delta_of) {
  const auto survivors =
      striped([&](int stripe) { return logits[stripe].survivors<kScoreColumns>(block.column); });
  Striped<Scores> ds;
  const auto centred = [&](int stripe, Cell cell) {
    const float kept = survivors[stripe].keep(cell, ds[stripe].value[cell.index]);
    return kept * logits[stripe].survivor_scale() - lse_delta_of(stripe).delta(cell);
  };
  // The rules' derivative goes into dP as soon as it is known. Otherwise dP waits until the
  // branches are past, so that the exponentials can run under its products.
  constexpr bool kDerivative =
      kVariant.rules.derivative && kConfig.pass != Pass::kBiasGradient && !Logits::kLearns;
  [[maybe_unused]] Striped<Scores> dots;
  if constexpr (Logits::kLearns) dots = weights;
  if (kDerivative) ds = find_dp();
  each_stripe([&](int stripe) {
    apply_rules(logits[stripe], weights[stripe], {block, params, item, stripe},
                [&](Cell cell, float derivative) {
                  if (kDerivative)
                    ds[stripe].value[cell.index] = centred(stripe, cell) * derivative;
                });
  });
  find_exponents(weights, logits[0].units(), lse_delta_of);
  if (!kDerivative) ds = find_dp();
  each_stripe([&](int stripe) {
    ds[stripe].each([&](float& x, Cell cell) {
      float& weight = weights[stripe].value[cell.index];
      weight = ptx::exp2(weight);
      x = (kDerivative ? x : centred(stripe, cell)) * weight;
      weight = survivors[stripe].keep(cell, weight);
    });
    if constexpr (Logits::kLearns) {
      logits[stripe].learn(dots[stripe], ds[stripe], block.column, warp_slice() == 0);
    }
  });
  return ds;
}

}  // namespace foveate::portable
