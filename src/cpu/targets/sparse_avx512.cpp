// The sparse passes' products for AVX-512.
#define FOVEATE_TARGET sparse_avx512
#define FOVEATE_LANES 16

#include "cpu/kernels/sparse_products.hpp"

const foveate::cpu::SparseProducts foveate::cpu::kSparseAvx512{"avx512", sparse_avx512::find_dots,
                                                               sparse_avx512::add_sums};
