// Chooses each Hopper kernel's tiles, and spells the choice as a kernel spec. Needs no GPU.
#pragma once

#include "core/problem.hpp"
#include "gpu/compiler.hpp"
#include "kernels/hopper/config.hpp"

namespace foveate::hopper {

constexpr int kMostDim = 256;
constexpr const char* kTarget = "sm_90a";

ForwardConfig forward_config(const Problem& problem);
QueryGradientConfig query_gradient_config(const Problem& problem);
KeyGradientConfig key_gradient_config(const Problem& problem);

gpu::KernelSpec spec_of(const ForwardConfig& config);
gpu::KernelSpec spec_of(const QueryGradientConfig& config);
gpu::KernelSpec spec_of(const KeyGradientConfig& config);

}  // namespace foveate::hopper
