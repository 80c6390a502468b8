// A running softmax that finds a row's maximum only when it has to. Weights are taken against the
// top of an earlier block, and may exceed 1. That spares most blocks the search, the wait for it,
// and the rescaling of the sums. A row's bits don't depend on the other rows of its warp.
#pragma once

#include "kernels/fragment/rows.cuh"
#include "kernels/fragment/softmax.cuh"

namespace foveate::kernels {

// kTrains: whether a backward pass may follow. kPeaks: whether peak() is wanted.
template <bool kTrains, bool kPeaks>
class LazySoftmax : public Softmax {
 public:
  FOVEATE_DEVICE void begin() {
    Softmax::begin();
    heaviest_[0] = heaviest_[1] = 0;
  }

  FOVEATE_DEVICE float peak(int half, Units units) const {
    const Anchor anchor = anchor_at(top_[half], units);
    const float above = ptx::log2(quad_max(heaviest_[half])) - anchor.exponent(top_[half]);
    return top_[half] + fmaxf(above, 0) * ptx::reciprocal(anchor.factor);
  }

  // Whether any of the warp's rows has yet to see a key, which rules out try_weights().
  FOVEATE_DEVICE bool blind() const { return ptx::any_lane(blind(0) || blind(1)); }

  // Fills `weights`. If a row has outgrown its top, returns false and sums nothing, and
  // find_weights() must follow. A row is `settled` once its top has been raised for this block.
  template <Element kWeight, int kColumns>
  FOVEATE_DEVICE bool try_weights(Fragment<kColumns>& logits, Packed<kWeight, kColumns>& weights,
                                  Both<bool> settled = {}) {
    constexpr int kRuns = kTrains ? 2 : 1;
    float runs[2][2] = {};
    Fragment<kColumns> wide;
    wide.each([&](float& x, Cell cell) {
      x = ptx::exp2(anchor_[cell.half()].exponent(logits.value[cell.index]));
      float& run = runs[cell.half()][cell.ordinal() % kRuns];
      run = cell.ordinal() < kRuns ? x : run + x;
      if constexpr (kPeaks) heaviest_[cell.half()] = heavier(heaviest_[cell.half()], x);
    });
    weights.assign(wide);
    float added[2];
    FOVEATE_UNROLL
    for (int half = 0; half < 2; ++half) {
      const auto [first, second] = runs[half];
      added[half] = kTrains ? first + second : first;
      // A block that is merely above a low top has weight in both of its runs.
      const float rest = kTrains ? sum_[half] + fminf(first, second) : sum_[half];
      over_[half] = !settled[half] && added[half] > room_beside(rest);
    }
    const bool fits = !ptx::any_lane(over_[0] || over_[1]);
    for (int half = 0; half < 2; ++half) sum_[half] += fits ? added[half] : 0;
    return fits;
  }

  // The same, but it raises the tops that need it. At each `on_rise()`, earlier weights must be
  // multiplied by shrink().
  template <Element kWeight, int kColumns, class OnRise>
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
      const Both<bool> settled = both([&](int half) { return tried || rises[half]; });
      if (try_weights(logits, weights, settled)) return;
    }
  }

 private:
  FOVEATE_DEVICE bool blind(int half) const { return top_[half] == -ptx::infinity(); }

  // Weights order as their bits do, and one instruction compares three integers.
  FOVEATE_DEVICE static float heavier(float a, float b) {
    return __uint_as_float(greater(__float_as_uint(a), __float_as_uint(b)));
  }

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
      if constexpr (kPeaks) {
        // A weight that overflowed is of this block, which is about to be weighed again.
        float& heaviest = heaviest_[half];
        heaviest = heaviest < ptx::infinity() ? heaviest * shrink(half) : 0;
      }
    }
  }

  // A weight mustn't overflow. Nor may one that isn't exactly 1 far outweigh the rest of its row.
  // The sum counts it before it is rounded, so the row's weights would miss 1 by that rounding, and
  // backward divides the miss by the rest's share. A thread's sum is about a quarter of its row's.
  FOVEATE_DEVICE static float room_beside(float rest) {
    constexpr float kMostLead = kTrains ? 48 : 512;
    return fminf(fmaf(rest, kMostLead, kMostLead), 0x1p15F);
  }

  Anchor anchor_[2];
  bool over_[2];
  float heaviest_[2];  // of the thread's weights
};

}  // namespace foveate::kernels
