// The last step of a row of the forward pass, once all its keys are in.
#pragma once

#include "kernels/common/params.hpp"
#include "kernels/fragment/rows.cuh"
#include "kernels/fragment/softmax.cuh"

namespace foveate::kernels {

class RowEnd {
 public:
  FOVEATE_DEVICE RowEnd(rules::SoftmaxState of_keys, Units units)
      : state_{ptx::rounded_product(of_keys.top, units.natural), of_keys.sum},
        top_(of_keys.top),
        has_keys_(of_keys.sum != 0) {}

  // If the results have sinks.
  FOVEATE_DEVICE void add_sink(const Results& results, const Row& row, Units units) {
    const float sink = *results.sinks.at<float>(0, row.position.head);
    const float as_top = clamped(sink * ptx::reciprocal(units.natural), rules::kLowestFloat32,
                                 -rules::kLowestFloat32);
    top_ = sink > state_.top ? as_top : top_;
    const rules::Combination joined = rules::combine(state_, {sink, 1}, natural_exp);
    state_ = joined.state;
    factor_ = joined.first;
  }

  // If they have an LSE. Any state goes with it.
  FOVEATE_DEVICE void write(const Results& results, const Row& row) const {
    if (!row.owned) return;
    const float log_sum = ptx::log2(state_.sum) * rules::kLn2;
    const float lse = row.used ? state_.top + log_sum : -ptx::infinity();
    *results.lse.at(row.position) = row.faulty ? ptx::not_a_number() : lse;
    if (results.states.top.data == nullptr) return;
    float* state = results.states.top.at(row.position);
    *state = row.used ? top_ : -ptx::infinity();
    state[results.states.to_log_sum] = row.used ? log_sum : -ptx::infinity();
  }

  // How to normalise the row's sum.
  FOVEATE_DEVICE Finish finish(const Row& row) const {
    return {row, factor_ * ptx::reciprocal(state_.sum), has_keys_};
  }

 private:
  rules::SoftmaxState state_;  // in natural units
  float top_;                  // in the kernel's
  float factor_ = 1;
  bool has_keys_;
};

// `of_keys` has the row's true top, which passes over NaN.
FOVEATE_DEVICE void write_max_score(const Results& results, const Row& row,
                                    rules::SoftmaxState of_keys, Units units) {
  if (!row.owned) return;
  const float top =
      of_keys.sum > 0 ? ptx::rounded_product(of_keys.top, units.natural) : of_keys.sum;
  const float score = row.used && of_keys.sum != 0 ? top : -ptx::infinity();
  *results.max_scores.at(row.position) = row.faulty ? ptx::not_a_number() : score;
}

FOVEATE_DEVICE Finish end_row(const Results& results, const Row& row, rules::SoftmaxState of_keys,
                              Units units, bool writer) {
  RowEnd end(of_keys, units);
  if (results.sinks.given()) end.add_sink(results, row, units);
  if (writer && results.lse.data != nullptr) end.write(results, row);
  return end.finish(row);
}

// The same for two, which share the branches.
FOVEATE_DEVICE Both<Finish> end_rows(const Results& results, const Both<Row>& rows,
                                     const Both<rules::SoftmaxState>& of_keys, Units units,
                                     bool writer) {
  RowEnd ends[2] = {{of_keys[0], units}, {of_keys[1], units}};
  if (results.sinks.given()) {
    ends[0].add_sink(results, rows[0], units);
    ends[1].add_sink(results, rows[1], units);
  }
  if (writer && results.lse.data != nullptr) {
    ends[0].write(results, rows[0]);
    ends[1].write(results, rows[1]);
  }
  return both([&](int half) { return ends[half].finish(rows[half]); });
}

}  // namespace foveate::kernels
