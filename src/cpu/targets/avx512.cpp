// AVX-512 F, BW, DQ and VL.
#define FOVEATE_TARGET avx512

#include "cpu/targets/avx512.hpp"

#include "cpu/kernels/product_fp32.hpp"

#include "cpu/kernels/table.hpp"

const foveate::cpu::Kernels foveate::cpu::kAvx512 = avx512::table("avx512");
