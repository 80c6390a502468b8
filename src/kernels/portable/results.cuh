// A warp's slice of its rows' results.
#pragma once

#include "kernels/portable/stream.cuh"

namespace foveate::portable {

template <int kDim>
using Slice = Fragment<kShape.slice_of(kDim)>;

template <int kDim>
FOVEATE_DEVICE int slice_column() {
  return warp_slice() * kShape.slice_of(kDim);
}

template <int kDim>
FOVEATE_DEVICE Striped<Slice<kDim>> zero_slices() {
  Striped<Slice<kDim>> sums;
  each_stripe([&](int stripe) { sums[stripe].clear(); });
  return sums;
}

// Writes the thread's share of one row, as fp32.
template <int kDim>
FOVEATE_DEVICE void store_floats(float* row, const Slice<kDim>& from, int half,
                                 const Finish& finish) {
  FOVEATE_UNROLL
  for (int octet = 0; octet < Slice<kDim>::kSize / 4; ++octet) {
    const int column = slice_column<kDim>() + 8 * octet + kernels::thread_column();
    const float* pair = &from.value[4 * octet + 2 * half];
    if (column + 1 < kDim) {
      *reinterpret_cast<ptx::Pair*>(row + column) = {finish.scaled(pair[0]),
                                                     finish.scaled(pair[1])};
    } else if (kDim % 2 == 1 && column < kDim) {
      row[column] = finish.scaled(pair[0]);
    }
  }
}

}  // namespace foveate::portable
