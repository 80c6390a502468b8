// The small launches that serve an expression graph.
#pragma once

#include "gpu/runtime/loader.hpp"
#include "gpu/steps/plan.hpp"
#include "kernels/common/graph_params.hpp"
#include "problem/flex.hpp"

namespace foveate::gpu {

// For a problem with a graph.
class GraphSteps {
 public:
  explicit GraphSteps(GpuPlan& plan);

  // The first launches of a run: they map the lists of blocks, find the bits of a mask that the
  // heads share, and clear any gradients.
  BoundFlex begin(const Operands& operands, Launches& launches) const;
  // The last, once the gradients have all their terms.
  void finish(const BoundFlex& bound, Launches& launches) const;

 private:
  void plan_shared_mask(GpuPlan& plan);
  void launch_for_gradients(const BoundFlex& bound, bool finishes, Launches& launches) const;

  const Kernel* map_blocks_ = nullptr;
  const Kernel* share_mask_ = nullptr;
  const Kernel* gradients_ = nullptr;
  i64 most_ctas_;
  bool exact_;
  Reserved<rules::BlockState> map_;
  Reserved<rules::ExactSum> sums_;
  // These with share_mask_.
  kernels::ShareMaskParams lines_{};
  int planes_ = 0;
  Reserved<u32> mask_words_;
  Reserved<int> first_columns_;
};

KernelSpec classification_kernel(const graph::Graph& graph, const DeviceInfo& device);
void classify_blocks(const Classification& job, int device, void* stream, KernelSource source);

}  // namespace foveate::gpu
