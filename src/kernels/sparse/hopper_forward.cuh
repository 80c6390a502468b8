// Sparse attention over latent keys on Hopper. The score warps and the value warps are the latent
// kernel's own, and take a compacted list for a sequence of keys. Two warps gather its blocks.
// Expects `constexpr ForwardConfig kConfig` in foveate::hopper.
#pragma once

#include "kernels/hopper/cp_async.cuh"
#include "kernels/hopper/latent/cta.cuh"
#include "kernels/sparse/hopper_params.hpp"

namespace foveate::sparse {

using hopper::kKeys;
using hopper::Shared;

static_assert(!hopper::kPaired && kKeys == CompactLists::kBlockKeys &&
              hopper::kConfig.rows() == CompactLists::kTileRows);

constexpr int kKeyBytes = 2 * hopper::kVariant.head_dim;

// Neighbouring CTAs take the tiles of one query, and so find each other's keys in L2.
class ListedItems {
 public:
  FOVEATE_DEVICE explicit ListedItems(const HopperParams& params) : params_(params) {}

  FOVEATE_DEVICE schedule::WorkItem next() {
    index_ += gridDim.x;
    return {.blocks = index_ < params_.items ? 1 : 0};
  }
  FOVEATE_DEVICE void complete(schedule::WorkItem& posted) const {
    hopper::copy_by_lanes(posted, params_.lists.items[index_]);
  }

 private:
  const HopperParams& params_;
  u32 index_ = blockIdx.x - gridDim.x;
};

// The address of one of an item's keys, or 0 outside them.
FOVEATE_DEVICE u64 address_of_key(const HopperParams& params, const schedule::WorkItem& item,
                                  int key) {
  if (!item.columns.holds(key)) return 0;
  return params.lists.addresses[item.sequence.kv_batch * params.lists.pitch + key];
}

// A buffer comes free only one block's time before it is needed, so two warps fill it together.
FOVEATE_DEVICE void gather_keys(Shared& shared, const HopperParams& params, int half) {
  u32 step = 0;
  for (auto work = shared.work.first(); work; work = work.next()) {
    const auto address = [&](int left) {
      const int key = work.item().columns.begin + (left - 1) * kKeys + 32 * half + ptx::lane();
      return address_of_key(params, work.item(), key);
    };
    u64 rows[1] = {address(work.blocks())};
    FOVEATE_NO_UNROLL
    for (int left = work.blocks(); left > 0; --left, ++step) {
      if (half == 0) shared.work.report_blocks_left(left, work.blocks());
      __syncwarp();
      ptx::Barrier& full = shared.key_pipe.claim(step);
      hopper::copy_rows<kKeyBytes, 2>(shared.block(step), rows, 32 * half);
      ptx::commit_copies();
      rows[0] = address(left - 1);
      ptx::wait_for_copies<0>();
      ptx::fence_async_reads();
      __syncwarp();
      full.arrive_as_warp();
    }
    // The queue counts on two spare warps. It never gets more than an item ahead of the reports.
    if (half == 1) work.release();
  }
}

extern "C" __global__ void __launch_bounds__(hopper::kConfig.warps().threads(), 1)
    foveate_sparse_latent(const __grid_constant__ HopperParams params) {
  Shared& shared = ptx::dynamic_shared<Shared>();
  if (threadIdx.x == 0) {
    shared.init(2);
    ptx::publish_barriers();
  }
  __syncthreads();
  const int warp = ptx::warp();
  hopper::Carries carries;
  if (warp < 4) {
    ptx::shrink_registers<hopper::kProducerRegisters>();
    if (warp == hopper::kSchedulerWarp) {
      ptx::wait_for_previous_kernel();
      ListedItems items(params);
      shared.work.serve<ListedItems&>(items,
                                      [&](schedule::WorkItem& posted) { items.complete(posted); });
    } else if (warp == hopper::kPrefetchingWarp) {
      hopper::prefetch_queries(shared, params.forward);
    } else {
      gather_keys(shared, params, warp == hopper::kLoaderWarp ? 0 : 1);
    }
  } else if (warp < 4 + hopper::kScoreWarps) {
    ptx::grow_registers<hopper::kScoreRegisters>();
    hopper::ScoreWarp(shared, params.forward, warp - 4).run(carries);
  } else {
    ptx::grow_registers<hopper::kValueRegisters>();
    hopper::ValueWarp(shared, params.forward, warp - 4 - hopper::kScoreWarps).run(carries);
  }
}

}  // namespace foveate::sparse
