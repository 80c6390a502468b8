// A chain of rules, as a thread applies it to its two rows.
#pragma once

#include "kernels/fragment/fragment.cuh"
#include "rules/built_in.hpp"

namespace foveate::kernels {

struct DeviceMath {
  FOVEATE_DEVICE static float tanh(float x) { return ptx::tanh(x); }
  FOVEATE_DEVICE static float abs(float x) { return fabsf(x); }
  FOVEATE_DEVICE static float fma(float a, float b, float c) { return fmaf(a, b, c); }
  FOVEATE_DEVICE static float infinity() { return ptx::infinity(); }

  template <Element kElement, class T>
  FOVEATE_DEVICE static float widen(T bits) {
    if constexpr (kElement == Element::kFloat32) {
      return bits;
    } else {
      return ptx::unpack<kElement>(bits).low;
    }
  }
};

// The compiler drops whatever of this no rule reads.
struct RuleRow {
  rules::RowIndex index;
  int own_column;  // where the distance is 0, less thread_column()
};

template <class Chain>
class AppliedRules {
 public:
  // Inside a branch, clang would merge these stores with those of enter() and index the object at
  // run time, which on AMD puts it in scratch memory.
  FOVEATE_DEVICE void clear() {
    Chain::each([&](auto, int index) { values_[index][0] = values_[index][1] = {}; });
  }

  FOVEATE_DEVICE void enter(const rules::Capture* captures, const RuleRow& row, int half) {
    Chain::each([&]<class Rule>(Rule, int index) {
      values_[index][half] = Rule::enter(captures[index], row.index);
    });
  }

  // The chain's `index`-th, on a cell of the block that starts at `column`.
  template <class Rule>
  FOVEATE_DEVICE rules::Dual<float> apply(int index, const rules::Capture* captures,
                                          const RuleRow& row, int column, Cell cell, float score,
                                          const rules::GraphArguments* graph = nullptr,
                                          const rules::GraphInputs& inputs = {}) const {
    const float ahead =
        static_cast<float>(row.own_column - column) - static_cast<float>(cell.column());
    return Rule::template apply<DeviceMath>(
        score, rules::Site<float>{captures[index], values_[index][cell.half()],
                                  row.index.side == Side::kQuery ? ahead : -ahead, row.index,
                                  column + thread_column() + cell.column(), graph, inputs});
  }

  // The whole of a chain that has neither factors nor a derivative.
  FOVEATE_DEVICE float value(const rules::Capture* captures, const RuleRow& row, int column,
                             Cell cell, float score) const {
    Chain::each([&]<class Rule>(Rule, int index) {
      score = apply<Rule>(index, captures, row, column, cell, score).value;
    });
    return score;
  }

 private:
  rules::RowValues<float> values_[greater(Chain::kCount, 1)][2];
};

}  // namespace foveate::kernels
