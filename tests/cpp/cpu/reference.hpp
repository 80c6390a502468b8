// Attention in float64, straight from its definition.
#pragma once

#include <vector>

#include "cpu/case.hpp"

namespace foveate::cpu::test {

// Each result is in the order of Case::each.
struct Expected {
  std::vector<double> out, lse, dq, dk, dv;
};

Expected reference_forward(const Case& given);

// From the out and the LSE that the case holds.
Expected reference_backward(const Case& given);

}  // namespace foveate::cpu::test
