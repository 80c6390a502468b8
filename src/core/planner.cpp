#include "core/planner.hpp"

#include <array>
#include <string>

#include "core/error.hpp"

namespace foveate {
namespace {

const char* device_text(foveate_device_type type) {
  return type == FOVEATE_DEVICE_CPU ? "the CPU" : "a CUDA device";
}

void check_requested_backend(const Problem& problem, Backends backends) {
  if (problem.backend == FOVEATE_BACKEND_AUTO) return;
  for (const Backend* backend : backends) {
    if (backend->id != problem.backend) continue;
    if (backend->device_type == problem.device_type) return;
    fail(FOVEATE_INVALID_ARGUMENT, "backend is ", backend->name, ", which runs on ",
         device_text(backend->device_type), ", but the tensors are on ",
         device_text(problem.device_type));
  }
  fail(FOVEATE_INVALID_ARGUMENT, "backend is ", problem.backend,
       ", but it must be a FOVEATE_BACKEND_* value");
}

std::optional<std::string> obstacle_to(const Backend& backend, const Problem& problem) {
  const std::string missing = missing_features(problem, backend.features);
  if (!missing.empty()) return "it doesn't support " + missing;
  return backend.obstacle(problem);
}

}  // namespace

Backends built_backends() {
  static constexpr std::array kBackends{&hopper::kBackend, &portable::kBackend, &cpu::kBackend};
  return kBackends;
}

std::unique_ptr<Plan> make_plan(const Problem& problem, Backends backends) {
  check_requested_backend(problem, backends);
  std::string obstacles;
  for (const Backend* backend : backends) {
    const bool wanted = problem.backend == FOVEATE_BACKEND_AUTO || problem.backend == backend->id;
    if (!wanted || backend->device_type != problem.device_type) continue;
    const std::optional<std::string> obstacle = obstacle_to(*backend, problem);
    if (!obstacle) return backend->plan(problem);
    obstacles += concat(obstacles.empty() ? " " : "; ", backend->name, ": ", *obstacle);
  }
  fail(FOVEATE_UNSUPPORTED, "no back end serves this problem on ", device_text(problem.device_type),
       ".", obstacles);
}

}  // namespace foveate
