// FP8 products take their right operand only with the summed axis contiguous, so V is transposed on
// its way through shared memory.
#pragma once

#include "kernels/hopper/tile.cuh"
#include "kernels/ptx/convert.cuh"

namespace foveate::kernels {

// The left operand of a product with transposed values. A word holds a
// thread's two columns of one octet, then its two of the next.
template <int kKeys>
struct Packed<Element::kE4m3, kKeys> {
  static constexpr int kSize = kKeys / 8;
  u32 value[kSize];

  FOVEATE_DEVICE void assign(const Fragment<kKeys>& from) {
    FOVEATE_UNROLL
    for (int i = 0; i < kSize; ++i) {
      const float* pair = &from.value[i / 2 * 8 + i % 2 * 2];
      value[i] = ptx::pack_e4m3(pair[0], pair[1], pair[4], pair[5]);
    }
  }
};

}  // namespace foveate::kernels

namespace foveate::hopper {

// For `warp` of kWarps. Within each 16, the keys end up in the order in which a thread holds their
// weights.
template <int kWarps, int kBatch, int kKeys, int kDim>
FOVEATE_DEVICE void transpose_values(const Tile<kKeys, kDim / 2>& from, Tile<kDim, kKeys / 2>& to,
                                     int warp) {
  constexpr int kSteps = kKeys / 16;
  const u32 lane = ptx::lane();
  // A loaded word has an even and an odd column. Half of a stored matrix's rows take the one and
  // half the other, which puts them in different banks.
  const u32 bytes = 0x6420U + lane / 16 * 0x1111U;
  const u32 row = lane / 16 * 16 + lane % 8 * 2 + (lane / 4 ^ lane / 8) % 2;
  FOVEATE_NO_UNROLL
  for (int part = warp; part < kDim / 32; part += kWarps) {
    const u32 source =
        from.address() + from.offset(lane / 16 * 8 + lane % 8, 2 * part + lane / 8 % 2);
    const u32 target = to.address() + to.offset(32 * part + row, 0);
    FOVEATE_NO_UNROLL
    for (int first = 0; first < kSteps; first += kBatch) {
      ptx::Words loaded[kBatch];
      FOVEATE_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        loaded[i] = ptx::load_matrices<true>(source + from.row_step(first + i));
      }
      FOVEATE_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        ptx::Words turned;
        FOVEATE_UNROLL
        for (int j = 0; j < 4; ++j) {
          turned.word[j] = ptx::pick_bytes(loaded[i].word[j / 2], loaded[i].word[2 + j / 2],
                                           bytes ^ j % 2 * 0x1111U);
        }
        ptx::store_matrices(target ^ (first + i) * 16U, turned);
      }
    }
  }
}

// Starts sum = weights * values, plus the old sum when `add` is set.
template <int kKeys, int kDim>
FOVEATE_DEVICE void start_narrow_sum(Fragment<kDim>& sum, Packed<Element::kE4m3, kKeys>& weights,
                                     const Tile<kDim, kKeys / 2>& transposed, bool add) {
  const ptx::Descriptor b = transposed.descriptor();
  pin(sum);
  pin(weights);
  ptx::wgmma_begin();
  FOVEATE_UNROLL
  for (int step = 0; step < kKeys / 32; ++step) {
    ptx::Wgmma<Element::kE4m3, kDim>::template from_registers<0>(
        sum.value, &weights.value[4 * step], b.at(transposed.column_step(step)), add || step > 0);
  }
  ptx::wgmma_commit();
}

}  // namespace foveate::hopper
