// AVX2 with FMA and F16C.
#define FOVEATE_TARGET avx2
#define FOVEATE_LANES 8
#define FOVEATE_REGISTERS 16

#include <immintrin.h>

#include "cpu/kernels/vector_types.hpp"

namespace foveate::cpu::avx2 {

FOVEATE_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
  return _mm256_fmadd_ps(a, b, c);
}
FOVEATE_INLINE Floats maximum(Floats a, Floats b) { return _mm256_max_ps(a, b); }
FOVEATE_INLINE Floats in_register(Floats x) {
  asm("" : "+v"(x));
  return x;
}
FOVEATE_INLINE Longs multiply_halves(Longs a, Longs b) {
  return as<Longs>(_mm256_mul_epu32(as<__m256i>(a), as<__m256i>(b)));
}
FOVEATE_INLINE Bits zero_extend(Shorts x) {
  return as<Bits>(_mm256_cvtepu16_epi32(as<__m128i>(x)));
}
FOVEATE_INLINE Shorts sign_extend(Bytes x) {
  return as<Shorts>(_mm_cvtepi8_epi16(_mm_cvtsi64_si128(as<i64>(x))));
}
FOVEATE_INLINE Floats from_half(Shorts x) { return _mm256_cvtph_ps(as<__m128i>(x)); }
FOVEATE_INLINE Shorts to_half(Floats x) {
  return as<Shorts>(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

}  // namespace foveate::cpu::avx2

#include "cpu/kernels/product_fp32.hpp"

#include "cpu/kernels/table.hpp"

const foveate::cpu::Kernels foveate::cpu::kAvx2 = avx2::table("avx2");
