// The running softmax of the forward pass, and its weights recomputed for backward.
#pragma once

#include "kernels/fragment/fragment.cuh"
#include "rules/combine.hpp"
#include "rules/scores.hpp"

namespace foveate::kernels {

FOVEATE_DEVICE float natural_exp(float x) { return ptx::exp2(x * rules::kLog2E); }

// What a value that Logits::apply leaves must be multiplied by to give the logit.
struct Units {
  float natural;
  float base2;

  FOVEATE_DEVICE explicit Units(float factor) : natural(factor), base2(factor * rules::kLog2E) {}

  // Forward rounds a row's top times `base2`, which past 2^26 could overflow the weights. Logits
  // that large are coarser than the exponential's own scale, so a power of two, whose products are
  // exact, stands in for the factor.
  FOVEATE_DEVICE bool is_huge(float top) const {
    return !kFloat32Inputs && fabsf(ptx::rounded_product(top, base2)) > 0x1p26F;
  }
  FOVEATE_DEVICE float coarse() const { return ptx::power_of_two_below(natural); }
  FOVEATE_DEVICE float base2_at(float top) const { return is_huge(top) ? coarse() : base2; }
};

// For a thread's two rows.
class Softmax {
 public:
  struct Total {
    rules::SoftmaxState state;  // its top is yet to meet the Units, and its sum is 0 without a key
    float correction;           // makes a sum over the returned weights agree with the state's
  };

  FOVEATE_DEVICE void begin() {
    top_[0] = top_[1] = -ptx::infinity();
    sum_[0] = sum_[1] = 0;
  }

  // Turns a block of logits into weights. Earlier weights must then be multiplied by shrink().
  // This is the critical path of the forward pass. `midway()` comes before the exponentials.
  template <int kColumns, class Midway = Ignore>
  FOVEATE_DEVICE void absorb(Fragment<kColumns>& logits, Units units, Midway midway = {}) {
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

  FOVEATE_DEVICE float top(int half) const { return top_[half]; }
  // The largest logit so far. For a whole warp.
  FOVEATE_DEVICE float peak(int half, Units) const { return top_[half]; }
  // All that weights have shrunk since the row had that top.
  FOVEATE_DEVICE float shrink_since(int half, float earlier_top, Units units) const {
    return anchor_at(top_[half], units).shrink_from(earlier_top);
  }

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
    const rules::SoftmaxState state{top, sum * ptx::reciprocal(top_weight)};
    return {state, state.sum * ptx::reciprocal(sum + rounding)};
  }

 protected:
  struct Anchor {
    float factor;
    float shift;

    FOVEATE_DEVICE float exponent(float x) const { return fmaf(x, factor, -shift); }

    // The rounding of the shift is common to a row and cancels, provided that the old shift is
    // rounded here just as it was when it met its logits.
    FOVEATE_DEVICE float shrink_from(float old_top) const {
      return ptx::exp2(ptx::rounded_product(old_top, factor) - shift);
    }
  };

  // A row that has seen nothing yet gets a finite shift, and weights of 0.
  FOVEATE_DEVICE static Anchor anchor_at(float top, Units units) {
    const float coarse_shift = fmaxf(top * units.coarse(), rules::kLowestFloat32);
    return {units.base2_at(top),
            units.is_huge(top) ? coarse_shift : ptx::rounded_product(top, units.base2)};
  }

  FOVEATE_DEVICE Anchor move_top(int half, float top, Units units) {
    const Anchor anchor = anchor_at(top, units);
    shrink_[half] = anchor.shrink_from(top_[half]);
    sum_[half] = ptx::rounded_product(sum_[half], shrink_[half]);  // alike in every kernel
    top_[half] = top;
    return anchor;
  }

  float top_[2];
  float sum_[2];
  float shrink_[2];
};

// What backward takes from a row's logits to get the base-2 logarithms of its weights. For most
// rows that is one number, in a fused multiply-add. Beside a large top, fp32 has no room for the
// logarithm of the sum, so the top is subtracted first, as a pivot.
struct Shift {
  float value;
  float pivot = 0;

  // From what forward left in `softmax_state`. The weights are then forward's own, at any size.
  FOVEATE_DEVICE static Shift from_state(float top, float log_sum, Units units) {
    const float rest = log_sum * rules::kLog2E;
    const bool large = kFloat32Inputs || fabsf(top * units.natural) > kMostSmall;
    return {large ? rest : fmaf(top, units.base2, rest), large ? top : 0};
  }

  // A large LSE holds its top logit rounded, so each logit is rounded alike before they meet.
  FOVEATE_DEVICE static Shift from_lse(float lse) {
    const bool large = kFloat32Inputs || fabsf(lse) > kMostSmall;
    return {large ? kPivotIsLse : lse * rules::kLog2E, large ? lse : 0};
  }

  FOVEATE_DEVICE bool large() const { return pivot != 0; }

  // Takes the pivot from a logit. Without one, it changes nothing.
  FOVEATE_DEVICE float lowered(float x, Units units) const {
    if (kFloat32Inputs) return x - pivot;
    const bool by_lse = value == kPivotIsLse;
    const float inverse = ptx::reciprocal(units.natural);
    const float coarser = units.coarse() * inverse * rules::kLn2;
    const float below = (by_lse ? ptx::rounded_product(x, units.natural) : x) - pivot;
    const float by_top = units.is_huge(pivot) ? below * coarser : below;
    return by_lse ? below * inverse : by_top;
  }

  FOVEATE_DEVICE float exponent(float lowered, Units units) const {
    return fmaf(lowered, units.base2, -value);
  }

 private:
  static constexpr float kMostSmall = 512;
  static constexpr float kPivotIsLse = 0x1p-100F;  // as good as 0, and no logarithm of a sum
};

// Turns logits into normalised weights. `lse_delta.shift(cell)` gives each one's Shift, and
// `any_large`, on which the warp agrees, whether one of those is large; if not,
// `lse_delta.small_shift(cell)` will do. `midway()` comes before the usual exponentials.
template <int kColumns, class LseDelta, class Midway = Ignore>
FOVEATE_DEVICE void recompute_weights(Fragment<kColumns>& logits, Units units, bool any_large,
                                      const LseDelta& lse_delta, Midway midway = {}) {
  // Each branch has its own exponentials, or ptxas would move some past the caller's next wait.
  if (any_large) {
    logits.each([&](float& x, Cell cell) {
      const Shift shift = lse_delta.shift(cell);
      x = ptx::exp2(shift.exponent(shift.lowered(x, units), units));
    });
    midway();
  } else {
    logits.each([&](float& x, Cell cell) { x = lse_delta.small_shift(cell).exponent(x, units); });
    midway();
    logits.each([&](float& x, Cell) { x = ptx::exp2(x); });
  }
}

}  // namespace foveate::kernels
