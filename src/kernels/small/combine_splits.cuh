// Combines the parts of split tiles. A CTA takes one part at a time, and with it a share of that
// tile's rows and columns. Expects `constexpr Element kElement`.
#pragma once

#include "kernels/fragment/combine_parts.cuh"

namespace foveate::kernels {

FOVEATE_DEVICE void combine_item(const CombineParams& params, const schedule::WorkItem& item) {
  const int rows = lesser(item.sequence.q.span * params.pack - item.row, params.split_results.rows);
  const Units units(params.unit);
  combine_share<kSmallKernelThreads>(
      params.split_results, Share::of(item), rows, units,
      [&](int row, int column, const Combined& combined) {
        const Row found(item, Side::kQuery, row, params.pack);
        combined.finish<kElement>(params.results, found, column, params.value_dim, units);
        if (column == 0 && params.results.max_scores.data != nullptr) {
          write_max_score(params.results, found, combined.state, units);
        }
      });
}

extern "C" __global__ void __launch_bounds__(kSmallKernelThreads)
    foveate_combine_splits(const __grid_constant__ CombineParams params) {
  ptx::wait_for_previous_kernel();
  // The first item is fetched beside the count, before it is known to be one.
  schedule::WorkItem item = params.split_results.items[blockIdx.x];
  const u32 count = *params.split_results.count;
  for (u32 index = blockIdx.x; index < count; index += gridDim.x) {
    if (index != blockIdx.x) item = params.split_results.items[index];
    if (item.splits > 1) combine_item(params, item);
  }
}

}  // namespace foveate::kernels
