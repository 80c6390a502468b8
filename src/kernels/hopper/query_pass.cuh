// A pass over the queries, before or after a fused key-gradient kernel: a block takes one tile, and
// a warp one slab of QuerySums. Expects `constexpr QueryPassConfig kConfig`.
#pragma once

#include "kernels/common/teams.cuh"
#include "kernels/hopper/row_terms.cuh"

namespace foveate::hopper {

constexpr int kPanels = QuerySums::panels(kConfig.head_dim);
using Sums = Fragment<kPanels * kPanelColumns>;

// The thread's words are every 32nd from here.
FOVEATE_DEVICE ptx::Words* first_words(const QuerySums& sums, const schedule::WorkItem& item,
                                       int token) {
  float* slab = sums.at<kPanels>(sums.slab(item.sequence, item.head, token), 0);
  return reinterpret_cast<ptx::Words*>(slab) + ptx::lane();
}

extern "C" __global__ void __launch_bounds__(kConfig.kThreads)
    foveate_query_pass(const __grid_constant__ QueryPassParams params) {
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  const schedule::WorkItem item = schedule::Scheduler<kernels::WarpTeam, kConfig.kTile>(
                                      params.schedule, params.schedule.table, blockIdx.x, 0, {})
                                      .next();
  if (item.blocks == 0) return;
  const int warp_row = ptx::warp() * kWarpRows;
  const Both<Row> rows = kernels::thread_rows(item, Side::kQuery, warp_row);
  const bool used = item.row + warp_row < item.sequence.q.length;
  ptx::Words* words = first_words(params.sums, item, item.row + warp_row);

  if constexpr (kConfig.after) {
    Sums sums;
    FOVEATE_UNROLL
    for (int i = 0; i < Sums::kSize / 4; ++i) {
      ptx::copy_floats(&sums.value[4 * i], used ? ptx::load_global(words + 32 * i) : ptx::Words{});
    }
    kernels::store_rows<kConfig.element, kConfig.head_dim>(params.dq, rows, sums,
                                                           scaling(rows, params.scale));
  } else {
    find_row_terms<kConfig.element, kConfig.value_dim>(params.rows, rows);
    FOVEATE_UNROLL
    for (int i = 0; i < Sums::kSize / 4; ++i) {
      if (used) ptx::store_global(words + 32 * i, {});
    }
  }
}

}  // namespace foveate::hopper
