// Products of fp32 matrices, by fused multiply-adds in the tensor cores' layout. Long sums go in
// short runs, which keeps their error near that of a blocked matrix product.
#pragma once

#include "kernels/portable/results.cuh"

namespace foveate::portable {

// The dot product of each of the warp's rows with each row of a block.
template <int kDim>
FOVEATE_DEVICE Striped<Scores> dots_of(const Held<kDim>& held, Tile<kColumns, kDim> block) {
  return striped([&](int stripe) {
    Scores dots;
    dots.clear();
    FOVEATE_NO_UNROLL
    for (int first = 0; first < block.kRowBytes; first += 64) {
      Scores run;
      run.clear();
      FOVEATE_UNROLL
      for (int byte = 0; byte < 64; byte += 16) {
        const auto mine = kernels::both(
            [&](int half) { return held.template bytes<16>(stripe, half, first + byte); });
        run.each([&](float& x, Cell cell) {
          const u32 at = block.offset(kernels::thread_column() + cell.index % 2, 0, cell.index / 4,
                                      first + byte);
          const ptx::Words other = shared_at<ptx::Words>(at);
          FOVEATE_UNROLL
          for (int i = 0; i < 4; ++i) {
            x = fmaf(__uint_as_float(mine[cell.half()].word[i]), __uint_as_float(other.word[i]), x);
          }
        });
      }
      dots.each([&](float& x, Cell cell) { x += run.value[cell.index]; });
    }
    return dots;
  });
}

// Adds the weighted rows of a block to the warp's slice.
template <int kDim>
FOVEATE_DEVICE void add_weighted(Striped<Slice<kDim>>& sums, const Striped<Scores>& weights,
                                 Tile<kColumns, kDim> block) {
  each_stripe([&](int stripe) {
    Slice<kDim> run;
    run.clear();
    FOVEATE_NO_UNROLL
    for (int member = 0; member < 4; ++member) {  // of the quad, whose weights all now use
      FOVEATE_UNROLL
      for (int i = 0; i < kColumns / 4; ++i) {
        const auto weight = kernels::both([&](int half) {
          return ptx::from_lane(weights[stripe].value[i / 2 * 4 + 2 * half + i % 2],
                                ptx::lane() / 4 * 4 + member);
        });
        run.each([&](float& x, Cell cell) {
          const auto pair = shared_at<ptx::Pair>(
              block.offset(2 * member + i % 2, 4 * kernels::thread_column(), i / 2,
                           4 * slice_column<kDim>() + cell.index / 4 * 32));
          x = fmaf(weight[cell.half()], cell.index % 2 == 0 ? pair.low : pair.high, x);
        });
      }
    }
    sums[stripe].each([&](float& x, Cell cell) { x += run.value[cell.index]; });
  });
}

}  // namespace foveate::portable
