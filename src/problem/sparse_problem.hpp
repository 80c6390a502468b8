// A validated problem of sparse attention or of an indexer, and what a back end makes of one.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include "problem/problem.hpp"
#include "rules/sparse_operands.hpp"

namespace foveate {

enum class SparsePass : std::uint8_t { kForward, kBackward, kTopKeys, kScoreGradient };

struct SparseProblem {
  SparsePass pass = SparsePass::kForward;
  // All that it has in common with dense attention, whose checks of index data then serve it.
  Problem dense;
  Buffers buffers;
  rules::SparseOperands operands;

  bool has_mass = false;
  bool weighted = false;  // an indexer with weights
  bool scaled_rows = false;
  std::size_t score_bytes = 0;

  bool values_in_keys() const { return !dense.has(Operand::kV); }
  bool separate_dv() const { return dense.has(Operand::kDv); }
};

class SparsePlan {
 public:
  virtual ~SparsePlan() = default;

  virtual std::size_t workspace_bytes() const = 0;
  virtual std::string summary() const = 0;
  virtual void run(void* workspace, void* stream) const = 0;
};

}  // namespace foveate
