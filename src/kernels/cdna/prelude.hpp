// The CUDA built-ins that kernels use, for AMD's CDNA chips. It comes before every kernel's source,
// and each other header here takes the place of its namesake in kernels/ptx.
//
// A wave of 64 lanes acts as two warps of 32 threads. Threads are numbered so that what an MFMA
// leaves in a lane is what that thread holds of a Fragment: the four threads of a quad are lanes 16
// apart, and of each 16 lanes the first 8 belong to one warp and the rest to the other.
#pragma once

// NOLINTBEGIN(bugprone-reserved-identifier): the names are CUDA's
#define __device__ __attribute__((device))
#define __host__ __attribute__((host))
#define __global__ __attribute__((global))
#define __forceinline__ inline __attribute__((always_inline))
#define __grid_constant__
#define __launch_bounds__(threads, ...) __attribute__((amdgpu_flat_work_group_size(1, threads)))

namespace foveate::cdna {

struct Index {
  unsigned x;
};

__device__ __forceinline__ unsigned wave_lane() { return __builtin_amdgcn_workitem_id_x() % 64; }

__device__ __forceinline__ Index thread_index() {
  const unsigned lane = wave_lane();
  return {__builtin_amdgcn_workitem_id_x() - lane + lane % 16 * 4 + lane / 16};
}

// The lane of a thread of this warp.
__device__ __forceinline__ unsigned wave_lane_of(unsigned thread) {
  return thread % 4 * 16 + (wave_lane() & 8U) + thread / 4 % 8;
}

__device__ __forceinline__ Index block_count() {
  return {__builtin_amdgcn_grid_size_x() / __builtin_amdgcn_workgroup_size_x()};
}

}  // namespace foveate::cdna

#define threadIdx (::foveate::cdna::thread_index())
#define blockIdx (::foveate::cdna::Index{__builtin_amdgcn_workgroup_id_x()})
#define gridDim (::foveate::cdna::block_count())

#define expf __builtin_expf
#define logf __builtin_logf
#define log2f __builtin_log2f
#define floorf __builtin_floorf
#define fabsf __builtin_fabsf
#define fmaf __builtin_fmaf
#define fmaxf __builtin_fmaxf
#define fminf __builtin_fminf
#define __uint_as_float(bits) __builtin_bit_cast(float, static_cast<unsigned>(bits))
#define __float_as_uint(x) __builtin_bit_cast(unsigned, static_cast<float>(x))

__device__ __forceinline__ void __syncwarp() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}

__device__ __forceinline__ void __syncthreads() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}
// NOLINTEND(bugprone-reserved-identifier)
