// The forward pass over a latent cache, whose values are its keys' first columns. One warpgroup
// makes the weights, and another sums most of the values. Expects `constexpr ForwardConfig
// kConfig`.
#pragma once

#include "kernels/hopper/latent/items.cuh"
#include "kernels/hopper/latent/load_keys.cuh"
#include "kernels/hopper/latent/scores.cuh"
#include "kernels/hopper/latent/values.cuh"
#include "kernels/hopper/step_start.cuh"

namespace foveate::hopper {

constexpr int kPrefetchingWarp = 2;

// ptxas keeps wgmma's operands out of a thread's first 24 registers, and reserves the last 2. A
// score warp has 192 registers of operands, and a value warp 224.
constexpr int kScoreRegisters = 224;
constexpr int kValueRegisters = 256;
constexpr int kProducerRegisters = 3 * 168 - kScoreRegisters - kValueRegisters;

FOVEATE_DEVICE void run_cta(const ForwardParams& params) {
  if (!takes_part_in(params.step, worker())) return;
  Shared& shared = ptx::dynamic_shared<Shared>();
  if (threadIdx.x == 0) {
    shared.init();
    ptx::publish_barriers();
  }
  __syncthreads();
  if constexpr (kPaired) ptx::sync_pair();
  const int warp = ptx::warp();
  Carries carries;
  if (warp < 4) {
    ptx::shrink_registers<kProducerRegisters>();
    if (warp == kSchedulerWarp) {
      // Every access to global memory follows from an item, so this one wait covers the CTA.
      ptx::wait_for_previous_kernel();
      ptx::let_next_kernel_start();
      serve(shared, params);
    } else if (warp == kLoaderWarp) {
      load_keys(shared, params);
    } else if (warp == kPrefetchingWarp) {
      prefetch_queries(shared, params);
    } else {
      list_parts(shared, params);
    }
  } else if (warp < 4 + kScoreWarps) {
    ptx::grow_registers<kScoreRegisters>();
    ScoreWarp(shared, params, warp - 4).run(carries);
  } else {
    ptx::grow_registers<kValueRegisters>();
    ValueWarp(shared, params, warp - 4 - kScoreWarps).run(carries);
  }
}

}  // namespace foveate::hopper
