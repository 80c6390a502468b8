// The latent kernel, with a cluster of two CTAs for a tile.
#pragma once

#include "kernels/hopper/latent/cta.cuh"

namespace foveate::hopper {

static_assert(kPaired);

extern "C" __global__ void __cluster_dims__(2, 1, 1) __launch_bounds__(kConfig.warps().threads(), 1)
    foveate_latent_pair(const __grid_constant__ ForwardParams params) {
  run_cta(params);
}

}  // namespace foveate::hopper
