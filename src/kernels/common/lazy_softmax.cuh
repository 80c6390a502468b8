// A running softmax that finds a row's maximum only when it has to. Weights are taken against the
// top of an earlier block, and may exceed 1. That spares most blocks the search, the wait for it,
// and the rescaling of the sums. A row's bits don't depend on the other rows of its warp.
#pragma once

#include "kernels/common/rows.cuh"
#include "kernels/common/softmax.cuh"

namespace foveate::kernels {

// An FP8 row's top weight is 32, which uses most of e4m3's range and leaves room for larger ones.
constexpr int kFp8Lift = 5;

template <Element kWeight>
class LazySoftmax : public Softmax {
 public:
  // Whether any of the warp's rows has yet to see a key, which rules out try_weights().
  FOVEATE_DEVICE bool blind() const { return ptx::any_lane(blind(0) || blind(1)); }

  // Fills `weights`. If a row has outgrown its top, returns false and counts nothing, and
  // find_weights() must follow. A row is `settled` once its top has been raised for this block.
  template <int kColumns>
  FOVEATE_DEVICE bool try_weights(Fragment<kColumns>& logits, Packed<kWeight, kColumns>& weights,
                                  Both<bool> settled = {}) {
    // FP8's are summed in runs, which stay in range while no weight exceeds the top.
    constexpr int kCells = kColumns / 4;
    constexpr int kRuns = kFp8 ? ceil_div(kCells, 12) : 1;
    float runs[2][kRuns] = {};
    Fragment<kColumns> wide;
    wide.each([&](float& x, Cell cell) {
      x = ptx::exp2(anchor_[cell.half()].exponent(logits.value[cell.index]));
      float& run = runs[cell.half()][cell.ordinal() % kRuns];
      run = cell.ordinal() < kRuns ? x : run + x;
    });
    weights.assign(wide);
    float added[2];
    FOVEATE_UNROLL
    for (int half = 0; half < 2; ++half) {
      float most = added[half] = runs[half][0];
      FOVEATE_UNROLL
      for (int i = 1; i < kRuns; ++i) {
        added[half] += runs[half][i];
        most = fmaxf(most, runs[half][i]);
      }
      over_[half] = !settled[half] && most > room(half);
    }
    const bool fits = !ptx::any_lane(over_[0] || over_[1]);
    for (int half = 0; half < 2; ++half) sum_[half] += fits ? added[half] : 0;
    return fits;
  }

  // The same, but it raises the tops that need it. At each `on_rise()`, earlier weights must be
  // multiplied by shrink().
  template <int kColumns, class OnRise>
  FOVEATE_DEVICE void find_weights(Fragment<kColumns>& logits, Units units, bool tried,
                                   Packed<kWeight, kColumns>& weights, OnRise on_rise) {
    FOVEATE_NO_UNROLL
    for (;; tried = true) {
      const Both<bool> rises = both([&](int half) {
        return tried ? (ptx::ballot(over_[half]) >> (ptx::lane() / 4 * 4) & 15U) != 0 : blind(half);
      });
      if (ptx::any_lane(rises[0] || rises[1])) {
        raise(logits, units, rises);
        on_rise();
      }
      // A row's first block always has room for 16-bit weights, but not for FP8's.
      const Both<bool> settled = both([&](int half) { return tried || (kFp8 && rises[half]); });
      if (try_weights(logits, weights, settled)) return;
    }
  }

 private:
  static constexpr bool kFp8 = kWeight == Element::kE4m3;

  FOVEATE_DEVICE bool blind(int half) const { return top_[half] == -ptx::infinity(); }

  template <int kColumns>
  FOVEATE_DEVICE void raise(Fragment<kColumns>& logits, Units units, Both<bool> rises) {
    float top[2] = {top_[0], top_[1]};
    logits.each([&](float& x, Cell cell) {
      ptx::pin(x);  // or the compiler would search before it knows that it must
      top[cell.half()] = fmaxf(top[cell.half()], x);
    });
    FOVEATE_UNROLL
    for (int half = 0; half < 2; ++half) {
      const float found = quad_max(top[half]);
      anchor_[half] = move_top(half, rises[half] ? found : top_[half], units);
    }
  }

  // A weight mustn't overflow. Nor may one that isn't exactly 1 be nearly all of its row, whose
  // result would then miss that key's value by the weight's rounding. FP8's is so coarse that such
  // a weight may be no more than the sum so far, plus a top weight.
  FOVEATE_DEVICE float room(int half) const {
    return kFp8 ? fminf(sum_[half] + (1 << kFp8Lift), 448)
                : fminf(fmaf(sum_[half], 0x1p9F, 0x1p9F), 0x1p15F);
  }

  Anchor anchor_[2];
  bool over_[2];
};

}  // namespace foveate::kernels
