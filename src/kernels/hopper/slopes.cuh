// The backward pass's arithmetic on one block, shared by all its kernels: from the dot products and
// dP to the weights and dS.
#pragma once

#include "kernels/hopper/blocks.cuh"

namespace foveate::hopper {

// What the block's queries need subtracted, when they are a thread's two rows.
struct RowTerms {
  kernels::Shift shifts[2];
  float deltas[2];

  FOVEATE_DEVICE bool large() const { return shifts[0].large() || shifts[1].large(); }
  FOVEATE_DEVICE kernels::Shift shift(Cell cell) const { return shifts[cell.half()]; }
  FOVEATE_DEVICE float delta(Cell cell) const { return deltas[cell.half()]; }
};

// The same when they are the columns.
template <int kColumns>
struct alignas(16) ColumnTerms {
  float shifts[kColumns];
  float deltas[kColumns];

  // The warp's lanes look at all the columns between them.
  FOVEATE_DEVICE bool large() const {
    bool found = false;
    FOVEATE_UNROLL
    for (int base = 0; base < kColumns; base += 32) {
      found |= kernels::Shift{shifts[lesser(base + ptx::lane(), kColumns - 1)]}.large();
    }
    return found;
  }
  FOVEATE_DEVICE kernels::Shift shift(Cell cell) const { return {of_column(shifts, cell)}; }
  FOVEATE_DEVICE float delta(Cell cell) const { return of_column(deltas, cell); }

 private:
  // Reads a thread's two neighbouring columns with one instruction.
  FOVEATE_DEVICE static float of_column(const float* values, Cell cell) {
    const ptx::Pair pair =
        reinterpret_cast<const ptx::Pair*>(values + kernels::thread_column())[cell.column() / 2];
    return cell.index % 2 == 0 ? pair.low : pair.high;
  }
};

// Takes two running products: `weights` holds the dot products, and `slopes`, started second, dP.
// Leaves the weights before dropout, and the gradient of the scaled dot products.
template <Variant kVariant, Side kSide, int kColumns, class Block, class Terms, class Survivors>
FOVEATE_DEVICE void finish_weights_and_slopes(Fragment<kColumns>& weights,
                                              Fragment<kColumns>& slopes,
                                              const kernels::Logits<kVariant, kSide>& logits,
                                              const Block& block, const Terms& terms,
                                              const Survivors& survivors) {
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
  wait_for_products<0>(slopes);
  slopes.each([&](float& x, Cell cell) {
    if constexpr (!kVariant.softcap) centre(cell);
    x *= weights.value[cell.index];
  });
}

}  // namespace foveate::hopper
