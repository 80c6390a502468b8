// What a matrix product is asked to do. Each product_*.hpp supplies:
//
//   kPerWord     elements in a word of an operand: 1 for fp32, 2 for bf16
//   kUnit        what the rows and the depth of a product must be multiples of
//   kLeftByRows  whether the left operand's words must be adjacent along the depth
//   put_along    stores a line whose lanes run along the depth, as the left operand's do
//   put_across   stores two lines at consecutive depths, as rows of the right operand
//   multiply     the product
//   ProductScope holds whatever state of the core `multiply` needs
//   multiply_in_registers  its innermost loop without the loads; returns the multiply-adds done
#pragma once

#include <cstdint>

#include "cpu/kernels/prefetch.hpp"
#include "cpu/kernels/vector.hpp"

namespace foveate::cpu::FOVEATE_TARGET {

struct Left {
  const float* data;
  i64 row_stride;
  i64 depth_stride;
};

// One panel of left * right, summed in fp32.
struct Product {
  Left left;     // rows x depth
  Matrix right;  // depth x kPanel
  Matrix result;
  int rows;
  int depth;               // in elements
  Ahead* ahead = nullptr;  // to fetch meanwhile
};

enum class Update : std::uint8_t {
  kAssign,      // result = product
  kAccumulate,  // result = result * factors + product, with a factor for each lane
};

}  // namespace foveate::cpu::FOVEATE_TARGET
