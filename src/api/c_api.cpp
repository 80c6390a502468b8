// The C boundary: every exception becomes a status and this thread's message.
#include <string>

#include "api/edition.hpp"
#include "api/guarded.hpp"
#include "api/plan_cache.hpp"
#include "api/planless.hpp"
#include "api/planner.hpp"
#include "cpu/backend.hpp"
#include "foveate/foveate.h"
#include "gpu/jit/nvrtc.hpp"
#include "problem/description.hpp"
#include "problem/error.hpp"
#include "problem/flex.hpp"
#include "problem/fork.hpp"
#include "problem/validate.hpp"

struct foveate_plan {
  foveate::PlanCache::Entry plan;
};

namespace {

// About 2 MB of plans. A plan that falls out is remade in microseconds, as its kernels stay loaded.
constexpr std::size_t kCachedPlans = 1024;

foveate::PlanCache& plan_cache() {
  static foveate::Once<foveate::PlanCache> cache;
  return cache.get([] { return foveate::PlanCache(kCachedPlans, foveate::built_backends()); });
}

using foveate::guarded;
using foveate::last_error;

}  // namespace

const char* foveate_version() { return FOVEATE_VERSION; }

const char* foveate_last_error() { return last_error; }

foveate_status foveate_tensor_init(foveate_tensor* tensor, size_t struct_size, void* data,
                                   foveate_dtype dtype, int32_t rank, const int64_t* shape) {
  return guarded([&] { foveate::init_tensor(tensor, struct_size, data, dtype, rank, shape); });
}

foveate_status foveate_problem_init(foveate_problem* problem, size_t struct_size) {
  return guarded([&] { foveate::init_problem(problem, struct_size); });
}

foveate_status foveate_plan_create(const foveate_problem* problem, foveate_plan** plan) {
  return guarded([&] {
    foveate::require_pointer(static_cast<const void*>(plan), "plan");
    *plan = nullptr;
    foveate::Buffers unused_data;
    *plan = new foveate_plan{plan_cache().get(foveate::describe(problem, unused_data))};
  });
}

foveate_status foveate_warm_up(const foveate_problem* problem) {
  return guarded([&] {
    foveate::Buffers unused_data;
    const foveate::Description description = foveate::describe(problem, unused_data);
    foveate::warm_up(foveate::validate(description), foveate::built_backends());
  });
}

void foveate_plan_destroy(foveate_plan* plan) { delete plan; }

size_t foveate_plan_workspace_size(const foveate_plan* plan) {
  return plan == nullptr ? 0 : plan->plan->workspace_bytes();
}

int32_t foveate_plan_splits(const foveate_plan* plan) {
  return plan == nullptr ? 0 : plan->plan->splits();
}

const char* foveate_plan_summary(const foveate_plan* plan) {
  return plan == nullptr ? "" : plan->plan->summary().c_str();
}

foveate_status foveate_plan_run(const foveate_plan* plan, const foveate_problem* problem,
                                void* workspace, size_t workspace_size, void* stream) {
  return guarded([&] {
    foveate::require_pointer(plan, "plan");
    plan->plan->run(problem, workspace, workspace_size, stream);
  });
}

size_t foveate_plan_step_schedule_size(const foveate_plan* plan) {
  return plan == nullptr ? 0 : plan->plan->step_schedule_bytes();
}

foveate_status foveate_plan_fill_step_schedule(const foveate_plan* plan,
                                               const foveate_problem* problem, void* stream) {
  return guarded([&] {
    foveate::require_pointer(plan, "plan");
    plan->plan->fill_step_schedule(problem, stream);
  });
}

foveate_status foveate_mask_summary_size(const foveate_tensor* mask, size_t* size) {
  return guarded([&] {
    foveate::require_pointer(size, "size");
    *size = foveate::mask_summary_size(mask);
  });
}

foveate_status foveate_mask_summarize(const foveate_tensor* mask, foveate_device_type device_type,
                                      int32_t device_index, int32_t threads, void* summary,
                                      size_t summary_size, void* stream) {
  return guarded([&] {
    foveate::summarize_mask(mask, device_type, device_index, threads, summary, summary_size,
                            stream);
  });
}

foveate_status foveate_merge_problem_init(foveate_merge_problem* problem, size_t struct_size) {
  return guarded([&] { foveate::init_problem(problem, struct_size); });
}

foveate_status foveate_merge(const foveate_merge_problem* problem, void* stream) {
  return guarded([&] { foveate::merge(problem, stream); });
}

foveate_status foveate_flex_init(foveate_flex* flex, size_t struct_size) {
  return guarded([&] { foveate::init_flex(flex, struct_size); });
}

foveate_status foveate_classify_blocks(const foveate_flex* flex, int64_t len_q, int64_t len_k,
                                       const foveate_tensor* states,
                                       foveate_device_type device_type, int32_t device_index,
                                       int32_t threads, void* stream) {
  return guarded([&] {
    foveate::classify_blocks(foveate::read_classification(flex, len_q, len_k, states), device_type,
                             device_index, threads, stream);
  });
}

void foveate_plan_cache_clear() {
  guarded([] { plan_cache().clear(); });
}

foveate_status foveate_add_library_folder(const char* folder) {
  return guarded([&] {
    foveate::require_pointer(folder, "folder");
    foveate::gpu::add_library_folder(folder);
  });
}

foveate_status foveate_system_report(const char** json) {
  return guarded([&] {
    foveate::require_pointer(static_cast<const void*>(json), "json");
    thread_local std::string storage;
    storage = foveate::system_report();
    *json = storage.c_str();
  });
}

foveate_status foveate_measure_cpu(foveate_dtype dtype, int32_t threads, const void* memory,
                                   size_t bytes, double* flop_per_second,
                                   double* bytes_per_second) {
  return guarded([&] {
    foveate::require_pointer(flop_per_second, "flop_per_second");
    foveate::require_pointer(bytes_per_second, "bytes_per_second");
    const foveate::cpu::Limits limits = foveate::cpu::measure_limits(dtype, threads, memory, bytes);
    *flop_per_second = limits.flop_per_second;
    *bytes_per_second = limits.bytes_per_second;
  });
}
