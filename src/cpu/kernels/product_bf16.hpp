// Products by the vector instruction that multiplies pairs of bf16.
#pragma once

#include "cpu/kernels/bf16_pairs.hpp"

namespace foveate::cpu::FOVEATE_TARGET {

FOVEATE_INLINE Floats product_step(Floats a, Floats b, Floats sum) { return dot_pairs(a, b, sum); }

}  // namespace foveate::cpu::FOVEATE_TARGET

#include "cpu/kernels/product_registers.hpp"
