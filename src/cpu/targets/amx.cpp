// AVX-512 with AMX's tile registers. Serves bf16 only.
#define FOVEATE_TARGET amx

#include "cpu/targets/avx512.hpp"

// In assembly, because GCC's intrinsics don't tell the optimiser which memory they touch.
namespace foveate::cpu::amx {

FOVEATE_INLINE void tiles_configure(const void* config) {
  asm volatile("ldtilecfg (%0)" : : "r"(config) : "memory");
}

FOVEATE_INLINE void tiles_release() { asm volatile("tilerelease"); }

template <int kTile>
FOVEATE_INLINE void tile_zero() {
  asm volatile("tilezero %%tmm%c0" : : "i"(kTile));
}

template <int kTile>
FOVEATE_INLINE void tile_load(const void* from, i64 stride_bytes) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2"
               :
               : "r"(from), "r"(stride_bytes), "i"(kTile)
               : "memory");
}

template <int kTile>
FOVEATE_INLINE void tile_store(void* to, i64 stride_bytes) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)"
               :
               : "r"(to), "r"(stride_bytes), "i"(kTile)
               : "memory");
}

// C += A B.
template <int kC, int kA, int kB>
FOVEATE_INLINE void tile_multiply() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kC), "i"(kA), "i"(kB));
}

}  // namespace foveate::cpu::amx

#include "cpu/kernels/product_amx.hpp"

#include "cpu/kernels/table.hpp"

const foveate::cpu::Kernels foveate::cpu::kAmx = amx::table("amx");
