// Sparse attention and the indexer on the CPU.
#pragma once

#include <memory>

#include "problem/sparse_problem.hpp"

namespace foveate::cpu {

std::unique_ptr<SparsePlan> plan_sparse(const SparseProblem& problem);

}  // namespace foveate::cpu
