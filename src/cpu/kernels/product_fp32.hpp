// Products of fp32 operands, to which every dtype is widened.
#pragma once

#include "cpu/kernels/product.hpp"

namespace foveate::cpu::FOVEATE_TARGET {

constexpr int kPerWord = 1;

FOVEATE_INLINE void put_along(float* to, Line line) { store_line(to, line); }

FOVEATE_INLINE void put_across(Matrix to, Line first, Line second) {
  store_line(to.row(0), first);
  store_line(to.row(1), second);
}

FOVEATE_INLINE Floats product_step(Floats a, Floats b, Floats sum) {
  return multiply_add(a, b, sum);
}

}  // namespace foveate::cpu::FOVEATE_TARGET

#include "cpu/kernels/product_registers.hpp"
