// Chooses the sparse kernels' configurations, and spells them as source.
#pragma once

#include <cstdint>

#include "kernels/sparse/config.hpp"
#include "problem/gpu.hpp"
#include "problem/sparse_problem.hpp"

namespace foveate::sparse {

constexpr int kMostDim = 576;

// Whether the problem may take kernels that only Hopper runs.
bool takes_wgmma(const SparseProblem& problem, const gpu::DeviceInfo& device);

// Throws FOVEATE_UNSUPPORTED if the device can't serve the problem.
Config configure(const SparseProblem& problem, Pass pass, const gpu::DeviceInfo& device);

// The kernel that a backward one hands over to.
Config key_gradient_after(Config backward, int members);

gpu::ListedKernel kernel_of(const Config& config, const std::string& target);

enum class Small : std::uint8_t { kCombine, kCompact, kPrepare, kRoundSums, kSelect };

gpu::ListedKernel kernel_of(Small kernel, Element element, const std::string& target);

}  // namespace foveate::sparse
