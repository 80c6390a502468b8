// The CPU's jobs that mostly move memory. `threads` is as in a problem.
#pragma once

#include "problem/append.hpp"
#include "problem/merge.hpp"

namespace foveate {
struct Classification;
}

namespace foveate::cpu {

// Writes k_new and v_new to the cache and, with rotary, the rotated q to the rotated_q_bytes at
// `rotated_q`. The index data must have passed check_index_data.
void append(const Problem& problem, const Buffers& buffers, void* rotated_q, int threads);

// Of q with q_rope after its columns, contiguous.
Layout joined_q_layout(const Problem& problem);
void join_queries(const Problem& problem, const Buffers& buffers, void* joined, int threads);

void merge(const Merge& job, int threads);
void classify_blocks(const Classification& job, int threads);

// Writes the mask's summary to `summary`, and returns its description.
rules::MaskSummary summarize_mask(const Problem& problem, const Buffers& buffers, void* summary,
                                  int threads);

}  // namespace foveate::cpu
