// Adds up, in order, the parts of a bias's gradient that groups of sequences have left. A thread
// takes one element. Expects `constexpr Element kElement`.
#pragma once

#include "kernels/common/params.hpp"
#include "kernels/fragment/fragment.cuh"

namespace foveate::kernels {

extern "C" __global__ void __launch_bounds__(kSmallKernelThreads)
    foveate_sum_bias_parts(const __grid_constant__ BiasPartsParams params) {
  ptx::wait_for_previous_kernel();
  const schedule::ResultShape& shape = params.shape;
  const int elements = shape.heads * shape.queries * shape.keys;
  const int index = static_cast<int>(blockIdx.x * kSmallKernelThreads + threadIdx.x);
  if (index >= elements) return;
  float sum = 0;
  for (int part = 0; part < shape.batch; ++part) sum += params.parts[i64{part} * elements + index];

  const int key = index % shape.keys;
  const int query = index / shape.keys % shape.queries;
  const int head = index / shape.keys / shape.queries * params.result.heads_an_entry;
  if (kElement == Element::kFloat32 || params.fp32) {
    *params.result.at<float>(0, head, query, key) = sum;
  } else {
    *params.result.at<u16>(0, head, query, key) = static_cast<u16>(ptx::pack<kElement>(sum, 0));
  }
}

}  // namespace foveate::kernels
