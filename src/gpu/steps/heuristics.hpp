// Whether a backward pass should add to dQ from its key-gradient kernel, in any family.
#pragma once

#include "problem/problem.hpp"

namespace foveate::gpu {

// Fusing saves two of seven products. It costs two passes over `sum_floats` of workspace, which a
// query repays by seeing `fewest_keys`, and the order of the sums varies.
inline bool repays_fusing(const Problem& problem, int fewest_keys, i64 sum_floats) {
  // The sums are padded. With each row's pivot, they may take the room of fp32 dQ and dK, which
  // leaves dV's for tables.
  const i64 queries = i64{problem.batch_entries()} * problem.rows_q * problem.heads;
  const i64 keys = i64{problem.batch_entries()} * problem.rows_k * problem.kv_heads;
  if (problem.deterministic || sum_floats + queries > (queries + keys) * problem.head_dim)
    return false;
  // Packed lengths vary, and most of the work is in the long ones: at about twice the mean.
  const int sequences = problem.packed ? greater(ceil_div(problem.sequences, 2), 1) : 1;
  const rules::Visibility typical{problem.band, problem.rows_q / sequences,
                                  problem.rows_k / sequences};
  return typical.typical_partners(Side::kQuery) >= fewest_keys;
}

}  // namespace foveate::gpu
