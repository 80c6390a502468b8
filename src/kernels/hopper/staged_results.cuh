// A tile's results on their way out through shared memory. A spare warp sends them, as the fence
// and the copy engine's instructions would hold a consumer up for several hundred cycles.
#pragma once

#include "kernels/hopper/ring.cuh"

namespace foveate::hopper {

// A member of the kernel's `Shared`, with a buffer for each group after `Previous`.
template <class Previous, ForwardConfig kConfig>
class StagedResults {
  static constexpr Element kElement = kConfig.variant.element;
  static constexpr int kDim = kConfig.out_dim();
  static constexpr int kGroups = kConfig.shape.groups;

  using Buffers =
      BuffersAfter<Previous, Tile<kGroupRows, kDim>, kConfig.stage_output ? kGroups : 0>;

 public:
  static constexpr u32 kEnd = Buffers::kEnd;

  FOVEATE_DEVICE void init() {
    if constexpr (kConfig.stage_output) {
      for (Ring<1>& ring : rings_) ring.init(4, 1);
    }
  }

  // For a consumer warp. `tile` counts from 0.
  FOVEATE_DEVICE void put(u32 tile, int warp, const Fragment<padded(kDim)>& sums,
                          const Both<kernels::Finish>& finish) {
    ptx::Barrier& full = rings_[warp / 4].claim(tile);
    store_finished<kElement>(Buffers{}[warp / 4], warp % 4 * kWarpRows, sums, finish);
    __syncwarp();
    full.arrive_as_warp();
  }

  // For the spare warp.
  FOVEATE_DEVICE void send(u32 tile, int group, const TensorMap& map, const Window& window) {
    rings_[group].await(tile);
    ptx::fence_async_reads();
    if (ptx::elect()) {
      Buffers{}[group].store(map, window);
      ptx::wait_for_store_reads();
    }
    __syncwarp();
    rings_[group].release(tile);
  }

 private:
  Ring<1> rings_[kGroups];
};

}  // namespace foveate::hopper
