// The running softmax of the forward pass, and its weights recomputed from the LSE for backward.
#pragma once

#include "kernels/common/fragment.cuh"
#include "rules/blend.hpp"
#include "rules/scores.hpp"

namespace foveate::kernels {

FOVEATE_DEVICE float natural_exp(float x) { return ptx::exp2(x * rules::kLog2E); }

// What a value that Logits::apply leaves must be multiplied by to give the logit.
struct Units {
  float natural;
  float base2;
  float lift = 0;  // forward's weights come out 2^lift times as large, where that is safe

  FOVEATE_DEVICE explicit Units(float factor) : natural(factor), base2(factor * rules::kLog2E) {}
};

// For a thread's two rows.
class Softmax {
 public:
  struct Total {
    rules::Mass mass;  // its sum is 0 when the row saw no key
    float correction;  // makes a sum over the returned weights agree with the mass
  };

  FOVEATE_DEVICE void begin() {
    top_[0] = top_[1] = -ptx::infinity();
    sum_[0] = sum_[1] = 0;
  }

  // Turns a block of logits into weights. Earlier weights must then be multiplied by shrink().
  // This is the critical path of the forward pass. `midway()` comes before the exponentials.
  template <int kColumns, class Midway>
  FOVEATE_DEVICE void absorb(Fragment<kColumns>& logits, Units units, Midway midway) {
    float top[2] = {top_[0], top_[1]};
    logits.each([&](float& x, Cell cell) { top[cell.half()] = fmaxf(top[cell.half()], x); });
    Anchor anchor[2];
    FOVEATE_UNROLL
    for (int half = 0; half < 2; ++half) anchor[half] = move_top(half, quad_max(top[half]), units);
    logits.each([&](float& x, Cell cell) { x = anchor[cell.half()].exponent(x); });
    midway();
    logits.each([&](float& x, Cell cell) {
      x = ptx::exp2(x);
      sum_[cell.half()] += x;
    });
  }

  FOVEATE_DEVICE float shrink(int half) const { return shrink_[half]; }

  template <Element kElement>
  FOVEATE_DEVICE Total total(int half, Units units) const {
    const float top = top_[half];
    const float sum = quad_sum(sum_[half]);
    // The rounding of the shift leaves the top weight a little off 1. It then met its value rounded
    // to 16 bits, and a row that is all one key would miss that value but for the correction.
    const float top_exponent = anchor_at(top, units).exponent(top);
    const float top_weight = ptx::exp2(top == -ptx::infinity() ? 0 : top_exponent);
    const float rounding =
        ptx::unpack<kElement>(ptx::pack<kElement>(top_weight, 0)).low - top_weight;
    const rules::Mass mass{ptx::rounded_product(top, units.natural),
                           sum * ptx::reciprocal(top_weight)};
    return {mass, mass.sum * ptx::reciprocal(sum + rounding)};
  }

 protected:
  struct Anchor {
    float factor;
    float shift;
    float offset;  // the lift, less the shift

    FOVEATE_DEVICE float exponent(float x) const { return fmaf(x, factor, offset); }
  };

  // Past 2^26 the rounding of the shift could overflow the weights, and lifted ones sooner. Logits
  // that large are coarser than the exponential's own scale, so a power of two, whose products are
  // exact, stands in for the factor. A row that has seen nothing yet gets a finite shift, and
  // weights of 0.
  FOVEATE_DEVICE static Anchor anchor_at(float top, Units units) {
    const float shift = ptx::rounded_product(top, units.base2);
    const float coarse = ptx::power_of_two_below(units.natural);
    const float coarse_shift = fmaxf(top * coarse, rules::kLowestFloat32);
    const bool huge = fabsf(shift) > (units.lift == 0 ? 0x1p26F : 0x1p20F);
    const float chosen = huge ? coarse_shift : shift;
    return {huge ? coarse : units.base2, chosen, -(chosen - (huge ? 0 : units.lift))};
  }

  FOVEATE_DEVICE Anchor move_top(int half, float top, Units units) {
    const Anchor anchor = anchor_at(top, units);
    // The rounding of the shift is common to a row and cancels, provided that the old shift is
    // rounded here just as it was when it met its logits.
    const float old_shift = ptx::rounded_product(top_[half], anchor.factor);
    shrink_[half] = ptx::exp2(old_shift - anchor.shift);
    sum_[half] = ptx::rounded_product(sum_[half], shrink_[half]);  // alike in every kernel
    top_[half] = top;
    return anchor;
  }

  float top_[2];
  float sum_[2];
  float shrink_[2];
};

// A row's LSE, in the form that backward subtracts. A small one is in base 2, for a fused
// multiply-add. The roundings of that would show in a large one, which is stored doubled: that is
// exact, and no small one reaches such a size.
struct Shift {
  float value;

  FOVEATE_DEVICE static Shift from_lse(float lse) {
    if (fabsf(lse) == ptx::infinity()) return {0};  // no key is visible, so any finite value does
    return {fabsf(lse) <= 512 ? lse * rules::kLog2E : 2 * lse};
  }

  FOVEATE_DEVICE bool large() const { return fabsf(value) > 1000; }

  FOVEATE_DEVICE float small_exponent(float x, Units units) const {
    return fmaf(x, units.base2, -value);
  }

  FOVEATE_DEVICE float exponent(float x, Units units) const {
    const float careful = (ptx::rounded_product(x, units.natural) - value / 2) * rules::kLog2E;
    return large() ? careful : small_exponent(x, units);
  }
};

// Turns logits into normalised weights. `shift_of(cell)` gives each one's Shift, and `any_large`,
// on which the warp agrees, whether one of those is large. `midway()` comes before the
// exponentials.
template <int kColumns, class ShiftOf, class Midway>
FOVEATE_DEVICE void recompute_weights(Fragment<kColumns>& logits, Units units, bool any_large,
                                      ShiftOf shift_of, Midway midway) {
  const auto finish = [&](auto exponent) {
    logits.each([&](float& x, Cell cell) { x = exponent(shift_of(cell), x); });
    midway();
    logits.each([&](float& x, Cell) { x = ptx::exp2(x); });
  };
  if (any_large) {
    finish([&](Shift shift, float x) { return shift.exponent(x, units); });
  } else {
    finish([&](Shift shift, float x) { return shift.small_exponent(x, units); });
  }
}

template <int kColumns, class ShiftOf>
FOVEATE_DEVICE void recompute_weights(Fragment<kColumns>& logits, Units units, bool any_large,
                                      ShiftOf shift_of) {
  recompute_weights(logits, units, any_large, shift_of, [] {});
}

}  // namespace foveate::kernels
