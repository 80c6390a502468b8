// The vector primitives in plain C++, for any number of lanes.
#pragma once

#include "cpu/kernels/vector_types.hpp"

#if defined(__aarch64__) && FOVEATE_LANES == 4
#include <arm_neon.h>
#elif defined(__SSE2__) && FOVEATE_LANES == 4
#include <emmintrin.h>
#endif

namespace foveate::cpu::FOVEATE_TARGET {

// a * b + c.
FOVEATE_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
#if defined(__aarch64__) && FOVEATE_LANES == 4
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

// Either argument where one is NaN.
FOVEATE_INLINE Floats maximum(Floats a, Floats b) { return a > b ? a : b; }

// Where loads can be folded into arithmetic, this stops the compiler repeating one for each use.
FOVEATE_INLINE Floats in_register(Floats x) { return x; }

// The whole products of the lanes' lower halves.
FOVEATE_INLINE Longs multiply_halves(Longs a, Longs b) {
#if defined(__SSE2__) && FOVEATE_LANES == 4
  return as<Longs>(_mm_mul_epu32(as<__m128i>(a), as<__m128i>(b)));
#else
  return (a & 0xffffffffU) * (b & 0xffffffffU);
#endif
}

FOVEATE_INLINE Bits zero_extend(Shorts x) { return __builtin_convertvector(x, Bits); }
FOVEATE_INLINE Shorts sign_extend(Bytes x) { return __builtin_convertvector(x, Shorts); }

constexpr u32 kHalfRebias = (127U - 15U) << 23U;

inline Floats from_half(Shorts half) {
  const Bits bits = zero_extend(half);
  const Ints size = as<Ints>(bits & 0x7fffU);
  const Bits normal = (as<Bits>(size) << 13U) + kHalfRebias;
  const Bits subnormal = as<Bits>(__builtin_convertvector(size, Floats) * 0x1p-24F);
  const Bits finite = size < 0x0400 ? subnormal : normal;
  return as<Floats>((size < 0x7c00 ? finite : normal + kHalfRebias) | (bits & 0x8000U) << 16U);
}

inline Shorts to_half(Floats x) {
  const Bits size = as<Bits>(x) & 0x7fffffffU;
  const Bits normal = (size - kHalfRebias + 0xfffU + (size >> 13U & 1U)) >> 13U;
  // Floats just above one half are spaced like fp16's subnormals, so the addition rounds.
  const Bits subnormal = as<Bits>(as<Floats>(size) + 0.5F) - as<u32>(0.5F);
  Bits half = as<Floats>(size) < 0x1p-14F ? subnormal : normal;
  half = as<Floats>(size) < 0x1p16F ? half : Bits{} + 0x7c00U;
  half = as<Ints>(size) > 0x7f800000 ? Bits{} + 0x7e00U : half;
  return __builtin_convertvector(half | (as<Bits>(x) >> 16U & 0x8000U), Shorts);
}

}  // namespace foveate::cpu::FOVEATE_TARGET
