// Dot products of tiles in shared memory, on the wave layer or in fp32.
#pragma once

#include "kernels/sparse/tiles.cuh"

namespace foveate::sparse {

// Those of a warp's stripes, from `left_row`, with the kWidth rows from `right_row`.
template <int kWidth, int kLeftRows, int kRightRows, int kDim>
FOVEATE_DEVICE Striped<Fragment<kWidth>> dots_of(Tile<kLeftRows, kDim> left, int left_row,
                                                 Tile<kRightRows, kDim> right, int right_row) {
  left = left.moved(left_row, 0);
  right = right.moved(right_row, 0);
  Striped<Fragment<kWidth>> dots;
  portable::each_stripe([&](int stripe) { dots[stripe].clear(); });
  if constexpr (kElement == Element::kFloat32) {
    // Short runs keep the error near that of a blocked matrix product.
    FOVEATE_NO_UNROLL
    for (int first = 0; first < left.kRowBytes; first += 64) {
      portable::each_stripe([&](int stripe) {
        dots[stripe].each([&](float& x, Cell cell) {
          float run = 0;
          FOVEATE_UNROLL
          for (int byte = first; byte < first + 64; byte += 16) {
            const u32 mine = left.offset(kernels::thread_row(0), 0, 2 * stripe + cell.half(), byte);
            const u32 other =
                right.offset(kernels::thread_column() + cell.index % 2, 0, cell.index / 4, byte);
            FOVEATE_UNROLL
            for (int i = 0; i < 4; ++i) {
              run = fmaf(shared_at<kernels::Four>(mine).of[i],
                         shared_at<kernels::Four>(other).of[i], run);
            }
          }
          x += run;
        });
      });
    }
  } else {
    const auto add = [&](int step) {
      const auto mine = portable::striped(
          [&](int stripe) { return wave::load_left(left.operand(kStripeRows * stripe, step)); });
      FOVEATE_UNROLL
      for (int i = 0; i < kWidth / 2; i += 8) {
        const wave::Right other = wave::load_right_transposed(right.operand(2 * i, step));
        portable::each_stripe([&](int stripe) {
          wave::multiply<kElement>(&dots[stripe].value[i], mine[stripe], other);
        });
      }
    };
    // Unrolled, the loads of a long row would run too far ahead for the registers.
    constexpr int kSteps = padded(kDim) / 16;
    constexpr int kLoopedPanels = kSteps > 8 ? kSteps / 4 : 0;
    FOVEATE_NO_UNROLL
    for (int panel = 0; panel < kLoopedPanels; ++panel) {
      FOVEATE_UNROLL
      for (int step = 0; step < 4; ++step) add(4 * panel + step);
    }
    FOVEATE_UNROLL
    for (int step = 4 * kLoopedPanels; step < kSteps; ++step) add(step);
  }
  return dots;
}

// Every thread's copies have then landed, and all can see them.
FOVEATE_DEVICE void await_tiles() {
  wave::commit_copies();
  wave::wait_for_copies<0>();
  __syncthreads();
}

// A warp's stripes of a tile that meets many others. For all the threads, once its copies have
// begun.
template <int kLeftRows, int kDim>
class LeftRows {
 public:
  FOVEATE_DEVICE LeftRows(Tile<kLeftRows, kDim> tile, int first_row)
      : tile_(tile), first_row_(first_row) {}

  template <int kWidth, int kRightRows>
  FOVEATE_DEVICE Striped<Fragment<kWidth>> dots(Tile<kRightRows, kDim> right, int right_row) const {
    return dots_of<kWidth>(tile_, first_row_, right, right_row);
  }

 private:
  Tile<kLeftRows, kDim> tile_;
  int first_row_;
};

}  // namespace foveate::sparse
