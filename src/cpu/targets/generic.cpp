// Any machine: four lanes, which compilers map to SSE2 or NEON.
#define FOVEATE_TARGET generic
#define FOVEATE_LANES 4
#ifdef __aarch64__
#define FOVEATE_REGISTERS 32
#else
#define FOVEATE_REGISTERS 16
#endif

#include "cpu/targets/portable.hpp"

#include "cpu/kernels/product_fp32.hpp"

#include "cpu/kernels/table.hpp"

const foveate::cpu::Kernels foveate::cpu::kGeneric = generic::table("generic");
