// The arguments of the kernel that classifies a mask's blocks.
#pragma once

#include "rules/block_classification.hpp"

namespace foveate::kernels {

struct ClassifyParams : rules::BlockClassification {
  static constexpr int kThreads = kPatchSide * kPatchSide;
  static constexpr int kMostCtasAPatch = 32;

  int ctas_a_patch;
};

}  // namespace foveate::kernels
