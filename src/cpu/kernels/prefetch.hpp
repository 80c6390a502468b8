// Fetches the next tile of keys and values while decode works on this one.
//
// Decode visits rows in an order that the hardware can't predict, and a core has room for too few
// explicit prefetches to reach its bandwidth. So these run through the tile in address order, as
// two steady streams, which the hardware recognises and runs ahead of.
#pragma once

#include "cpu/kernels/rows.hpp"

namespace foveate::cpu::FOVEATE_TARGET {

// The position in the streams. Loops work on a copy, which stays in registers.
template <int kKeys>
class Prefetcher {
 public:
  Prefetcher() = default;
  // `rows` lists kKeys keys and then their values, of each of which to fetch `bytes`.
  Prefetcher(RowList rows, i64 bytes) : row_(rows), end_(rows + kKeys), bytes_(bytes) {}

  // Keeps pace with a loop that reads kBytes in each round.
  template <int kBytes>
  FOVEATE_INLINE void keep_pace(int round) {
    if constexpr (kBytes < kBytesInStep) {
      if (round % (kBytesInStep / kBytes) == 0) step();
    } else {
      FOVEATE_UNROLL
      for (int i = 0; i < kBytes / kBytesInStep; ++i) step();
    }
  }

 private:
  static constexpr int kBytesInStep = 2 * kCacheLine;

  FOVEATE_INLINE void step() {
    if (row_ == end_) return;
    prefetch(row_[0] + offset_);
    prefetch(row_[kKeys] + offset_);
    offset_ += kCacheLine;
    if (offset_ >= bytes_) {
      offset_ = 0;
      ++row_;
    }
  }

  RowList row_ = nullptr;
  RowList end_ = nullptr;
  i64 bytes_ = 0;
  i64 offset_ = 0;
};

}  // namespace foveate::cpu::FOVEATE_TARGET
