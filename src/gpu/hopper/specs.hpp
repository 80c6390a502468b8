// Spells a Hopper kernel's configuration as source.
#pragma once

#include "gpu/jit/compiler.hpp"
#include "kernels/hopper/config.hpp"

namespace foveate::hopper {

constexpr const char* kTarget = "sm_90a";

gpu::KernelSpec spec_of(const ForwardConfig& config);
gpu::KernelSpec spec_of(const DecodeConfig& config);
gpu::KernelSpec spec_of(const QueryGradientConfig& config);
gpu::KernelSpec spec_of(const KeyGradientConfig& config);
gpu::KernelSpec spec_of(const PrePostConfig& config);
gpu::KernelSpec spec_of(const KeyPrePostConfig& config);
gpu::KernelSpec spec_of(const TangentConfig& config);
gpu::KernelSpec spec_of(const ScoreOutputConfig& config);

}  // namespace foveate::hopper
