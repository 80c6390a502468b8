// Fills tiles row by row, following a page table. Expects a `kConfig` that has a variant.
#pragma once

#include "kernels/hopper/tile.cuh"

namespace foveate::hopper {

// Stands in for a page that doesn't exist. All ones is NaN in every element type.
struct alignas(16) PoisonRow {
  u32 word[round_up(greater(kConfig.variant.head_dim, kConfig.variant.value_dim), 2) / 2];

  FOVEATE_DEVICE constexpr PoisonRow() noexcept : word{} {
    for (u32& each : word) each = ~0U;
  }
};
__device__ const PoisonRow kPoisonRow;

// Fills a tile's row first_row + r with the kBytes at rows[r / 32] of lane r % 32, or with zeros
// where that is null. Eight lanes copy each 128-byte line. The exchanges of kBatch iterations go
// out together, since each is slow to return behind the copies. With kOnce, no other CTA reads the
// rows.
template <int kBytes, int kBatch, bool kOnce = false, class Target, int kCount>
FOVEATE_DEVICE void copy_rows(const Target& tile, const u64 (&rows)[kCount], int first_row = 0) {
  const u32 start = tile.address() + first_row * Target::kRowBytes;
  const int lane = ptx::lane();
  u32 to[2] = {start + Target::offset(lane / 8, lane % 8),
               start + Target::offset(4 + lane / 8, lane % 8)};
  if constexpr (kOnce) {
    for (u32& address : to) address = ptx::from_lane(address, lane);
  }
  FOVEATE_UNROLL
  for (int first = 0; first < 8 * kCount; first += kBatch) {
    u64 from[kBatch];
    FOVEATE_UNROLL
    for (int i = 0; i < kBatch; ++i)
      from[i] = ptx::from_lane(rows[first / 8], (first + i) % 8 * 4 + lane / 8);
    FOVEATE_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      FOVEATE_UNROLL
      for (int panel = 0; panel < Target::kPanels; ++panel) {
        const int at = 128 * panel + lane % 8 * 16;
        const int bytes = 128 * panel + 128 <= kBytes ? 16 : clamped(kBytes - at, 0, 16);
        const u32 target =
            to[i % 2] + (first + i) / 2 * 8 * Target::kRowBytes + panel * Target::kPanelBytes;
        // NOLINTNEXTLINE(performance-no-int-to-ptr): lanes exchange addresses as integers
        const char* source = reinterpret_cast<const char*>(from[i]) + lane % 8 * 16 + 128 * panel;
        if constexpr (kOnce) {
          ptx::copy_async_once(target, source, from[i] != 0 ? bytes : 0);
        } else {
          ptx::copy_async<16>(target, source, from[i] != 0 ? bytes : 0);
        }
      }
    }
  }
}

// Where this lane's rows of a block lie in a cache. The page table is read a block ahead, so
// nothing here waits for it until the next block's rows are needed.
template <int kKeys>
class BlockRows {
 public:
  static constexpr int kCount = kKeys / 32;

  FOVEATE_DEVICE BlockRows(const rules::Pages& pages, rules::Band band,
                           const schedule::WorkItem& item)
      : pages_(pages),
        kv_batch_(item.sequence.kv_batch),
        start_(item.sequence.k.start),
        // Keys before the window may lie on pages that have been freed.
        live_{greater(rules::live_keys(item.sequence, band, 0).begin, item.columns.begin),
              item.columns.end} {}

  FOVEATE_DEVICE void look_up(int first_key) {
    FOVEATE_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const int key = first_key + 32 * i + ptx::lane();
      const rules::PagePlace place = pages_.place_of(start_ + key);
      const bool live = live_.holds(key);
      row_[i] = live ? place.row : -1;
      entry_[i] = kv_batch_;
      if (live && pages_.paged()) entry_[i] = pages_.page(kv_batch_, place.column);
    }
  }

  FOVEATE_DEVICE void addresses(const Strided<const char>& head, u64 (&rows)[kCount]) const {
    FOVEATE_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const void* address = head.at({entry_[i], 0, row_[i]});
      if (pages_.paged() && !pages_.exists(entry_[i])) address = &kPoisonRow;
      rows[i] = row_[i] < 0 ? 0 : reinterpret_cast<u64>(address);
    }
  }

 private:
  const rules::Pages& pages_;
  int kv_batch_;
  int start_;
  Range live_;
  int entry_[kCount];
  int row_[kCount];  // negative: the key isn't wanted
};

}  // namespace foveate::hopper
