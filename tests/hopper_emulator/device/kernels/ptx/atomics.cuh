// The host's twin of src/kernels/ptx/atomics.cuh.
#pragma once

#include "kernels/ptx/sums.cuh"
#include "kernels/ptx/thread.cuh"

namespace foveate::ptx {

struct Atomics {
  static u32 bits_of(float x) { return __float_as_uint(x); }
  static void add(float* to, float x) { *to += x; }
  static void add(i64* to, i64 x) { *to = static_cast<i64>(static_cast<u64>(*to) + x); }
};

inline void count_in_shared(u32* count) { ++*count; }
inline void raise_to(u32* most, u32 x) { *most = greater(*most, x); }

}  // namespace foveate::ptx
