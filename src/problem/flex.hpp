// Reads a foveate_flex: the little of it that decides a plan, and the rest for each run.
#pragma once

#include "problem/description.hpp"
#include "problem/graph.hpp"
#include "rules/block_classification.hpp"

namespace foveate {

// Checks that the struct can be read, and its graph.
FlexShape describe(const foveate_flex& flex, bool deterministic);

std::string text_of(const FlexShape& shape);

// Throws if the problem can't have its graph, or if the lists are for too few sequences or heads.
void check_flex(const Description& given, const Problem& problem);

// What one run makes of the caller's struct. The map and the sums are in the workspace.
struct BoundFlex {
  rules::GraphArguments arguments;
  rules::BlockLists lists;  // with a mask
  rules::GraphGradients gradients;
};

// The map of a problem whose graph has a mask, without its data.
rules::BlockLists empty_lists_of(const Problem& problem);

// Checks all that a description leaves out.
BoundFlex bind_flex(const Problem& problem, const foveate_flex& flex, void* map,
                    rules::ExactSum* sums);

// A call of foveate_classify_blocks.
struct Classification {
  const graph::Graph* graph;
  rules::GraphArguments arguments;
  rules::BlockClassification blocks;
};

Classification read_classification(const foveate_flex* flex, i64 len_q, i64 len_k,
                                   const foveate_tensor* states);

}  // namespace foveate
