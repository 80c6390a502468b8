// The primitives of the AVX-512 targets in plain C++, so that any machine can test their kernels.
#pragma once

#define FOVEATE_LANES 16
#define FOVEATE_REGISTERS 32
// Emulated vectors are long code, which would take minutes to compile inlined and unrolled.
#define FOVEATE_INLINE inline
#define FOVEATE_UNROLL

#include "cpu/targets/portable.hpp"

namespace foveate::cpu::FOVEATE_TARGET {

inline u32 rounded_to_bf16(float x) {
  const u32 bits = as<u32>(x);
  if ((bits & 0x7fffffffU) > 0x7f800000U) return bits >> 16U | 0x40U;
  return (bits + 0x7fffU + (bits >> 16U & 1U)) >> 16U;
}

[[gnu::noinline]] inline Floats to_bf16_pairs(const Line& line) {
  Bits pairs{};
  for (int i = 0; i < kPanel; ++i) {
    const float value = i < kLanes ? line.low[i] : line.high[i - kLanes];
    pairs[i / 2] |= rounded_to_bf16(value) << (i % 2 * 16);
  }
  return as<Floats>(pairs);
}

[[gnu::noinline]] inline Floats dot_pairs(const Floats& a, const Floats& b, const Floats& c) {
  const Floats odd = as<Floats>(as<Bits>(a) & 0xffff0000U) * as<Floats>(as<Bits>(b) & 0xffff0000U);
  return c + odd + as<Floats>(as<Bits>(a) << 16U) * as<Floats>(as<Bits>(b) << 16U);
}

}  // namespace foveate::cpu::FOVEATE_TARGET
