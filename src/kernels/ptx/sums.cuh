// Adding to global memory, with nothing to wait for.
#pragma once

#include "kernels/ptx/thread.cuh"

namespace foveate::ptx {

FOVEATE_DEVICE void add_one(float* to, float x) {
  asm volatile("red.relaxed.gpu.global.add.f32 [%0], %1;" ::"l"(to), "f"(x) : "memory");
}

// Whether add_four exists, which came with CUDA 12.1.
constexpr bool kAddsFour =
    __CUDA_ARCH__ >= 900 && 100 * __CUDACC_VER_MAJOR__ + __CUDACC_VER_MINOR__ >= 1201;

FOVEATE_DEVICE void add_four(float* to, const float (&x)[4]) {
  asm volatile("red.relaxed.gpu.global.add.v4.f32 [%0], {%1,%2,%3,%4};" ::"l"(to), "f"(x[0]),
               "f"(x[1]), "f"(x[2]), "f"(x[3])
               : "memory");
}

}  // namespace foveate::ptx
