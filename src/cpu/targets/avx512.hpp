// The primitives of the three AVX-512 targets.
#pragma once

#define FOVEATE_LANES 16
#define FOVEATE_REGISTERS 32

#include <immintrin.h>

#include "cpu/kernels/vector_types.hpp"

namespace foveate::cpu::FOVEATE_TARGET {

// The masked forms compile to the plain instructions, and spare a false warning in GCC 12.
constexpr __mmask16 kEveryLane = 0xffff;

FOVEATE_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
  return _mm512_fmadd_ps(a, b, c);
}
FOVEATE_INLINE Floats maximum(Floats a, Floats b) { return _mm512_maskz_max_ps(kEveryLane, a, b); }
FOVEATE_INLINE Floats in_register(Floats x) {
  asm("" : "+v"(x));
  return x;
}
FOVEATE_INLINE Longs multiply_halves(Longs a, Longs b) {
  return as<Longs>(_mm512_maskz_mul_epu32(0xff, as<__m512i>(a), as<__m512i>(b)));
}
FOVEATE_INLINE Bits zero_extend(Shorts x) {
  return as<Bits>(_mm512_maskz_cvtepu16_epi32(kEveryLane, as<__m256i>(x)));
}
FOVEATE_INLINE Shorts sign_extend(Bytes x) {
  return as<Shorts>(_mm256_cvtepi8_epi16(as<__m128i>(x)));
}
FOVEATE_INLINE Floats from_half(Shorts x) {
  return _mm512_maskz_cvtph_ps(kEveryLane, as<__m256i>(x));
}
FOVEATE_INLINE Shorts to_half(Floats x) {
  return as<Shorts>(_mm512_maskz_cvtps_ph(kEveryLane, x, _MM_FROUND_TO_NEAREST_INT));
}

#ifdef __AVX512BF16__
// The line's 32 values in order, rounded to bf16.
FOVEATE_INLINE Floats to_bf16_pairs(Line line) {
  return as<Floats>(_mm512_cvtne2ps_pbh(line.high, line.low));
}

// c plus the dot product of the two bf16 in each lane of a with the two in b.
FOVEATE_INLINE Floats dot_pairs(Floats a, Floats b, Floats c) {
  return _mm512_dpbf16_ps(c, as<__m512bh>(a), as<__m512bh>(b));
}
#endif

}  // namespace foveate::cpu::FOVEATE_TARGET
