// The kernels of kernels/small that run before and after any family's own.
#pragma once

#include "problem/gpu.hpp"
#include "problem/problem.hpp"

namespace foveate::gpu {

enum class Small : std::uint8_t {
  kAppend,
  kCombineSplits,
  kFinishStep,
  kGraphGradients,
  kMakeStep,
  kMapBlocks,
  kPrepare,
  kShareMask,
  kSinkGradient,
  kSumBiasParts,
  kSummarizeMask
};

ListedKernel small_kernel(Small kernel, const Problem& problem, const std::string& target);

// Whether a pass is worth a rules::SharedMask, given enough tokens and heads, and that mask's rows.
bool may_share_mask(const Problem& problem);
Side shared_mask_side(const Problem& problem);

// Those that come and go with what a manifest's entry leaves open: lengths, splits, parts, the
// schedule, k_new, dsinks, and a mask that the caller summarises.
KernelList optional_small_kernels(const Problem& problem, const DeviceInfo& device,
                                  const std::string& target);

}  // namespace foveate::gpu
