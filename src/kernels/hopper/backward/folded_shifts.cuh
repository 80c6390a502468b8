// A graph's logit may only add a part of the query's and a part of the key's to the score, as a
// decay does. Where the columns are queries, reading the first would take as much of shared
// memory's bandwidth as reading the shifts, and there is little to spare. So the loader's warp
// takes it from the shifts instead.
#pragma once

#include "kernels/common/graph_params.hpp"
#include "kernels/fragment/softmax.cuh"
#include "kernels/hopper/tile.cuh"

namespace foveate::hopper {

template <class Rule, int kColumns>
class FoldedShifts {
 public:
  // `column` is the first query's place in its sequence.
  FOVEATE_DEVICE void load(const KeyGradientParams& params, const Window& queries, int sequence,
                           int column) {
    const RowStatistics& from = params.pre_post.rows.statistics;
    FOVEATE_UNROLL
    for (int n = 0; n < kEach; ++n) {
      const int i = 32 * n + ptx::lane();
      if (i >= lesser(kColumns, queries.rows)) continue;
      const float* words = from.delta.at(queries.first) + i;
      shifts_[n] = {words[from.apart], words[2 * from.apart]};
      addends_[n] = Rule::query_addend(kernels::graph_of(params.common.scores),
                                       {sequence, queries.first.head, column + i, 0}, 0);
    }
  }

  // Fills in the shifts of a ColumnLseDelta, and returns whether they are folded.
  template <class Stored>
  FOVEATE_DEVICE bool store(Stored& to) const {
    bool small = true;
    FOVEATE_UNROLL
    for (int n = 0; n < kEach; ++n) {
      small &= !shifts_[n].large() && fabsf(addends_[n]) <= kMostAddend;
    }
    const bool folds = !ptx::any_lane(!small);
    FOVEATE_UNROLL
    for (int n = 0; n < kEach; ++n) {
      const int i = 32 * n + ptx::lane();
      const float shift = shifts_[n].value;
      const float folded = fmaf(addends_[n], -rules::kLog2E, shift);
      if (i < kColumns) to.shifts[Stored::place(i)] = folds ? folded : shift;
    }
    return folds;
  }

 private:
  static constexpr int kEach = ceil_div(kColumns, 32);
  // Up to this size, adding in another order than forward's changes a weight by less than its
  // rounding to 16 bits does.
  static constexpr float kMostAddend = 1024;

  kernels::Shift shifts_[kEach] = {};
  float addends_[kEach] = {};
};

}  // namespace foveate::hopper
