// The C boundary of foveate/sparse.h.
#include "foveate/sparse.h"

#include <limits>
#include <string>

#include "api/guarded.hpp"
#include "api/sparse_planner.hpp"
#include "problem/description.hpp"
#include "problem/pointers.hpp"

struct foveate_sparse_plan {
  foveate::PlacedSparsePlan placed;
  std::string summary = placed.plan->summary();
};

namespace foveate {
namespace {

template <class Given>
void create_sparse_plan(const Given* problem, foveate_sparse_plan** plan) {
  require_pointer(static_cast<const void*>(plan), "plan");
  *plan = nullptr;
  *plan = new foveate_sparse_plan{plan_sparse(read_struct(problem))};
}

}  // namespace
}  // namespace foveate

foveate_status foveate_sparse_problem_init(foveate_sparse_problem* problem, size_t struct_size) {
  foveate_sparse_problem defaults{};
  defaults.block = 1;
  defaults.scale = std::numeric_limits<double>::quiet_NaN();
  return foveate::guarded([&] { foveate::init_struct(problem, struct_size, defaults); });
}

foveate_status foveate_top_keys_problem_init(foveate_top_keys_problem* problem,
                                             size_t struct_size) {
  foveate_top_keys_problem defaults{};
  defaults.ratio = defaults.block = defaults.causal = 1;
  return foveate::guarded([&] { foveate::init_struct(problem, struct_size, defaults); });
}

foveate_status foveate_sparse_plan_create(const foveate_sparse_problem* problem,
                                          foveate_sparse_plan** plan) {
  return foveate::guarded([&] { foveate::create_sparse_plan(problem, plan); });
}

foveate_status foveate_top_keys_plan_create(const foveate_top_keys_problem* problem,
                                            foveate_sparse_plan** plan) {
  return foveate::guarded([&] { foveate::create_sparse_plan(problem, plan); });
}

void foveate_sparse_plan_destroy(foveate_sparse_plan* plan) { delete plan; }

size_t foveate_sparse_plan_workspace_size(const foveate_sparse_plan* plan) {
  return plan == nullptr ? 0 : plan->placed.plan->workspace_bytes();
}

const char* foveate_sparse_plan_summary(const foveate_sparse_plan* plan) {
  return plan == nullptr ? "" : plan->summary.c_str();
}

foveate_status foveate_sparse_plan_run(const foveate_sparse_plan* plan, void* workspace,
                                       size_t workspace_size, void* stream) {
  return foveate::guarded([&] {
    foveate::require_pointer(plan, "plan");
    foveate::check_stream(plan->placed.device_type, stream);
    foveate::check_room("workspace", workspace, workspace_size,
                        plan->placed.plan->workspace_bytes());
    plan->placed.plan->run(workspace, stream);
  });
}
