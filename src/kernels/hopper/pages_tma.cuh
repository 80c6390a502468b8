// Fills tiles by TMA, following a page table: a box for each run of keys that lies in one page.
#pragma once

#include "kernels/hopper/tile.cuh"

namespace foveate::hopper {

// An item's blocks of K or V, last first, for a whole warp. The cache may be unpaged too. A page
// that doesn't exist reads as zeros, so an audit must spoil its sequence.
//
// Finding a box takes longer than a narrow block's products. So the lanes find 32 at a time, which
// serve several blocks, and read the page table for the next 32 meanwhile.
template <int kKeys>
class PagedBlocks {
 public:
  FOVEATE_DEVICE PagedBlocks(const rules::Pages& pages, const TensorMap& map, rules::Band band,
                             const schedule::WorkItem& item, int head)
      : pages_(pages),
        map_(map),
        item_(item),
        head_(head),
        // Keys before the window may lie on pages that have been freed.
        first_live_(rules::live_keys(item.sequence, band, 0).begin),
        end_(item.columns.begin + item.blocks * kKeys) {
    look_up();
  }

  // Comes before each load(), and is the last to look at the item.
  FOVEATE_DEVICE void advance() {
    if (lane_ + map_.boxes_a_block <= 32) return;
    const bool missing = pages_.paged() && !pages_.exists(entry_);
    mine_ = Box(map_, {{entry_, head_, row_}, missing ? 0 : rows_}, map_.box_rows);
    lane_ = 0;
    look_up();
  }

  // With `once`, no other CTA loads these keys.
  template <int kDim>
  FOVEATE_DEVICE void load(Tile<kKeys, kDim>& tile, ptx::Barrier& full, bool once) {
    if (ptx::elect()) full.arrive_expecting(tile.kBytes);
    once ? load_boxes<true>(tile, full) : load_boxes<false>(tile, full);
    leave_block();
  }

  // Instead of load(). One lane calls `use(box, row)` for each of the block's boxes.
  template <class Use>
  FOVEATE_DEVICE void each_box(Use use) const {
    FOVEATE_NO_UNROLL
    for (int lane = lane_, row = kKeys - map_.box_rows; row >= 0; ++lane, row -= map_.box_rows) {
      const Box box = mine_.of_lane(lane);
      if (ptx::elect()) use(box, row);
    }
  }
  FOVEATE_DEVICE void leave_block() { lane_ += map_.boxes_a_block; }

 private:
  // Lane n has the n-th box back from `end_`.
  FOVEATE_DEVICE void look_up() {
    const int key = end_ - (ptx::lane() + 1) * map_.box_rows;
    end_ -= map_.blocks_a_warp * kKeys;
    const bool wanted = item_.columns.holds(key) && key + map_.box_rows > first_live_;
    const rules::PagePlace place = pages_.place_of(item_.sequence.k.start + key);
    row_ = place.row;
    rows_ = wanted ? item_.columns.end - key : 0;
    entry_ = item_.sequence.kv_batch;
    if (wanted && pages_.paged()) entry_ = pages_.page(entry_, place.column);
  }

  template <bool kOnce, class Target>
  FOVEATE_DEVICE void load_boxes(Target& tile, ptx::Barrier& full) const {
    const auto load_box = [&](const Box& box, int row) {
      FOVEATE_UNROLL
      for (int panel = 0; panel < Target::kPanels; ++panel) {
        ptx::load_box(tile.address() + panel * Target::kPanelBytes + row * Target::kRowBytes, &map_,
                      box.corner(panel * kPanelColumns), full, kOnce);
      }
    };
    // A box's way to the uniform registers is slow, so the smallest go several at a time.
    constexpr int kAtOnce = 4;
    constexpr int kRows = kAtOnce * kWarpRows;
    if (Target::kPanels <= 4 && kKeys % kRows == 0 && map_.box_rows == kWarpRows) {
      FOVEATE_UNROLL
      for (int first = 0; first < kKeys / kWarpRows; first += kAtOnce) {
        Box boxes[kAtOnce];
        FOVEATE_UNROLL
        for (int i = 0; i < kAtOnce; ++i) boxes[i] = mine_.of_lane(lane_ + first + i);
        if (!ptx::elect()) continue;
        FOVEATE_UNROLL
        for (int i = 0; i < kAtOnce; ++i) load_box(boxes[i], kKeys - (first + i + 1) * kWarpRows);
      }
      return;
    }
    each_box(load_box);
  }

  const rules::Pages& pages_;
  const TensorMap& map_;
  const schedule::WorkItem& item_;
  int head_;
  int first_live_;
  int end_;        // of the keys that are yet to be looked up
  int lane_ = 32;  // that has the next block's last box
  Box mine_{};
  // The lane's next box.
  int entry_;
  int row_;
  int rows_;  // from there to the item's end; 0 if the box isn't wanted
};

}  // namespace foveate::hopper
