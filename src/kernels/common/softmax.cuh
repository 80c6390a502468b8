// The running softmax of the forward pass, and its weights recomputed from the LSE for backward.
#pragma once

#include "kernels/common/logits.cuh"

namespace foveate::kernels {

// For a thread's two rows.
class Softmax {
 public:
  struct Total {
    float sum;  // of the weights as they were returned; 0 when the row saw no key
    float lse;
  };

  FOVEATE_DEVICE void begin() {
    top_[0] = top_[1] = -ptx::infinity();
    sum_[0] = sum_[1] = 0;
  }

  // Turns a block of logits into weights. Earlier weights must then be multiplied by shrink().
  template <int kColumns>
  FOVEATE_DEVICE void absorb(Fragment<kColumns>& logits, Units units) {
    float top[2] = {top_[0], top_[1]};
    logits.each([&](float& x, Cell cell) { top[cell.half()] = fmaxf(top[cell.half()], x); });
    float shift[2];
    float fall[2];
    FOVEATE_UNROLL
    for (int half = 0; half < 2; ++half) {
      top[half] = quad_max(top[half]);
      // The rounding of `shift` is common to a row and cancels, provided that the old and the new
      // shift are rounded here just as they are where they meet the logits.
      shift[half] = ptx::rounded_product(top[half], units.base2);
      fall[half] = ptx::rounded_product(top_[half], units.base2) - shift[half];
    }
    if (ptx::any_lane(huge(shift[0]) || huge(shift[1]))) {
      float anchor[2];
      FOVEATE_UNROLL
      for (int half = 0; half < 2; ++half) {
        const bool subtract = huge(shift[half]);
        anchor[half] = subtract && top[half] != -ptx::infinity() ? top[half] : 0;
        fall[half] = subtract ? (top_[half] - anchor[half]) * units.base2 : fall[half];
        shift[half] = subtract ? 0 : shift[half];
      }
      logits.each([&](float& x, Cell cell) { x -= anchor[cell.half()]; });
    }
    FOVEATE_UNROLL
    for (int half = 0; half < 2; ++half) {
      top_[half] = top[half];
      shrink_[half] = ptx::exp2(fall[half]);
      sum_[half] *= shrink_[half];
    }
    logits.each([&](float& x, Cell cell) {
      x = ptx::exp2(fmaf(x, units.base2, -shift[cell.half()]));
      sum_[cell.half()] += x;
    });
  }

  FOVEATE_DEVICE float shrink(int half) const { return shrink_[half]; }

  FOVEATE_DEVICE Total total(int half, Units units) const {
    const float sum = quad_sum(sum_[half]);
    const float shift = ptx::rounded_product(top_[half], units.base2);
    const float excess = huge(shift) ? 0 : fmaf(top_[half], units.base2, -shift);
    return {sum, ptx::rounded_product(top_[half], units.natural) +
                     (ptx::log2(sum) - excess) * rules::kLn2};
  }

 private:
  // Past this, the rounding of the shift could overflow the weights, so the maximum is subtracted
  // before scaling. A row that has seen nothing yet, with a maximum of -inf, goes the same way.
  FOVEATE_DEVICE static bool huge(float shift) { return fabsf(shift) > 262144.0F; }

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
// on which the warp agrees, whether one of those is large.
template <int kColumns, class ShiftOf>
FOVEATE_DEVICE void recompute_weights(Fragment<kColumns>& logits, Units units, bool any_large,
                                      ShiftOf shift_of) {
  if (any_large) {
    logits.each([&](float& x, Cell cell) { x = ptx::exp2(shift_of(cell).exponent(x, units)); });
  } else {
    logits.each(
        [&](float& x, Cell cell) { x = ptx::exp2(shift_of(cell).small_exponent(x, units)); });
  }
}

}  // namespace foveate::kernels
