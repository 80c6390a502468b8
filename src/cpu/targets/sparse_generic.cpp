// The sparse passes' products for any machine.
#define FOVEATE_TARGET sparse_generic
#define FOVEATE_LANES 4

#include "cpu/kernels/sparse_products.hpp"

const foveate::cpu::SparseProducts foveate::cpu::kSparseGeneric{
    "generic", sparse_generic::find_dots, sparse_generic::add_sums};
