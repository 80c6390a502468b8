// The host's side of a schedule::Step: its memory, and the launches that make and finish it.
#pragma once

#include "gpu/steps/plan.hpp"
#include "kernels/small/step_params.hpp"

namespace foveate::gpu {

// The same for every problem with as many sequences, so that one buffer serves any step of them.
std::size_t step_bytes(const Problem& problem, const DeviceInfo& device);

// Whether nothing that a score depends on would tell apart the requests that share a page.
bool may_share_prefixes(const Problem& problem);

// The schedule is the caller's if the problem is `scheduled`. Otherwise each run makes one.
class StepSchedule {
 public:
  static constexpr int kMostSharesAMultiprocessor = 2;

  StepSchedule(GpuPlan& plan, const schedule::StepRecipe& recipe, int shares);

  kernels::StepParams bind(const rules::Batch& batch, const Buffers& buffers) const;
  void make(const kernels::StepParams& params, Launches& launches) const;
  void finish(const kernels::FinishStepParams& params, int most_tile_results,
              Launches& launches) const;

  // Throws FOVEATE_INVALID_INDEX_DATA if the caller's schedule doesn't fit the index data, of which
  // `on_host` has copies. Waits for the stream.
  void check(const Buffers& buffers, const Buffers& on_host) const;

 private:
  schedule::Step view(void* memory) const;

  const GpuPlan& plan_;
  schedule::StepRecipe recipe_;
  int shares_;
  u64 signature_;
  Reserved<char> own_;
  const Kernel& make_;
  const Kernel& finish_;
};

}  // namespace foveate::gpu
