// What the backward pass subtracts from a query's logits and from its dP.
#pragma once

#include "kernels/fragment/lse_delta.cuh"
#include "kernels/fragment/residual.cuh"
#include "kernels/hopper/tile.cuh"

namespace foveate::hopper {

using kernels::RowLseDelta;

template <int kDim>
FOVEATE_DEVICE Both<kernels::RowShare<kDim>> shares_of(const Strided<const u16>& tensor,
                                                       const Both<Row>& rows,
                                                       int first_column = 0) {
  return kernels::both([&](int half) {
    return kernels::RowShare<kDim>(tensor.at(rows[half].position) + first_column, rows[half].used);
  });
}

// The residuals that go with a RowShare of the output.
template <int kDim>
struct ResidualShare {
  kernels::Residuals part[ceil_div(kDim, 32)] = {};

  FOVEATE_DEVICE ResidualShare(const Strided<const char>& tensor, const Row& row,
                               int first_column) {
    if (tensor.data == nullptr || !row.used) return;
    const char* first = tensor.at(row.position) + first_column;
    FOVEATE_UNROLL
    for (int p = 0; p < ceil_div(kDim, 32); ++p) {
      part[p] = kernels::load_residuals<kDim>(first, 32 * p + 4 * kernels::thread_column());
    }
  }
};

template <int kDim>
FOVEATE_DEVICE Both<ResidualShare<kDim>> residuals_of(const RowOperands& operands,
                                                      const Both<Row>& rows, int first_column = 0) {
  return kernels::both(
      [&](int half) { return ResidualShare<kDim>(operands.residuals, rows[half], first_column); });
}

// Also leaves them in the workspace. `find_dots()` gives each row of dO times that of O.
template <class FindDots>
FOVEATE_DEVICE RowLseDelta find_lse_delta(const RowOperands& operands, const Both<Row>& rows,
                                          FindDots find_dots) {
  // These loads branch, so they share a wait with the others only if they come first.
  const Both<kernels::Normalizer> found = kernels::both([&](int half) {
    return kernels::Normalizer(operands.normalizers, rows[half].position, rows[half].used);
  });
  const Both<float> dlse = kernels::both([&](int half) {
    const bool given = rows[half].used && operands.dlse.data != nullptr;
    return given ? *operands.dlse.at(rows[half].position) : 0;
  });
  const Both<float> dots = find_dots();
  RowLseDelta lse_delta;
  FOVEATE_UNROLL
  for (int half = 0; half < 2; ++half) {
    lse_delta.shifts[half] = found[half].shift(operands.normalizers);
    // A row without keys has an infinite LSE, whose gradient may well be NaN.
    lse_delta.deltas[half] = dots[half] - (found[half].has_keys() ? dlse[half] : 0);
    if (rows[half].owned && kernels::thread_column() == 0) {
      lse_delta.publish(operands.statistics, rows[half], half);
    }
  }
  return lse_delta;
}

}  // namespace foveate::hopper
