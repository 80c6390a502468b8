// Clears the gradients of a graph's tensors before backward adds to them, and afterwards rounds any
// exact sums.
#pragma once

#include "kernels/common/graph_params.hpp"
#include "kernels/common/params.hpp"
#include "kernels/ptx/numbers.cuh"

namespace foveate::kernels {

extern "C" __global__ void __launch_bounds__(kSmallKernelThreads)
    foveate_graph_gradients(const __grid_constant__ GraphGradientParams params) {
  ptx::wait_for_previous_kernel();
  const i64 threads = i64{gridDim.x} * kSmallKernelThreads;
  FOVEATE_UNROLL
  for (const rules::GraphGradients::Gradient& gradient : params.gradients.of) {
    FOVEATE_NO_UNROLL
    for (i64 i = i64{blockIdx.x} * kSmallKernelThreads + threadIdx.x; i < gradient.elements;
         i += threads) {
      if (params.finishes) {
        gradient.data[i] = gradient.exact[i].total(ptx::infinity());
      } else {
        gradient.clear(i);
      }
    }
  }
}

}  // namespace foveate::kernels
