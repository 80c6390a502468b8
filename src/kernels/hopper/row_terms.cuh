// What the backward pass subtracts from a query's logits and from its dP.
#pragma once

#include "kernels/common/terms.cuh"
#include "kernels/hopper/tile.cuh"

namespace foveate::hopper {

using kernels::RowTerms;

template <int kDim>
FOVEATE_DEVICE Both<kernels::RowShare<kDim>> shares_of(const Strided<const u16>& tensor,
                                                       const Both<Row>& rows) {
  return kernels::both([&](int half) {
    return kernels::RowShare<kDim>(tensor.at(rows[half].position), rows[half].used);
  });
}

// Also leaves them in the workspace, for the kernels that follow. `find_dots()` gives each row of
// dO times that of O.
template <class FindDots>
FOVEATE_DEVICE RowTerms find_row_terms(const RowOperands& operands, const Both<Row>& rows,
                                       FindDots find_dots) {
  const auto numbers = [&](const Strided<const float>& tensor) {
    return kernels::both([&](int half) {
      return rows[half].used && tensor.data != nullptr ? *tensor.at(rows[half].position) : 0;
    });
  };
  // These loads branch, so they share a wait with the others only if they come first.
  const Both<float> lse = numbers(operands.lse);
  const Both<float> dlse = numbers(operands.dlse);
  const Both<float> dots = find_dots();
  RowTerms terms;
  FOVEATE_UNROLL
  for (int half = 0; half < 2; ++half) {
    terms.shifts[half] = kernels::Shift::from_lse(lse[half]);
    // A row without keys has an infinite LSE, whose gradient may well be NaN.
    const bool has_keys = fabsf(lse[half]) != ptx::infinity();
    terms.deltas[half] = dots[half] - (has_keys ? dlse[half] : 0);
    if (rows[half].owned && kernels::thread_column() == 0) {
      *operands.statistics.shift.at(rows[half].position) = terms.shifts[half].value;
      *operands.statistics.delta.at(rows[half].position) =
          rows[half].faulty ? ptx::not_a_number() : terms.deltas[half];
    }
  }
  return terms;
}

}  // namespace foveate::hopper
