#include "gpu/sparse/latent.hpp"

#include "gpu/hopper/latent.hpp"
#include "gpu/hopper/plans.hpp"
#include "gpu/sparse/configs.hpp"

namespace foveate::sparse {

bool suits_latent_kernel(const SparseProblem& problem, const gpu::DeviceInfo& device) {
  const rules::SparseOperands& operands = problem.operands;
  // Its work items are counted in an int.
  return takes_wgmma(problem, device) && problem.values_in_keys() &&
         hopper::latent_config(problem.dense, false).valid() &&
         !gpu::has_unaligned_cache(problem.dense) &&
         operands.all_queries() <= kMaxRows / operands.heads;
}

gpu::ListedKernel latent_kernel(const SparseProblem& problem) {
  // The dense kernel's source, up to the header that holds its entry point.
  gpu::ListedKernel listed = hopper::kernel_of(hopper::latent_config(problem.dense, false));
  std::string& source = listed.spec.source;
  source.resize(source.rfind("#include"));
  source += "#include \"kernels/sparse/hopper_forward.cuh\"\n";
  listed.spec.entry = "foveate_sparse_latent";
  return listed;
}

float latent_unit(const SparseProblem& problem) {
  return gpu::score_params(problem.dense, problem.buffers)
      .unit_of(hopper::latent_config(problem.dense, false).variant);
}

HopperParams latent_params(const SparseProblem& problem, const Params& params, i64 items) {
  HopperParams all{{}, params.compact, static_cast<u32>(items)};
  hopper::ForwardParams& forward = all.forward;
  forward.common.schedule.tiling.pack = problem.operands.members();
  forward.common.scores = gpu::score_params(problem.dense, problem.buffers);
  forward.results = params.results;
  forward.split_results = params.parts.results;
  forward.cp_async.q = gpu::Operands{problem.dense, problem.buffers}.bytes(Operand::kQ);
  forward.q_bytes = 2 * problem.dense.value_dim;
  forward.q_rope = forward.cp_async.q;
  forward.q_rope.data += forward.q_bytes;
  return all;
}

}  // namespace foveate::sparse
