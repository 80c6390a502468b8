#define FOVEATE_TARGET emulated_avx512_bf16

#include "cpu/emulated.hpp"

#include "cpu/kernels/product_bf16.hpp"

#include "cpu/kernels/table.hpp"
#include "cpu/variants.hpp"

const foveate::cpu::Kernels foveate::cpu::test::kEmulatedAvx512Bf16 =
    emulated_avx512_bf16::table("emulated_avx512_bf16");
