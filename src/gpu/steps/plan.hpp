// What every plan on a GPU is made of: pieces of workspace, listed kernels, and their launches.
#pragma once

#include <cstddef>
#include <functional>
#include <initializer_list>
#include <string>
#include <utility>
#include <vector>

#include "gpu/runtime/runtime.hpp"
#include "gpu/steps/operands.hpp"
#include "gpu/steps/small_kernels.hpp"
#include "kernels/common/graph_params.hpp"
#include "kernels/common/params.hpp"
#include "problem/backend.hpp"

namespace foveate::gpu {

// A piece of a plan's workspace.
template <class T>
struct Reserved {
  std::size_t offset = 0;

  T* in(const Buffers& buffers) const {
    return reinterpret_cast<T*>(static_cast<char*>(buffers.workspace) + offset);
  }
};

// The launches of one run. Each starts under the end of the one before.
class Launches {
 public:
  explicit Launches(void* stream) : stream_(stream) {}

  void add(const Kernel& kernel, unsigned ctas, const void* params) {
    if (ctas == 0) return;  // the driver calls an empty grid an error
    runtime_.launch(kernel, ctas, const_cast<void*>(params), stream_, start_);
    start_ = Start::kOverlapPrevious;
  }
  // For a kernel that is compiled with the problem's graph, if that has one.
  template <class Params>
  void add(const Kernel& kernel, unsigned ctas, const Params& params,
           const rules::GraphArguments* graph) {
    if (graph == nullptr) return add(kernel, ctas, &params);
    const kernels::WithGraph<Params> both{*graph, params};
    static_assert(sizeof both <= 4096, "the most that every GPU takes");
    if constexpr (requires { params.common; }) {
      static_assert(offsetof(Params, common.scores) == kernels::kScoresOffset);
    }
    add(kernel, ctas, &both);
  }
  // The next launch starts only once the last has ended.
  void drain() { start_ = Start::kAfterPrevious; }

 private:
  const Runtime& runtime_ = runtime();
  void* stream_;
  Start start_ = Start::kAfterPrevious;
};

// With FOVEATE_CHECK=1, waits for the stream, copies the index vectors to the host, checks them and
// passes them on. Does nothing otherwise, or while the stream is capturing. Needs a DeviceScope.
void check_index_data_if_asked(const Problem& problem, const Buffers& buffers,
                               const std::function<void(const Buffers&)>& use = Ignore{});

class GpuPlan : public Plan {
 public:
  GpuPlan(const Problem& posed, DeviceInfo info, std::string kernels_target)
      : problem(posed), device(std::move(info)), target(std::move(kernels_target)) {
    for (const Operand operand : kMatrices) {
      if (problem.has(operand) && !is_read_apart(problem, operand)) require_alignment(operand);
    }
  }

  // While the plan is made, its steps say with these what they need.
  template <class T>
  Reserved<T> reserve(std::size_t count) {
    const std::size_t offset = round_up<std::size_t>(bytes_, FOVEATE_WORKSPACE_ALIGNMENT);
    bytes_ = offset + count * sizeof(T);
    return {offset};
  }
  const Kernel* list(ListedKernel listed) {
    return &kernels.emplace_back(std::move(listed)).kernel;
  }
  const Kernel* list(Small kernel) { return list(small_kernel(kernel, problem, target)); }
  void require_alignment(Operand operand) { aligned_.push_back(operand); }
  void require_tables() {
    if (prepare_ == nullptr) prepare_ = list(Small::kPrepare);
  }

  std::size_t workspace_bytes() const final { return bytes_; }

  void run(const Buffers& buffers) const final {
    for (const Operand operand : aligned_) check_aligned(problem, buffers, operand);
    const DeviceScope scope(problem.device_index);
    check_index_data_if_asked(problem, buffers,
                              [&](const Buffers& on_host) { check(buffers, on_host); });
    Launches launches(buffers.stream);
    launch({problem, buffers}, launches);
  }

  const Problem problem;
  const DeviceInfo device;
  const std::string target;

 protected:
  virtual void launch(Operands operands, Launches& launches) const = 0;

  // Whatever else FOVEATE_CHECK=1 should find.
  virtual void check(const Buffers& /*buffers*/, const Buffers& /*on_host*/) const {}

  // Fills in the tables of those schedules that have one.
  void prepare(std::initializer_list<schedule::Schedule> schedules, Launches& launches) const {
    if (prepare_ == nullptr) return;
    kernels::PrepareParams params{};
    unsigned tables = 0;
    for (const schedule::Schedule& schedule : schedules) {
      if (schedule.table != nullptr) params.schedules[tables++] = schedule;
    }
    launches.add(*prepare_, tables, &params);
  }

 private:
  std::size_t bytes_ = 0;
  std::vector<Operand> aligned_;
  const Kernel* prepare_ = nullptr;
};

}  // namespace foveate::gpu
