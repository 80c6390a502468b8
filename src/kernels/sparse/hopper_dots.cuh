// The dot products of portable_dots.cuh by wgmma. The portable tiles have the layout that it reads,
// and its results that of mma.sync, so four neighbouring warps only have to ask together.
#pragma once

#include "kernels/ptx/wgmma.cuh"
#include "kernels/sparse/tiles.cuh"

namespace foveate::sparse {

static_assert(portable::kStripes == 1 && kShape.warps % 4 == 0 &&
              kConfig.control_bytes() % 1024 == 0);

template <int kTileRows, int kDim>
FOVEATE_DEVICE ptx::Descriptor descriptor_of(Tile<kTileRows, kDim> tile, int first_row) {
  const int offset = ptx::uniform(static_cast<int>(tile.start) + first_row * kPanelBytes);
  return {wave::address_of(offset), kTileRows * kPanelBytes};
}

// The offset of columns [16 * step, 16 * step + 16).
template <int kTileRows>
FOVEATE_DEVICE constexpr u32 column_step(u32 step) {
  return step / 4 * kTileRows * kPanelBytes + step % 4 * 32;
}

template <int kWidth>
FOVEATE_DEVICE void pin(Fragment<kWidth>& sums) {
  sums.each([](float& x, Cell) { ptx::pin(x); });
}

template <int kWidth>
FOVEATE_DEVICE void wait_for(Fragment<kWidth>& sums) {
  __syncwarp();
  ptx::wgmma_wait<0>();
  pin(sums);
}

template <int kWidth, int kLeftRows, int kRightRows, int kDim>
FOVEATE_DEVICE void start_dots(Fragment<kWidth>& dots, Tile<kLeftRows, kDim> left, int left_row,
                               Tile<kRightRows, kDim> right, int right_row) {
  const ptx::Descriptor a = descriptor_of(left, left_row / 64 * 64);
  const ptx::Descriptor b = descriptor_of(right, right_row);
  pin(dots);
  ptx::wgmma_begin();
  FOVEATE_UNROLL
  for (int step = 0; step < padded(kDim) / 16; ++step) {
    ptx::Wgmma<kElement, kWidth>::template from_shared<0, 0>(
        dots.value, a.at(column_step<kLeftRows>(step)), b.at(column_step<kRightRows>(step)),
        step > 0);
  }
  ptx::wgmma_commit();
}

template <int kWidth, int kLeftRows, int kRightRows, int kDim>
FOVEATE_DEVICE Striped<Fragment<kWidth>> dots_of(Tile<kLeftRows, kDim> left, int left_row,
                                                 Tile<kRightRows, kDim> right, int right_row) {
  Striped<Fragment<kWidth>> dots{};
  start_dots(dots[0], left, left_row, right, right_row);
  wait_for(dots[0]);
  return dots;
}

FOVEATE_DEVICE void await_tiles() {
  wave::commit_copies();
  wave::wait_for_copies<0>();
  ptx::fence_async_reads();
  __syncthreads();
}

// Short rows stay in registers, which spares shared memory's bandwidth.
template <int kLeftRows, int kDim>
class LeftRows {
 public:
  FOVEATE_DEVICE LeftRows(Tile<kLeftRows, kDim> tile, int first_row)
      : tile_(tile), first_row_(first_row) {
    if constexpr (kInRegisters) {
      await_tiles();
      FOVEATE_UNROLL
      for (int step = 0; step < kSteps; ++step) {
        words_[step] = wave::load_left(tile.moved(first_row, 0).operand(0, step));
      }
    }
  }

  template <int kWidth, int kRightRows>
  FOVEATE_DEVICE Striped<Fragment<kWidth>> dots(Tile<kRightRows, kDim> right, int right_row) const {
    Striped<Fragment<kWidth>> found{};
    if constexpr (kInRegisters) {
      const ptx::Descriptor b = descriptor_of(right, right_row);
      pin(found[0]);
      ptx::wgmma_begin();
      FOVEATE_UNROLL
      for (int step = 0; step < kSteps; ++step) {
        ptx::Wgmma<kElement, kWidth>::template from_registers<0>(
            found[0].value, words_[step].word, b.at(column_step<kRightRows>(step)), step > 0);
      }
      ptx::wgmma_commit();
    } else {
      start_dots(found[0], tile_, first_row_, right, right_row);
    }
    wait_for(found[0]);
    return found;
  }

 private:
  static constexpr int kSteps = padded(kDim) / 16;
  static constexpr bool kInRegisters = kSteps <= 8;

  Tile<kLeftRows, kDim> tile_;
  int first_row_;
  wave::Left words_[kInRegisters ? kSteps : 1];
};

// As portable::add_weighted, for a slice of whole 32 columns. `meanwhile()` runs under the
// products.
template <int kWidth, int kDim, class Meanwhile>
FOVEATE_DEVICE void add_weighted(Fragment<kWidth>& sums, const Fragment<kColumns>& weights,
                                 Tile<kColumns, kDim> block, Meanwhile meanwhile) {
  static_assert(kWidth % 32 == 0);
  kernels::Packed<kElement, kColumns> packed;
  packed.assign(weights);
  const ptx::Descriptor b = descriptor_of(block, 0);
  const int first_step = ptx::warp() / kShape.warps * kWidth / 16;
  pin(sums);
  for (u32& word : packed.value) ptx::pin(word);
  ptx::wgmma_begin();
  FOVEATE_UNROLL
  for (int i = 0; i < kColumns / 16; ++i) {
    FOVEATE_UNROLL
    for (int step = 0; step < kWidth / 16; step += 2) {
      ptx::Wgmma<kElement, 32>::template from_registers<1>(
          sums.value + 8 * step, &packed.value[4 * i],
          b.at(16 * i * kPanelBytes + column_step<kColumns>(first_step + step)), 1);
    }
  }
  ptx::wgmma_commit();
  meanwhile();
  wait_for(sums);
  for (u32& word : packed.value) ptx::pin(word);
}

}  // namespace foveate::sparse
