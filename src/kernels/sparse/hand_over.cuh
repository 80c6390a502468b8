// What a backward kernel does that leaves dK and dV to key_gradient.cuh, on Hopper.
#pragma once

#include "kernels/sparse/scatter.cuh"
#include "kernels/sparse/weights.cuh"

namespace foveate::sparse {

// A thread's products, in the workspace. Reading them back is quicker than finding them again.
class KeptProducts {
 public:
  FOVEATE_DEVICE explicit KeptProducts(const Params& params)
      : words_(reinterpret_cast<ptx::Words*>(params.factors.products) +
               i64{blockIdx.x} * params.factors.slots * kRows / 2 + threadIdx.x) {}

  FOVEATE_DEVICE void keep(const Block& block, const Products& products) const {
    FOVEATE_UNROLL
    for (int i = 0; i < kFours; ++i) {
      *at(block.count, i) = ptx::words_of(&products.dots.value[4 * i]);
      *at(block.count, kFours + i) = ptx::words_of(&products.dp.value[4 * i]);
    }
  }

  FOVEATE_DEVICE void rewind(Range slots) {
    if (!slots.empty()) fetch(0);
  }

  // For each block in turn. The next one's are on their way meanwhile.
  FOVEATE_DEVICE Products take(const Block& block, Range slots) {
    const Products taken = next_;
    if (block.after(1).first_slot < slots.end) fetch(block.count + 1);
    return taken;
  }

 private:
  static constexpr int kFours = Share::kSize / 4;
  static_assert(kShape.slices * kShareColumns == kColumns);

  FOVEATE_DEVICE ptx::Words* at(u32 block, int four) const {
    return words_ + (block * 2 * kFours + four) * kShape.threads();
  }

  FOVEATE_DEVICE void fetch(u32 block) {
    FOVEATE_UNROLL
    for (int i = 0; i < kFours; ++i) {
      ptx::copy_floats(&next_.dots.value[4 * i], *at(block, i));
      ptx::copy_floats(&next_.dp.value[4 * i], *at(block, kFours + i));
    }
  }

  ptx::Words* words_;
  Products next_{};
};

// Adds the block to dQ, and meanwhile stores its factors from the exchanges.
FOVEATE_DEVICE void hand_over(const Params& params, const HeadTile& tile, const Block& block,
                              portable::Slice<kHeadDim>& dq) {
  add_weighted(dq, Exchange<0>::read()[0], block.keys(), [&] {
    // A warp takes one stripe of keys, and every kStepWarps-th square of either matrix.
    constexpr int kSteps = kRows / 16;
    FOVEATE_UNROLL
    for (int i = 0; i < 2 * kSteps / kStepWarps; ++i) {
      const int square = i * kStepWarps + warp_index() / kKeyWarps;
      const int matrix = i * kStepWarps / kSteps;
      const int head = square % kSteps * 16;
      kernels::Packed<kElement, 16> factors;
      factors.assign(matrix == 0 ? Exchange<0>::read_columns<16>(first_key(), head)
                                 : Exchange<1>::read_columns<16>(first_key(), head));
      const u32* x = factors.value;
      u32* to = params.factors.square(tile.among_groups, block.first_slot + first_key(), matrix,
                                      tile.first_member + head);
      ptx::store_global(to + 4 * ptx::lane(), {{x[0], x[1], x[2], x[3]}});
    }
  });
}

}  // namespace foveate::sparse
