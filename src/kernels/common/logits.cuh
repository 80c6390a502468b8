// Applies the score and visibility rules to a fragment of dot products. Every kernel comes here.
#pragma once

#include "kernels/common/fragment.cuh"
#include "rules/scores.hpp"
#include "schedule/work.hpp"

namespace foveate::kernels {

// What a value that Logits::apply leaves must be multiplied by to give the logit.
struct Units {
  float natural;
  float base2;
};

template <bool kFoldScale>
class Logits {
 public:
  FOVEATE_DEVICE static Units units(const rules::Scores& scores) {
    const float factor = kFoldScale ? scores.scale : 1.0F;
    return {factor, factor * rules::kLog2E};
  }

  // `warp_row` is the first of this warp's rows, within the sequence.
  FOVEATE_DEVICE void begin(const rules::Visibility& visibility, Side side, int warp_row) {
    // Rows past the length borrow the last row's view, which keeps full blocks free of masking.
    const int last = greater(visibility.length(side) - 1, 0);
    FOVEATE_UNROLL
    for (int half = 0; half < 2; ++half) {
      seen_[half] = visibility.partners(side, lesser(warp_row + thread_row(half), last));
    }
  }

  // Hidden cells of the block that starts at `column` become -inf.
  template <int kColumns>
  FOVEATE_DEVICE void apply(Fragment<kColumns>& dots, const rules::Scores& scores,
                            int column) const {
    if constexpr (!kFoldScale) dots.each([&](float& x, Cell) { x = scores.logit(x); });
    const Range block{column, column + kColumns};
    if (ptx::any_lane(!seen_[0].covers(block) || !seen_[1].covers(block))) hide(dots, column);
  }

 private:
  // A bit set costs one instruction a cell, where comparing with both ends costs three.
  template <int kColumns>
  FOVEATE_DEVICE void hide(Fragment<kColumns>& dots, int column) const {
    constexpr int kWords = ceil_div(kColumns / 4, 32);
    const auto cells_before = [&](int bound) {
      const int distance = clamped(bound - column - thread_column(), 0, kColumns);
      return distance / 8 * 2 + lesser(distance % 8, 2);
    };
    u32 visible[2][kWords];
    FOVEATE_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int begin = cells_before(seen_[half].begin);
      const int end = cells_before(seen_[half].end);
      FOVEATE_UNROLL
      for (int word = 0; word < kWords; ++word) {
        visible[half][word] = ptx::low_bits(end - 32 * word) & ~ptx::low_bits(begin - 32 * word);
      }
    }
    dots.each([&](float& x, Cell cell) {
      const u32 bit = 1U << (cell.ordinal() % 32);
      x = (visible[cell.half()][cell.ordinal() / 32] & bit) != 0 ? x : -ptx::infinity();
    });
  }

  Range seen_[2];
};

}  // namespace foveate::kernels
