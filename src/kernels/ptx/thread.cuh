// A thread's place in its warp and CTA, and its registers, memory and grid.
#pragma once

#include "base/device.cuh"

namespace foveate::ptx {

constexpr u32 kAllLanes = ~0U;

FOVEATE_DEVICE int lane() { return static_cast<int>(threadIdx.x % 32); }

// Tells the compiler that all lanes agree, so that it keeps the value in a uniform register and
// trusts branches on it not to split a warp. wgmma needs both.
FOVEATE_DEVICE int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

FOVEATE_DEVICE int warp() { return uniform(static_cast<int>(threadIdx.x / 32)); }

FOVEATE_DEVICE bool any_lane(bool condition) { return __any_sync(kAllLanes, condition) != 0; }

template <class T>
FOVEATE_DEVICE T exchange(T value, int lane_xor) {
  return __shfl_xor_sync(kAllLanes, value, lane_xor);
}

// Bit n is lane n's condition.
FOVEATE_DEVICE u32 ballot(bool condition) { return __ballot_sync(kAllLanes, condition); }
FOVEATE_DEVICE u32 union_of_lanes(u32 bits) {
#if __CUDA_ARCH__ >= 800
  return __reduce_or_sync(kAllLanes, bits);
#else
  for (int step = 1; step < 32; step *= 2) bits |= exchange(bits, step);
  return bits;
#endif
}
FOVEATE_DEVICE int count_bits(u32 bits) { return __popc(bits); }
FOVEATE_DEVICE int lowest_bit(u32 bits) { return __ffs(static_cast<int>(bits)) - 1; }

template <class T>
FOVEATE_DEVICE T from_lane(T value, int source) {
  return __shfl_sync(kAllLanes, value, source);
}

// True in one lane of a converged warp.
FOVEATE_DEVICE bool elect() {
  u32 chosen = 0;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p;}" : "=r"(chosen));
  return chosen != 0;
}

FOVEATE_DEVICE u32 shared_address(const void* pointer) {
  return static_cast<u32>(__cvta_generic_to_shared(pointer));
}

template <class Layout>
FOVEATE_DEVICE Layout& dynamic_shared() {
  extern __shared__ __align__(1024) char memory[];
  return *reinterpret_cast<Layout*>(memory);
}

template <int kCount>
FOVEATE_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

template <int kCount>
FOVEATE_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

// Programmatic dependent launch. Both do nothing in a launch that doesn't use it.
#if __CUDA_ARCH__ >= 900
FOVEATE_DEVICE void let_next_kernel_start() { asm volatile("griddepcontrol.launch_dependents;"); }
FOVEATE_DEVICE void wait_for_previous_kernel() {
  asm volatile("griddepcontrol.wait;" ::: "memory");
}
#else
FOVEATE_DEVICE void let_next_kernel_start() {}
FOVEATE_DEVICE void wait_for_previous_kernel() {}
#endif

// The compiler doesn't know that wgmma uses its registers late. Pinning keeps it from moving their
// reads and writes across a fence or a wait.
FOVEATE_DEVICE void pin(float& x) { asm volatile("" : "+f"(x)::"memory"); }
FOVEATE_DEVICE void pin(u32& x) { asm volatile("" : "+r"(x)::"memory"); }
template <class T>
FOVEATE_DEVICE void pin(T*& x) {
  asm volatile("" : "+l"(x));
}

// The compiler can't tell that this is 0, so an array that it indexes stays in local memory.
FOVEATE_DEVICE int unknown_zero() { return static_cast<int>(blockIdx.y); }

// Sixteen bytes, moved by one instruction.
struct alignas(16) Words {
  u32 word[4];
};

FOVEATE_DEVICE Words words_of(const float* x) {
  return {
      {__float_as_uint(x[0]), __float_as_uint(x[1]), __float_as_uint(x[2]), __float_as_uint(x[3])}};
}

FOVEATE_DEVICE void copy_floats(float* to, const Words& x) {
  FOVEATE_UNROLL
  for (int i = 0; i < 4; ++i) to[i] = __uint_as_float(x.word[i]);
}

FOVEATE_DEVICE Words load_global(const void* pointer) {
  Words x;
  asm volatile("ld.global.L1::no_allocate.v4.b32 {%0,%1,%2,%3}, [%4];"
               : "=r"(x.word[0]), "=r"(x.word[1]), "=r"(x.word[2]), "=r"(x.word[3])
               : "l"(pointer));
  return x;
}

FOVEATE_DEVICE void store_global(void* pointer, const Words& x) {
  asm volatile("st.global.v4.b32 [%0], {%1,%2,%3,%4};" ::"l"(pointer), "r"(x.word[0]),
               "r"(x.word[1]), "r"(x.word[2]), "r"(x.word[3])
               : "memory");
}

// Stores four 8 x 8 matrices; lane 8m + r gives the address of row r of matrix m.
FOVEATE_DEVICE void store_matrices(u32 address, const Words& x) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(address),
               "r"(x.word[0]), "r"(x.word[1]), "r"(x.word[2]), "r"(x.word[3])
               : "memory");
}

// The reverse, with each matrix transposed if asked.
template <bool kTranspose>
FOVEATE_DEVICE Words load_matrices(u32 address) {
  Words x;
  if constexpr (kTranspose) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(x.word[0]), "=r"(x.word[1]), "=r"(x.word[2]), "=r"(x.word[3])
                 : "r"(address));
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(x.word[0]), "=r"(x.word[1]), "=r"(x.word[2]), "=r"(x.word[3])
                 : "r"(address));
  }
  return x;
}

}  // namespace foveate::ptx
