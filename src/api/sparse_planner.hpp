// The way from a sparse problem to a plan that can run.
//
// sparse_planner.cpp defines these, and nothing else. For a manifest without a sparse module,
// `foveate build` links without_sparse.cpp ahead of the archive of host code, so the linker leaves
// out that file, and the sparse back ends with it.
#pragma once

#include <memory>

#include "foveate/sparse.h"
#include "problem/sparse_problem.hpp"

namespace foveate {

struct PlacedSparsePlan {
  std::unique_ptr<const SparsePlan> plan;
  foveate_device_type device_type;
};

PlacedSparsePlan plan_sparse(const foveate_sparse_problem& given);
PlacedSparsePlan plan_sparse(const foveate_top_keys_problem& given);

}  // namespace foveate
