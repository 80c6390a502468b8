// A family's kernel whose result is shaped like the scores: the weights in forward, and the bias's
// gradient in backward.
#pragma once

#include "gpu/steps/planned_schedule.hpp"
#include "schedule/score_tiles.hpp"

namespace foveate::gpu {

class ScoreOutput {
 public:
  struct Grid {
    int rows;
    int columns;
    int resident;  // CTAs that the GPU runs at once
    int most_ctas;
  };

  virtual ~ScoreOutput() = default;

  // Follows the kernel that ran `schedule`. Only the gradient needs `delta`.
  void launch(const Operands& operands, const schedule::Schedule& schedule,
              const kernels::Normalizers& normalizers, const kernels::Strided<float>& delta,
              Launches& launches) const;

  // Groups of sequences that sum a shared bias's gradient apart; 1 if they don't.
  int parts() const { return sum_ == nullptr ? 1 : shape_.batch; }

 protected:
  struct Arguments {
    schedule::Schedule schedule;
    kernels::Normalizers normalizers;
    kernels::Strided<float> delta;
    rules::BroadcastView result;
    bool in_parts;  // then the result is fp32
  };

  ScoreOutput(GpuPlan& plan, ListedKernel kernel, const Grid& grid);

  virtual void launch_tiles(const Operands& operands, const Arguments& arguments,
                            Launches& launches) const = 0;

  const Kernel& kernel_;
  Operand result_;
  schedule::Tiling tiling_;
  schedule::ResultShape shape_{};
  unsigned ctas_ = 0;

 private:
  const Kernel* sum_ = nullptr;
  Reserved<float> parts_;
};

}  // namespace foveate::gpu
