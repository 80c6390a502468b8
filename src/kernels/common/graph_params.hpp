// How a graph's arguments reach a kernel, and those of the small kernels that serve a graph.
#pragma once

#include "kernels/common/variant.hpp"
#include "rules/graph_arguments.hpp"
#include "schedule/scheduler.hpp"

namespace foveate::kernels {

// The generated rule. Only a kernel that has one defines it, and FOVEATE_GRAPH before it.
struct Generated;

// They stand before the kernel's own, so that a kernel without a graph needs no room for them.
template <class Params>
struct WithGraph : rules::GraphArguments, Params {};

#ifdef FOVEATE_GRAPH
constexpr bool kHasGraph = true;
#else
constexpr bool kHasGraph = false;
#endif

// What an attention kernel takes.
template <class Params>
using Launched = Either<kHasGraph, WithGraph<Params>, Params>;

// Every family's Params start with a schedule, the size of a query group, and then these.
constexpr auto kScoresOffset =
    round_up(sizeof(schedule::Schedule) + sizeof(int), alignof(ScoreParams));

// For those of a WithGraph.
FOVEATE_SHARED const rules::GraphArguments& graph_of(const ScoreParams& scores) {
  const char* params = reinterpret_cast<const char*>(&scores) - kScoresOffset;
  return reinterpret_cast<const rules::GraphArguments*>(params)[-1];
}

struct ShareMaskParams {
  static constexpr int kCtasALine = 4;

  int lines;  // of one sequence
  int rows;
  int columns;
};

struct GraphGradientParams {
  bool finishes;  // otherwise it clears them
  rules::GraphGradients gradients;
};

}  // namespace foveate::kernels
