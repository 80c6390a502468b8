// The dot products of portable_dots.cuh by wgmma. The portable tiles have the layout that it reads,
// and its results that of mma.sync, so four neighbouring warps only have to ask together.
#pragma once

#include "kernels/ptx/wgmma.cuh"
#include "kernels/sparse/tiles.cuh"

namespace foveate::sparse {

static_assert(portable::kStripes == 1 && kShape.warps % 4 == 0 &&
              kConfig.control_bytes() % 1024 == 0);

template <int kWidth, int kLeftRows, int kRightRows, int kDim, class Meanwhile = Ignore>
FOVEATE_DEVICE Striped<Fragment<kWidth>> dots_of(Tile<kLeftRows, kDim> left, int left_row,
                                                 Tile<kRightRows, kDim> right, int right_row,
                                                 Meanwhile meanwhile = {}) {
  const auto descriptor = [](u32 start, int row, u32 panel_bytes) {
    const int offset = ptx::uniform(static_cast<int>(start) + row * kPanelBytes);
    return ptx::Descriptor(wave::address_of(offset), panel_bytes);
  };
  constexpr u32 kLeftPanel = kLeftRows * kPanelBytes;
  constexpr u32 kRightPanel = kRightRows * kPanelBytes;
  const ptx::Descriptor a = descriptor(left.start, left_row / 64 * 64, kLeftPanel);
  const ptx::Descriptor b = descriptor(right.start, right_row, kRightPanel);
  Striped<Fragment<kWidth>> dots{};
  dots[0].each([](float& x, Cell) { ptx::pin(x); });
  ptx::wgmma_begin();
  FOVEATE_UNROLL
  for (int step = 0; step < padded(kDim) / 16; ++step) {
    const u32 in_panel = step % 4 * 32;
    ptx::Wgmma<kElement, kWidth>::template from_shared<0, 0>(
        dots[0].value, a.at(step / 4 * kLeftPanel + in_panel),
        b.at(step / 4 * kRightPanel + in_panel), step > 0);
  }
  ptx::wgmma_commit();
  meanwhile();
  __syncwarp();
  ptx::wgmma_wait<0>();
  dots[0].each([](float& x, Cell) { ptx::pin(x); });
  return dots;
}

FOVEATE_DEVICE void await_tiles() {
  wave::commit_copies();
  wave::wait_for_copies<0>();
  ptx::fence_async_reads();
  __syncthreads();
}

}  // namespace foveate::sparse
