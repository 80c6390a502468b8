// The backward pass's arithmetic on one block, shared by all its kernels: from the dot products and
// dP to the weights and dS.
#pragma once

#include "kernels/hopper/backward/row_lse_delta.cuh"
#include "kernels/hopper/blocks.cuh"

namespace foveate::hopper {

using kernels::ColumnLseDelta;

// A block's ColumnLseDelta, with a thread's first kCount in registers. Shared memory takes some 200
// cycles to answer while products run, so they are read well before their use.
template <int kColumns, int kCount>
class EarlyLseDelta {
 public:
  using Stored = ColumnLseDelta<kColumns, kCount == 0 ? 2 : 4>;

  FOVEATE_DEVICE explicit EarlyLseDelta(const Stored& lse_delta) : lse_delta_(lse_delta) {}

  FOVEATE_DEVICE void read_shifts() {
    if constexpr (kCount > 0) large_ = lse_delta_.large();
    each([&](int i, Cell cell) { shifts_[i] = lse_delta_.shift(cell).value; });
  }
  FOVEATE_DEVICE void read_deltas() {
    each([&](int i, Cell cell) { deltas_[i] = lse_delta_.delta(cell); });
  }

  FOVEATE_DEVICE bool large() const { return kCount > 0 ? large_ : lse_delta_.large(); }
  FOVEATE_DEVICE kernels::Shift shift(Cell cell) const {
    return kCount > 0 ? lse_delta_.late_shift(cell) : lse_delta_.shift(cell);
  }
  FOVEATE_DEVICE kernels::Shift small_shift(Cell cell) const {
    return {cell.ordinal() < kCount ? shifts_[cell.ordinal()] : lse_delta_.shift(cell).value};
  }
  FOVEATE_DEVICE float delta(Cell cell) const {
    return cell.ordinal() < kCount ? deltas_[cell.ordinal()] : lse_delta_.delta(cell);
  }

 private:
  template <class Visit>
  FOVEATE_DEVICE static void each(Visit visit) {
    FOVEATE_UNROLL
    for (int i = 0; i < kColumns / 4; ++i) {
      if (i < kCount) visit(i, Cell{i / 2 * 4 + i % 2});
    }
  }

  const Stored& lse_delta_;
  bool large_ = false;
  float shifts_[kColumns / 4];
  float deltas_[kColumns / 4];
};

// With what a graph says of it, unless it has that already.
template <int kColumns, class Logits, class Block>
FOVEATE_DEVICE auto known_block(const Logits& logits, const Block& block) {
  if constexpr (requires { block.visible; }) {
    return block;
  } else {
    struct KnownBlock : Block {
      Both<u32> shown;
      typename Logits::template Terms<kColumns> terms;
    };
    return KnownBlock{block, logits.template shown<kColumns>(block),
                      logits.template terms<kColumns>(block.column)};
  }
}

// Takes two running products: `weights` holds the dot products, and `ds`, started second, dP.
// Leaves the weights before dropout, and the gradient of the scaled dot products. `midway()` comes
// after the exponentials. `complete(product)` gets each as it ends, before anything reads it.
template <Variant kVariant, Side kSide, int kColumns, class Block, class LseDelta, class Survivors,
          class Midway = Ignore, class Complete = Ignore>
FOVEATE_DEVICE void finish_weights_and_ds(Fragment<kColumns>& weights, Fragment<kColumns>& ds,
                                          const kernels::Logits<kVariant, kSide>& logits,
                                          const Block& block, LseDelta& lse_delta,
                                          const Survivors& survivors, Midway midway = {},
                                          Complete complete = {}) {
  const bool large = ptx::any_lane(lse_delta.large());
  const auto centre = [&](Cell cell) {
    float& x = ds.value[cell.index];
    x = survivors.keep(cell, x) * logits.survivor_scale() - lse_delta.delta(cell);
  };
  // Unless the rules have a derivative to go into it, dP has until the exponentials are done.
  constexpr bool kLearns = kernels::Logits<kVariant, kSide>::kLearns;
  constexpr bool kDerivative = kVariant.rules.derivative && !kLearns;
  const auto known = known_block<kColumns>(logits, block);
  wait_for_products<kDerivative ? 0 : 1>(weights);
  complete(weights);
  if constexpr (kDerivative) {
    pin(ds);
    complete(ds);
  }
  [[maybe_unused]] Fragment<kColumns> dots;
  if constexpr (kLearns) dots = weights;
  logits.apply(weights, known, [&](Cell cell, float derivative) {
    if constexpr (kLearns) return;
    centre(cell);
    ds.value[cell.index] *= derivative;
  });
  kernels::recompute_weights(weights, logits.units(), large, lse_delta,
                             [&] { lse_delta.read_deltas(); });
  midway();
  wait_for_products<0>(ds);
  if constexpr (!kDerivative) complete(ds);
  ds.each([&](float& x, Cell cell) {
    if constexpr (!kDerivative) centre(cell);
    x *= weights.value[cell.index];
  });
  if constexpr (kLearns) logits.learn(dots, ds, block.column);
}

}  // namespace foveate::hopper
