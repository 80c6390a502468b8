// Conversion to FP8.
#pragma once

#include "kernels/common/small_floats.cuh"

namespace foveate::ptx {

// Two e4m3 numbers, rounded to nearest and saturated, in the low half of the word.
FOVEATE_DEVICE u32 pack_e4m3(float low, float high) {
#if __CUDA_ARCH__ < 890
  return kernels::to_e4m3(low) | kernels::to_e4m3(high) << 8U;
#else
  u16 pair = 0;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
#endif
}

// Four, from the lowest byte up.
FOVEATE_DEVICE u32 pack_e4m3(float a, float b, float c, float d) {
  u32 word = 0;
  asm("{.reg .b16 l, h; cvt.rn.satfinite.e4m3x2.f32 l, %2, %1;"
      "cvt.rn.satfinite.e4m3x2.f32 h, %4, %3; mov.b32 %0, {l, h};}"
      : "=r"(word)
      : "f"(a), "f"(b), "f"(c), "f"(d));
  return word;
}

}  // namespace foveate::ptx
