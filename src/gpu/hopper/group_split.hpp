// Into how many parts the key-gradient kernel should split a query group.
#pragma once

#include "kernels/hopper/config.hpp"
#include "problem/problem.hpp"

namespace foveate::hopper {

// The copies that KeySums need.
inline int copies_for(const KeyGradientConfig& config, int parts) {
  return config.fused ? 1 : parts;
}

// 1 unless a split pays. `config` is the kernel's without one.
int best_group_parts(const Problem& problem, const KeyGradientConfig& config, int multiprocessors);

}  // namespace foveate::hopper
