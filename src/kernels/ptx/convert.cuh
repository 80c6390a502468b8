// Conversion to FP8.
#pragma once

#include "kernels/ptx/thread.cuh"

namespace foveate::ptx {

// Two e4m3 numbers, rounded to nearest and saturated, in the low half of the word.
FOVEATE_DEVICE u32 pack_e4m3(float low, float high) {
  u16 pair = 0;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
}

}  // namespace foveate::ptx
