// CDNA's twin of kernels/ptx/atomics.cuh.
#pragma once

#include "kernels/ptx/thread.cuh"

namespace foveate::ptx {

struct Atomics {
  FOVEATE_DEVICE static u32 bits_of(float x) { return __float_as_uint(x); }

  FOVEATE_DEVICE static void add(float* to, float x) {
    auto* word = reinterpret_cast<u32*>(to);
    u32 seen = __atomic_load_n(word, __ATOMIC_RELAXED);
    while (!__atomic_compare_exchange_n(word, &seen, bits_of(__uint_as_float(seen) + x), true,
                                        __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
    }
  }
  FOVEATE_DEVICE static void add(i64* to, i64 x) { __atomic_fetch_add(to, x, __ATOMIC_RELAXED); }
};

// No kernel for these chips adds floats atomically.
constexpr bool kAddsFour = false;
__device__ void add_one(float* to, float x);
__device__ void add_four(float* to, const float (&x)[4]);

// NOLINTBEGIN(readability-non-const-parameter): the built-ins write
FOVEATE_DEVICE void count_in_shared(u32* count) { __atomic_fetch_add(count, 1U, __ATOMIC_RELAXED); }

FOVEATE_DEVICE void raise_to(u32* most, u32 x) {
  u32 seen = __atomic_load_n(most, __ATOMIC_RELAXED);
  while (seen < x &&
         !__atomic_compare_exchange_n(most, &seen, x, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
  }
}
// NOLINTEND(readability-non-const-parameter)

}  // namespace foveate::ptx
