// The latent kernel, with a CTA for a tile.
#pragma once

#include "kernels/hopper/latent/cta.cuh"

namespace foveate::hopper {

static_assert(!kPaired);

extern "C" __global__ void __launch_bounds__(kConfig.warps().threads(), 1)
    foveate_latent(const __grid_constant__ ForwardParams params) {
  run_cta(params);
}

}  // namespace foveate::hopper
