// Dot products of tiles in shared memory. Both headers offer the same names.
#pragma once

#ifdef FOVEATE_SPARSE_WGMMA
#include "kernels/sparse/hopper_dots.cuh"
#else
#include "kernels/sparse/portable_dots.cuh"
#endif
