#include "problem/backend.hpp"

#include "problem/error.hpp"

namespace foveate {
namespace {

const char* device_text(foveate_device_type type) {
  return type == FOVEATE_DEVICE_CPU ? "the CPU" : "a CUDA device";
}

bool is_eligible(const Backend& backend, const Problem& problem) {
  const bool wanted = problem.backend == FOVEATE_BACKEND_AUTO || problem.backend == backend.id;
  return wanted && backend.device_type == problem.device_type;
}

std::optional<std::string> objection_of(const Backend& backend, const Problem& problem,
                                        const gpu::DeviceInfo& device) {
  const std::string missing = missing_features(problem, backend.features);
  return missing.empty() ? backend.why_unsupported(problem, device)
                         : "it doesn't support " + missing;
}

}  // namespace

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

const Backend& backend_for(const Problem& problem, const gpu::DeviceInfo& device,
                           Backends backends) {
  std::string reasons;
  for (const Backend* backend : backends) {
    if (!is_eligible(*backend, problem)) continue;
    const std::optional<std::string> reason = objection_of(*backend, problem, device);
    if (!reason) return *backend;
    reasons += concat(reasons.empty() ? " " : "; ", backend->name, ": ", *reason);
  }
  fail(FOVEATE_UNSUPPORTED, "no back end serves this problem on ", device_text(problem.device_type),
       ".", reasons);
}

std::vector<const Backend*> rivals_for(const Problem& problem, const gpu::DeviceInfo& device,
                                       Backends backends) {
  const Backend* first = &backend_for(problem, device, backends);
  std::vector<const Backend*> rivals;
  for (const Backend* backend : backends) {
    if (backend != first && backend->excels != nullptr && is_eligible(*backend, problem) &&
        !objection_of(*backend, problem, device)) {
      rivals.push_back(backend);
    }
  }
  return rivals;
}

const Backend& best_backend_for(const Problem& problem, const gpu::DeviceInfo& device,
                                Backends backends) {
  for (const Backend* backend : backends) {
    if (backend->excels != nullptr && is_eligible(*backend, problem) &&
        backend->excels(problem, device) && !objection_of(*backend, problem, device)) {
      return *backend;
    }
  }
  return backend_for(problem, device, backends);
}

}  // namespace foveate
