#define FOVEATE_TARGET emulated_avx512

#include "cpu/emulated.hpp"

#include "cpu/kernels/product_fp32.hpp"

#include "cpu/kernels/table.hpp"
#include "cpu/variants.hpp"

const foveate::cpu::Kernels foveate::cpu::test::kEmulatedAvx512 =
    emulated_avx512::table("emulated_avx512");
