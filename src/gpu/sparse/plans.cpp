#include "gpu/sparse/plans.hpp"

#include "gpu/runtime/target.hpp"
#include "gpu/steps/plan.hpp"

namespace foveate::sparse {

void Launches::add(const gpu::Kernel& kernel, i64 ctas, const void* params,
                   gpu::Start start) const {
  constexpr i64 kMostCtas = 1 << 22;  // AMD counts a grid's threads in 32 bits
  if (ctas == 0) return;
  gpu::runtime().launch(kernel, static_cast<unsigned>(lesser(ctas, kMostCtas)),
                        const_cast<void*>(params), stream_, start);
}

Plan::Plan(const SparseProblem& problem, gpu::DeviceInfo device)
    : problem_(problem), device_(std::move(device)), target_(gpu::plain_target(device_)) {
  using enum Operand;
  const Problem& dense = problem.dense;
  for (const Operand operand : {kQ, kK, kV, kOut, kDout, kDq}) {
    if (!dense.has(operand) || gpu::is_read_apart(dense, operand)) continue;
    gpu::check_strides(dense, operand);
    gpu::check_aligned(dense, problem.buffers, operand);
  }
  if (dense.packed || dense.direction == FOVEATE_BACKWARD) prepare_ = list(Small::kPrepare);
  if (dense.packed) {
    queries_ = room_.reserve<rules::Query>({dense.rows_q});
    disordered_ = room_.reserve<int>({1});
  }
}

std::string Plan::summary() const {
  const auto name = [](const gpu::ListedKernel& listed) {
    return concat(listed.spec.entry, " for ", listed.spec.target);
  };
  return concat("sparse (", joined(kernels, ", ", name), ")");
}

void Plan::run(void* workspace, void* stream) const {
  const gpu::DeviceScope scope(problem_.dense.device_index);
  Buffers buffers = problem_.buffers;
  buffers.stream = stream;
  gpu::check_index_data_if_asked(problem_.dense, buffers);
  Params params{};
  params.operands = operands_;
  params.table = {queries_.in(workspace), disordered_.in(workspace)};
  launch(params, {workspace, stream});
}

void Plan::prepare(const Params& params, const Launches& launches) const {
  if (prepare_ == nullptr) return;
  const i64 threads =
      greater<i64>(params.sums.rows * params.sums.pitch / 4, operands_.rows_q() + 1);
  const i64 ctas =
      lesser<i64>(ceil_div<i64>(threads, kSmallThreads), 8LL * device_.multiprocessors);
  launches.add(*prepare_, ctas, &params);
}

i64 Plan::count_tiles(int rows) const {
  return operands_.all_queries() * operands_.groups * ceil_div(operands_.members(), rows);
}

kernels::Strided<u16> Plan::halfwords(Operand operand) const {
  return gpu::Operands{problem_.dense, problem_.buffers}.halfwords(operand);
}

std::unique_ptr<Plan> plan(const SparseProblem& problem, const gpu::DeviceInfo& device) {
  if (problem.dense.backend == FOVEATE_BACKEND_HOPPER && !takes_wgmma(problem, device)) {
    fail(FOVEATE_UNSUPPORTED,
         "backend is hopper, which needs compute capability 9.0 (H100, H200), a q that isn't "
         "float32, and no FOVEATE_PORTABLE");
  }
  if (problem.pass == SparsePass::kForward) return plan_forward(problem, device);
  if (problem.pass == SparsePass::kTopKeys) return plan_top_keys(problem, device);
  return plan_gradients(problem, device);
}

}  // namespace foveate::sparse
