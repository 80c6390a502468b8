// AVX-512 with the bf16 dot product. Serves bf16 only.
#define FOVEATE_TARGET avx512_bf16

#include "cpu/targets/avx512.hpp"

#include "cpu/kernels/product_bf16.hpp"

#include "cpu/kernels/table.hpp"

const foveate::cpu::Kernels foveate::cpu::kAvx512Bf16 = avx512_bf16::table("avx512_bf16");
