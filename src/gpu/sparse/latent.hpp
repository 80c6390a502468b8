// The host's side of kernels/sparse/hopper_forward.cuh.
#pragma once

#include "kernels/sparse/hopper_params.hpp"
#include "problem/gpu.hpp"
#include "problem/sparse_problem.hpp"

namespace foveate::sparse {

// With few heads most of its tile idles, but gathering the keys then takes nearly as long.
bool suits_latent_kernel(const SparseProblem& problem, const gpu::DeviceInfo& device);

gpu::ListedKernel latent_kernel(const SparseProblem& problem);

// What the kernel's tops must be multiplied by to give logits.
float latent_unit(const SparseProblem& problem);

HopperParams latent_params(const SparseProblem& problem, const Params& params, i64 items);

}  // namespace foveate::sparse
