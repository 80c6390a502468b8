// The sparse passes' products for AVX2.
#define FOVEATE_TARGET sparse_avx2
#define FOVEATE_LANES 8

#include "cpu/kernels/sparse_products.hpp"

const foveate::cpu::SparseProducts foveate::cpu::kSparseAvx2{"avx2", sparse_avx2::find_dots,
                                                             sparse_avx2::add_sums};
