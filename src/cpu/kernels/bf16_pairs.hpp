// Operands whose words hold two bf16 that are neighbours along the depth.
#pragma once

#include "cpu/kernels/product.hpp"

namespace foveate::cpu::FOVEATE_TARGET {

constexpr int kPerWord = 2;

// Lane i of the result holds lane i of both arguments.
template <int... kHalf>
FOVEATE_INLINE Floats zip_bf16(Floats a, Floats b, std::integer_sequence<int, kHalf...> /*all*/) {
  using Halves = u16 __attribute__((vector_size(sizeof(Floats))));
  const auto both = as<Halves>(to_bf16_pairs({a, b}));
  return as<Floats>(__builtin_shufflevector(both, both, (kHalf / 2 + kHalf % 2 * kLanes)...));
}

FOVEATE_INLINE void put_along(float* to, Line line) { store(to, to_bf16_pairs(line)); }

FOVEATE_INLINE void put_across(Matrix to, Line first, Line second) {
  constexpr std::make_integer_sequence<int, kPanel> kEachHalf;
  store_line(to.data, {zip_bf16(first.low, second.low, kEachHalf),
                       zip_bf16(first.high, second.high, kEachHalf)});
}

}  // namespace foveate::cpu::FOVEATE_TARGET
