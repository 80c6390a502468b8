// Fetches the next tile of keys and values while decode works on this one.
//
// Decode visits rows in an order that the hardware can't predict, and a core has room for too few
// explicit prefetches to reach its bandwidth. So these run through the tile in address order, as
// two steady streams, which the hardware recognises and runs ahead of.
#pragma once

#include "cpu/kernels/rows.hpp"

namespace foveate::cpu::FOVEATE_TARGET {

template <int kKeys>
class NextTile {
 public:
  static constexpr int kBytesInStep = 2 * kCacheLine;

  // The position in the streams. Loops work on a copy, which stays in registers.
  class Cursor {
   public:
    Cursor() = default;
    Cursor(RowList rows, i64 bytes) : row_(rows), end_(rows + kKeys), bytes_(bytes) {}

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
    RowList row_ = nullptr;
    RowList end_ = nullptr;
    i64 bytes_ = 0;
    i64 offset_ = 0;
  };

  // Covers kKeys keys from `key` on, if they all come before `end`, in `heads` adjacent KV heads.
  [[gnu::noinline]] Cursor start(const Call& call, const QueryRows& rows, int heads, int key,
                                 int end) {
    const i64 bytes = heads * lesser(dense_bytes(call.k), dense_bytes(call.v));
    if (key + kKeys > end || bytes == 0) return {};
    list_keys(call.k, rows.sequence, rows.kv_head, {key, key + kKeys}, rows_);
    list_keys(call.v, rows.sequence, rows.kv_head, {key, key + kKeys}, rows_ + kKeys);
    return {rows_, bytes};
  }

 private:
  const std::byte* rows_[2 * kKeys];
};

}  // namespace foveate::cpu::FOVEATE_TARGET
