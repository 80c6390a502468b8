// The last step of a row of the forward pass, once all its keys are in.
#pragma once

#include "kernels/common/params.hpp"
#include "kernels/common/rows.cuh"
#include "kernels/common/softmax.cuh"

namespace foveate::kernels {

// Adds the sink, writes the LSE if `writer`, and says how to normalise the row's sum.
FOVEATE_DEVICE Finish end_row(const Results& results, const Row& row, rules::Mass mass,
                              bool writer) {
  const bool has_keys = mass.sum != 0;
  float factor = 1;
  if (results.sinks.given()) {
    const float sink = *results.sinks.at<float>(0, row.position.head);
    const rules::Blend joined = rules::blend(mass, {sink, 1}, natural_exp);
    mass = joined.mass;
    factor = joined.first;
  }
  if (writer && row.owned && results.lse.data != nullptr) {
    const float lse = row.used ? mass.top + ptx::log2(mass.sum) * rules::kLn2 : -ptx::infinity();
    *results.lse.at(row.position) = row.faulty ? ptx::not_a_number() : lse;
  }
  return {row, factor * ptx::reciprocal(mass.sum), has_keys};
}

}  // namespace foveate::kernels
