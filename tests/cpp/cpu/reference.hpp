// Attention in float64, straight from its definition.
#pragma once

#include <vector>

#include "cpu/case.hpp"

namespace foveate::cpu::test {

struct Expected {
  std::vector<double> out, lse, dq, dk, dv;    // in the order of Case::each
  std::vector<double> weights, dbias, dsinks;  // by Grid::offset_of
  std::vector<double> dbias_magnitudes;        // the same sums, of the terms' absolute values
};

Expected reference_forward(const Case& given);

// From the out and the LSE that the case holds.
Expected reference_backward(const Case& given);

}  // namespace foveate::cpu::test
