#include "gpu/steps/small_kernels.hpp"

#include "gpu/runtime/target.hpp"
#include "gpu/steps/variant.hpp"
#include "kernels/common/params.hpp"
#include "kernels/small/append_params.hpp"
#include "kernels/small/step_params.hpp"
#include "kernels/small/summarize_mask_params.hpp"
#include "problem/error.hpp"
#include "problem/graph.hpp"

namespace foveate::gpu {

ListedKernel small_kernel(Small kernel, const Problem& problem, const std::string& target) {
  using namespace kernels;
  const auto listed = [&](const std::string& name, const std::string& preamble = "",
                          Kernel launched = {kSmallKernelThreads, kSmallKernelSharedBytes}) {
    const std::string source = preamble + "#include \"kernels/small/" + name + ".cuh\"\n";
    return ListedKernel{{"foveate_" + name, source, target}, launched};
  };
  const Element element = element_of(problem.dtype);
  switch (kernel) {
    case Small::kAppend:
      return listed("append", precision_preamble(element),
                    {AppendParams::kThreads, AppendParams::kSharedBytes});
    case Small::kCombineSplits:
      return listed("combine_splits", element_preamble(element));
    case Small::kFinishStep:
      return listed("finish_step", element_preamble(element),
                    {kSmallKernelThreads, FinishStepParams::kSharedBytes});
    case Small::kGraphGradients:
      return listed("graph_gradients");
    case Small::kMapBlocks:
      return listed("map_blocks");
    case Small::kMakeStep:
      return listed("make_step");
    case Small::kPrepare:
      return listed("prepare");
    case Small::kShareMask:
      return listed("share_mask", concat(precision_preamble(element), problem.flex.graph->source,
                                         "constexpr foveate::Side kRowSide{",
                                         static_cast<int>(shared_mask_side(problem)), "};\n"));
    case Small::kSinkGradient:
      return listed("sink_gradient");
    case Small::kSumBiasParts:
      return listed("sum_bias_parts", element_preamble(element));
    default:
      return listed("summarize_mask", "",
                    {SummarizeMaskParams::kThreads, SummarizeMaskParams::kSharedBytes});
  }
}

bool may_share_mask(const Problem& problem) {
  const graph::Graph* graph = problem.flex.graph;
  return graph != nullptr && graph->shares_mask();
}

Side shared_mask_side(const Problem& problem) {
  return problem.direction == FOVEATE_FORWARD ? Side::kQuery : Side::kKey;
}

KernelList optional_small_kernels(const Problem& problem, const DeviceInfo& device,
                                  const std::string& target) {
  KernelList kernels;
  const auto add = [&](bool possible, Small kernel, const std::string& compiled_for) {
    if (possible) kernels.push_back(small_kernel(kernel, problem, compiled_for));
  };
  const bool forward = problem.direction == FOVEATE_FORWARD;
  const bool backward = problem.direction == FOVEATE_BACKWARD;
  add(true, Small::kPrepare, target);
  add(problem.cached(), Small::kAppend, target);
  add(forward && !problem.has(Operand::kKeyScores), Small::kCombineSplits, target);
  add(backward && problem.has(Operand::kSinks), Small::kSinkGradient, target);
  add(backward && problem.has(Operand::kDbias), Small::kSumBiasParts, target);
  add(may_share_mask(problem), Small::kShareMask, target);
  add(problem.has(Operand::kMask), Small::kSummarizeMask, plain_target(device));
  return kernels;
}

}  // namespace foveate::gpu
