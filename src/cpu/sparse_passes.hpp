// The sparse passes, as each of a team's threads walks them.
#pragma once

#include "cpu/sparse_scratch.hpp"
#include "cpu/team.hpp"

namespace foveate::cpu {

void attend_sparsely(SparseScratch& scratch, Worker& worker);

// The memory that a backward pass's threads share, and how they divide the keys.
struct SparseGradientSums {
  double* keys;            // for each row of each KV head, dK and then dV
  HeadSummary* summaries;  // for each head of each query
  int key_parts;
};

// Of attention, or of an indexer's scores.
void differentiate_sparsely(SparseScratch& scratch, Worker& worker, const SparseGradientSums& sums);

// A thread's own room for one list, with an element for each of a sequence's keys.
struct Candidates {
  float* scores;
  u64* ranks;
};

void find_top_keys(SparseScratch& scratch, Worker& worker, const Candidates& candidates);

}  // namespace foveate::cpu
