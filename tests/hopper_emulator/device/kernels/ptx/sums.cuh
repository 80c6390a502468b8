// The host's twin of src/kernels/ptx/sums.cuh.
#pragma once

#include "kernels/ptx/thread.cuh"

namespace foveate::ptx {

inline void add_one(float* to, float x) { *to += x; }

constexpr bool kAddsFour = EMULATED_ARCH >= 90;

inline void add_four(float* to, const float (&x)[4]) {
  aligned<Words>(to);
  for (int i = 0; i < 4; ++i) to[i] += x[i];
}

}  // namespace foveate::ptx
