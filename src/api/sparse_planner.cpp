#include "api/sparse_planner.hpp"

#include "api/edition.hpp"
#include "cpu/sparse_plan.hpp"
#include "gpu/runtime/loader.hpp"
#include "gpu/sparse/plans.hpp"
#include "problem/sparse_reader.hpp"

namespace foveate {
namespace {

PlacedSparsePlan plan_on_its_device(const SparseProblem& problem) {
  const Problem& dense = problem.dense;
  PlacedSparsePlan placed{nullptr, dense.device_type};
  const auto entry = [&] { return aot::entry_of(problem); };
  serve({dense.device_type, dense.device_index}, entry, [&] {
    if (dense.device_type == FOVEATE_DEVICE_CPU) {
      placed.plan = cpu::plan_sparse(problem);
      return;
    }
    auto plan = sparse::plan(problem, gpu::device_for_planning(dense.device_index));
    gpu::load_kernels(dense.device_index, plan->kernels, fetch_kernel);
    placed.plan = std::move(plan);
  });
  return placed;
}

}  // namespace

PlacedSparsePlan plan_sparse(const foveate_sparse_problem& given) {
  return plan_on_its_device(validate(given));
}

PlacedSparsePlan plan_sparse(const foveate_top_keys_problem& given) {
  return plan_on_its_device(validate(given));
}

}  // namespace foveate
