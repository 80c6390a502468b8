// Which problems kernels/hopper/latent serves, and its configuration.
#pragma once

#include "gpu/steps/unsized.hpp"
#include "kernels/hopper/config.hpp"

namespace foveate::hopper {

// The cache's pages and strides must suit TMA too.
bool suits_latent_kernel(const gpu::Unsized& problem);
ForwardConfig latent_config(const gpu::Unsized& problem, bool paired);
bool repays_pairs(const Problem& problem);

}  // namespace foveate::hopper
