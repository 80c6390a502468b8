// What the planner asks of a back end, and how it chooses one.
#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "problem/features.hpp"
#include "problem/gpu.hpp"
#include "problem/problem.hpp"

namespace foveate {

// Immutable once its kernels are loaded, so that any number of threads and streams can run it.
class Plan {
 public:
  Plan() = default;
  Plan(const Plan&) = delete;
  Plan& operator=(const Plan&) = delete;
  virtual ~Plan() = default;

  virtual std::size_t workspace_bytes() const = 0;
  virtual std::string summary() const = 0;
  // The most parts into which a sequence's keys may be cut.
  virtual int splits() const { return 1; }
  // Allocates nothing. Whatever it throws about its arguments, it throws before writing anything.
  virtual void run(const Buffers& buffers) const = 0;

  // Of a scheduled problem. Filling has no workspace, and reads only the int32 operands.
  virtual std::size_t step_schedule_bytes() const { return 0; }
  virtual void fill_step_schedule(const Buffers& /*buffers*/) const {}

  // Planning only lists them. They must be loaded before a run.
  gpu::KernelList kernels;
};

// A GPU back end's functions depend on their arguments alone. The CPU's ignore `device`.
struct Backend {
  template <class Result>
  using Query = Result (*)(const Problem& problem, const gpu::DeviceInfo& device);

  const char* name;
  foveate_backend id;
  foveate_device_type device_type;
  // What keeps the back end from serving the problem, or nothing if it can.
  Query<std::optional<std::string>> why_unsupported;
  Query<std::unique_ptr<Plan>> plan;
  // The planner keeps from it any problem that uses another.
  Features features{};
  // The kernels of all the problems that share this one's manifest entry, with repeats. Null on the
  // CPU.
  Query<gpu::KernelList> list_kernels = nullptr;
  // Whether the problem has sizes at which it beats the back ends before it, and what list_kernels
  // gives for those sizes alone. Null if there are none.
  Query<bool> excels = nullptr;
  Query<gpu::KernelList> list_where_it_excels = nullptr;
};

// The fastest first.
using Backends = std::span<const Backend* const>;

// Throws if the problem names a back end that isn't among them, or is for another kind of device.
void check_requested_backend(const Problem& problem, Backends backends);

// The first that serves the problem. If none does, says what stops each.
const Backend& backend_for(const Problem& problem, const gpu::DeviceInfo& device,
                           Backends backends);

// Those after it that serve the problem too, and excel at some sizes.
std::vector<const Backend*> rivals_for(const Problem& problem, const gpu::DeviceInfo& device,
                                       Backends backends);

// A rival that excels at the problem's own sizes, or else the first.
const Backend& best_backend_for(const Problem& problem, const gpu::DeviceInfo& device,
                                Backends backends);

}  // namespace foveate
