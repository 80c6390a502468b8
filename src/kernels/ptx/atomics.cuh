// Atomic updates that nobody waits for. Those of integers give the same result in any order.
#pragma once

#include "kernels/ptx/sums.cuh"
#include "kernels/ptx/thread.cuh"

namespace foveate::ptx {

struct Atomics {
  FOVEATE_DEVICE static u32 bits_of(float x) { return __float_as_uint(x); }

  FOVEATE_DEVICE static void add(float* to, float x) {
    asm volatile("red.relaxed.gpu.global.add.f32 [%0], %1;" ::"l"(to), "f"(x));
  }
  FOVEATE_DEVICE static void add(i64* to, i64 x) {
    asm volatile("red.relaxed.gpu.global.add.u64 [%0], %1;" ::"l"(to), "l"(x));
  }
};

FOVEATE_DEVICE void count_in_shared(u32* count) {
  asm volatile("red.relaxed.cta.shared.add.u32 [%0], 1;" ::"r"(shared_address(count)) : "memory");
}

FOVEATE_DEVICE void raise_to(u32* most, u32 x) {
  asm volatile("red.relaxed.gpu.global.max.u32 [%0], %1;" ::"l"(most), "r"(x) : "memory");
}

}  // namespace foveate::ptx
