// The CUDA built-ins that kernels use outside kernels/ptx. Comes before every kernel's source.
#pragma once

#include "emulator.hpp"

#define __device__
#define __forceinline__ inline
#define __global__ __attribute__((visibility("default")))
#define __launch_bounds__(...)
// Must follow a kernel's `void`. It ends that declaration, tells the driver, and starts afresh.
#define __cluster_dims__(x, y, z)                                    \
  never_defined();                                                   \
  extern "C" __global__ const unsigned blocks_a_cluster = x * y * z; \
  extern "C" __global__ void

#define threadIdx (::foveate::emulator::place->thread)
#define blockIdx (::foveate::emulator::place->block)
#define blockDim (::foveate::emulator::place->threads)
#define gridDim (::foveate::emulator::place->blocks)

#define expf __builtin_expf
#define logf __builtin_logf
#define log2f __builtin_log2f
#define floorf __builtin_floorf
#define fabsf __builtin_fabsf
#define fmaf __builtin_fmaf
#define fmaxf __builtin_fmaxf
#define fminf __builtin_fminf

inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline void __syncwarp() { foveate::emulator::meet("__syncwarp"); }
inline void __syncthreads() { foveate::emulator::named_barrier(0, blockDim.x, true); }
