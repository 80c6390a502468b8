// The forward pass. A CTA holds a tile of queries and streams keys and values past it. Expects
// `constexpr ForwardConfig kConfig`, and `Consumer` from eager.cuh or lazy.cuh.
#pragma once

#include "kernels/hopper/forward/producers.cuh"
#include "kernels/hopper/step_start.cuh"

namespace foveate::hopper {

extern "C" __global__ void __launch_bounds__(kConfig.warps().threads(), 1)
    foveate_forward(const __grid_constant__ kernels::Launched<ForwardParams> params) {
  if (kConfig.split_kv && params.step.given() && !takes_part_in(params.step)) return;
  Shared& shared = ptx::dynamic_shared<Shared>();
  run_roles<kConfig.warps(), kConfig.split_kv>(
      shared, [&] { serve(shared, params); }, [&](int warp) { produce(shared, params, warp); },
      [&](int warp) {
        Consumer consumer(shared, params, warp);
        for (auto work = shared.work.first(); work; work = work.next()) {
          consumer.attend(work);
          work.release();
        }
      });
}

}  // namespace foveate::hopper
