#include "gpu/steps/graph_steps.hpp"

#include "gpu/runtime/target.hpp"
#include "gpu/steps/planned_schedule.hpp"
#include "kernels/small/classify_params.hpp"

namespace foveate::gpu {
namespace {

constexpr int kSmallKernelWarps = kernels::kSmallKernelThreads / 32;

unsigned ctas_for(i64 jobs, int in_cta, i64 most) {
  return static_cast<unsigned>(lesser(ceil_div<i64>(jobs, in_cta), most));
}

}  // namespace

GraphSteps::GraphSteps(GpuPlan& plan)
    : most_ctas_(i64{8} * plan.device.multiprocessors), exact_(plan.problem.flex.exact_sums > 0) {
  const FlexShape& shape = plan.problem.flex;
  if (shape.graph->has_mask()) {
    const rules::BlockLists lists = empty_lists_of(plan.problem);
    map_ = plan.reserve<rules::BlockState>(lists.lines * lists.map.columns);
    map_blocks_ = plan.list(Small::kMapBlocks);
    plan_shared_mask(plan);
  }
  if (shape.graph->learns()) {
    sums_ = plan.reserve<rules::ExactSum>(shape.exact_sums);
    gradients_ = plan.list(Small::kGraphGradients);
  }
}

void GraphSteps::plan_shared_mask(GpuPlan& plan) {
  using rules::SharedMask;
  const Problem& problem = plan.problem;
  const rules::BlockLists lists = empty_lists_of(problem);
  // Fewer scores wouldn't repay the launch.
  constexpr int kFewestHeads = 4;
  constexpr int kFewestTokens = 1024;
  if (!may_share_mask(problem) || lists.heads != 1 || problem.heads < kFewestHeads ||
      std::min(problem.rows_q, problem.rows_k) < kFewestTokens) {
    return;
  }
  const bool by_sequence =
      lists.map.batch_stride != 0 || problem.flex.graph->mask_reads(graph::Op::kBatch);
  planes_ = by_sequence ? problem.sequences : 1;
  const bool by_query = shared_mask_side(problem) == Side::kQuery;
  const int rows = by_query ? problem.rows_q : problem.rows_k;
  lines_ = {ceil_div(rows, SharedMask::kSide), rows, by_query ? problem.rows_k : problem.rows_q};
  const i64 slots = checked_items(i64{planes_} * lines_.lines, SharedMask::kWays);
  mask_words_ = plan.reserve<u32>(slots * SharedMask::kWordsASlot);
  first_columns_ = plan.reserve<int>(slots);
  share_mask_ = plan.list(Small::kShareMask);
}

BoundFlex GraphSteps::begin(const Operands& operands, Launches& launches) const {
  const Buffers& buffers = operands.buffers;
  BoundFlex bound = bind_flex(operands.problem, *buffers.flex, map_.in(buffers), sums_.in(buffers));
  if (map_blocks_ != nullptr) {
    launches.add(*map_blocks_, ctas_for(bound.lists.lines, kSmallKernelWarps, most_ctas_),
                 &bound.lists);
  }
  if (share_mask_ != nullptr) {
    bound.arguments.shared_mask = {mask_words_.in(buffers), first_columns_.in(buffers),
                                   planes_ > 1 ? lines_.lines : 0,
                                   shared_mask_side(operands.problem)};
    launches.add(*share_mask_, planes_ * lines_.lines * lines_.kCtasALine, lines_,
                 &bound.arguments);
  }
  if (gradients_ != nullptr) launch_for_gradients(bound, false, launches);
  return bound;
}

void GraphSteps::finish(const BoundFlex& bound, Launches& launches) const {
  if (exact_) launch_for_gradients(bound, true, launches);
}

void GraphSteps::launch_for_gradients(const BoundFlex& bound, bool finishes,
                                      Launches& launches) const {
  const kernels::GraphGradientParams params{finishes, bound.gradients};
  i64 most = 0;
  for (const auto& gradient : bound.gradients.of) most = greater(most, gradient.elements);
  launches.add(*gradients_, ctas_for(most, kernels::kSmallKernelThreads, most_ctas_), &params);
}

KernelSpec classification_kernel(const graph::Graph& graph, const DeviceInfo& device) {
  return {"foveate_classify_blocks",
          graph.source + graph.bounds_source + "#include \"kernels/small/classify_blocks.cuh\"\n",
          plain_target(device)};
}

void classify_blocks(const Classification& job, int device, void* stream, KernelSource source) {
  using kernels::ClassifyParams;
  ListedKernel listed{classification_kernel(*job.graph, device_for_planning(device)),
                      {ClassifyParams::kThreads, sizeof(ClassifyParams::PartBounds)}};
  load_kernel(device, listed, source);
  constexpr i64 kEnoughCtas = 4096;
  constexpr i64 kMostCtas = 1 << 20;
  const i64 patches = job.blocks.patches();
  const i64 shares =
      clamped<i64>(kEnoughCtas / greater<i64>(patches, 1), 1, ClassifyParams::kMostCtasAPatch);
  const DeviceScope scope(device);
  Launches(stream).add(listed.kernel, ctas_for(patches * shares, 1, kMostCtas),
                       ClassifyParams{job.blocks, static_cast<int>(shares)}, &job.arguments);
}

}  // namespace foveate::gpu
