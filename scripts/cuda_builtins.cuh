// Declares what NVRTC gives every kernel, so that clang can parse one without the CUDA toolkit.
#pragma once
#pragma clang system_header

#define __CUDACC_VER_MAJOR__ 13
#define __CUDACC_VER_MINOR__ 0
#define __host__ __attribute__((host))
#define __device__ __attribute__((device))
#define __global__ __attribute__((global))
#define __shared__ __attribute__((shared))
#define __grid_constant__ __attribute__((grid_constant))
#define __forceinline__ inline
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __launch_bounds__(...) __attribute__((launch_bounds(__VA_ARGS__)))
#define __cluster_dims__(...)

// As NVRTC's --device-as-default-execution-space.
#pragma clang force_cuda_host_device begin

struct uint3 {
  unsigned x, y, z;
};
extern const __device__ uint3 threadIdx, blockIdx, blockDim, gridDim;

void __syncwarp();
int __any_sync(unsigned lanes, int condition);
unsigned __ballot_sync(unsigned lanes, int condition);
unsigned __reduce_or_sync(unsigned lanes, unsigned bits);
template <class T>
T __shfl_sync(unsigned lanes, T value, int source);
template <class T>
T __shfl_xor_sync(unsigned lanes, T value, int lane_xor);
int atomicAdd(int* sum, int value);
unsigned atomicAdd(unsigned* sum, unsigned value);
int atomicMin(int* least, int value);
int atomicCAS(int* place, int expected, int value);
unsigned long __cvta_generic_to_shared(const void* pointer);

int __clz(int bits);
int __ffs(int bits);
int __popc(unsigned bits);
unsigned __byte_perm(unsigned low, unsigned high, unsigned which);
unsigned __funnelshift_lc(unsigned low, unsigned high, unsigned shift);
unsigned __float_as_uint(float x);
float __int_as_float(int bits);
float __uint_as_float(unsigned bits);

float __fmul_rn(float a, float b);
float expf(float x);
float fabsf(float x);
float floorf(float x);
float fmaf(float a, float b, float c);
float fmaxf(float a, float b);
float fminf(float a, float b);
float logf(float x);
float log2f(float x);
float tanhf(float x);
