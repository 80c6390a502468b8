// Tiles in shared memory: how TMA fills and drains them, and products over them.
#pragma once

#include "kernels/fragment/rows.cuh"
#include "kernels/hopper/config.hpp"
#include "kernels/hopper/params.hpp"
#include "kernels/ptx/copy.cuh"
#include "kernels/ptx/wgmma.cuh"

namespace foveate::hopper {

using kernels::Both;
using kernels::Cell;
using kernels::Fragment;
using kernels::Packed;
using kernels::Position;
using kernels::Row;

// Where a tile lies in its tensor, and how many rows from there are its sequence's to touch.
struct Window {
  Position first;
  int rows;           // any int
  bool once = false;  // no other CTA loads it
};

// Where TMA finds `rows` of a window. See TensorMap.
class Box {
 public:
  Box() = default;
  FOVEATE_DEVICE Box(const TensorMap& map, const Window& window, int rows)
      : missing_(rows - clamped(window.rows, 0, rows)) {
    const Position& first = window.first;
    const u64 bytes = first.batch * map.batch_bytes + first.head * map.head_bytes +
                      (first.row - missing_) * map.row_bytes;
    const u64 units = missing_ == rows ? 0 : bytes / TensorMap::kLowUnit;
    low_ = static_cast<int>(units % TensorMap::kDigits);
    high_ = static_cast<int>(units / TensorMap::kDigits);
  }

  FOVEATE_DEVICE ptx::Corner corner(int column) const {
    return {{column, missing_, low_, high_, 0}};
  }

  FOVEATE_DEVICE Box of_lane(int lane) const {
    Box box = *this;
    box.missing_ = ptx::from_lane(missing_, lane);
    box.low_ = ptx::from_lane(low_, lane);
    box.high_ = ptx::from_lane(high_, lane);
    return box;
  }

 private:
  int missing_;
  int low_;
  int high_;
};

FOVEATE_DEVICE Window held_window(const schedule::WorkItem& item, Side side) {
  const rules::Extent extent = item.sequence.extent(side);
  return {{item.sequence.batch_of(side), item.head, extent.start + item.row},
          extent.length - item.row,
          true};
}

// `column` is the block's first, and `side` that of the columns.
FOVEATE_DEVICE Window streamed_window(const schedule::WorkItem& item, Side side, int head,
                                      int column) {
  return {{item.sequence.batch_of(side), head, item.sequence.extent(side).start + column},
          item.columns.end - column};
}

FOVEATE_DEVICE Range uniform(Range range) {
  return {ptx::uniform(range.begin), ptx::uniform(range.end)};
}

// What a warpgroup's rows see. The warpgroup can skip blocks outside `any`. A first tile's
// warpgroup may lie before the sequence.
FOVEATE_DEVICE rules::Reach warpgroup_reach(const rules::Visibility& visibility, Side side,
                                            int first_row, int pack = 1) {
  return visibility.reach(
      side, {greater(first_row, 0) / pack, ceil_div(first_row + kWarpgroupRows, pack)});
}

// Panels of 64 columns, each swizzled. TMA fills columns past kDim with zeros.
template <int kRows, int kDim>
struct alignas(1024) Tile {
  static constexpr int kPanels = ceil_div(kDim, kPanelColumns);
  static constexpr u32 kRowBytes = 2 * kPanelColumns;
  static constexpr u32 kPanelBytes = kRows * kRowBytes;
  static constexpr u32 kBytes = kPanels * kPanelBytes;

  char bytes[kBytes];

  FOVEATE_DEVICE u32 address() const { return ptx::shared_address(bytes); }

  FOVEATE_DEVICE ptx::Descriptor descriptor(int first_row = 0) const {
    return {address() + first_row * kRowBytes, kPanelBytes};
  }

  // The offset of columns [16 * step, 16 * step + 16).
  FOVEATE_DEVICE static constexpr u32 column_step(int step) {
    return step / 4 * kPanelBytes + step % 4 * 32;
  }

  // The offset of rows [16 * step, 16 * step + 16).
  FOVEATE_DEVICE static constexpr u32 row_step(int step) { return step * 16 * kRowBytes; }

  // The offset of a row's `chunk`-th 16 bytes.
  FOVEATE_DEVICE static constexpr u32 offset(u32 row, u32 chunk) {
    return chunk / 8 * kPanelBytes + row * kRowBytes + ((chunk ^ row) % 8) * 16;
  }

  // The lane's address for moving a warp's rows of columns [16 * step, 16 * step + 16) as four
  // matrices. The swizzle is an exclusive or, so one register serves for every step.
  FOVEATE_DEVICE u32 operand_address(int first_row, int step) const {
    const u32 first =
        address() + first_row * kRowBytes + offset(ptx::lane() % 16, ptx::lane() / 16);
    return (first ^ step % 4 * 32U) + step / 4 * kPanelBytes;
  }

  // Whole panels of this tile, as a narrower one.
  template <int kWidth>
  FOVEATE_DEVICE const Tile<kRows, kWidth>& columns_from(int first) const {
    return *reinterpret_cast<const Tile<kRows, kWidth>*>(bytes +
                                                         first / kPanelColumns * kPanelBytes);
  }

  // The caller makes `done` expect kBytes.
  FOVEATE_DEVICE void load(const TensorMap& map, const Window& window, ptx::Barrier& done,
                           int first_column = 0) {
    each_box(map, window, first_column, [&](const ptx::Corner& corner, u32 at) {
      ptx::load_box(address() + at, &map, corner, done, window.once);
    });
  }

  FOVEATE_DEVICE static void prefetch(const TensorMap& map, const Window& window,
                                      int first_column = 0) {
    each_box(map, window, first_column,
             [&](const ptx::Corner& corner, u32) { ptx::prefetch_box(&map, corner); });
  }

  FOVEATE_DEVICE void store(const TensorMap& map, const Window& window) const {
    each_box(map, window, 0, [&](const ptx::Corner& corner, u32 at) {
      ptx::store_box(&map, corner, address() + at);
    });
    ptx::commit_stores();
  }

 private:
  template <class Visit>
  FOVEATE_DEVICE static void each_box(const TensorMap& map, const Window& window, int first_column,
                                      Visit visit) {
    const Box box(map, window, kRows);
    FOVEATE_UNROLL
    for (int panel = 0; panel < kPanels; ++panel) {
      visit(box.corner(first_column + panel * kPanelColumns), panel * kPanelBytes);
    }
  }
};

template <class Registers>
FOVEATE_DEVICE void pin(Registers& registers) {
  FOVEATE_UNROLL
  for (int i = 0; i < Registers::kSize; ++i) ptx::pin(registers.value[i]);
}

// Waits until all but the latest products are done, which frees the registers named.
template <int kStillRunning, class... Registers>
FOVEATE_DEVICE void wait_for_products(Registers&... registers) {
  ptx::wgmma_wait<kStillRunning>();
  (pin(registers), ...);
}

// Starts dots = held[first_row : first_row + 64] * streamed^T, plus the old ones when `add` is set.
template <Element kElement, int kRows, int kColumns, int kDim>
FOVEATE_DEVICE void start_dots(Fragment<kColumns>& dots, const Tile<kRows, kDim>& held,
                               int first_row, const Tile<kColumns, kDim>& streamed,
                               bool add = false) {
  const ptx::Descriptor a = held.descriptor(first_row);
  const ptx::Descriptor b = streamed.descriptor();
  ptx::wgmma_begin();
  FOVEATE_UNROLL
  for (int step = 0; step < padded(kDim) / 16; ++step) {
    ptx::Wgmma<kElement, kColumns>::template from_shared<0, 0>(
        dots.value, a.at(held.column_step(step)), b.at(streamed.column_step(step)),
        add || step > 0);
  }
  ptx::wgmma_commit();
}

// Starts sum = weights * streamed, plus the old sum when `add` is set. One instruction makes at
// most kWidest columns.
template <int kWidest = 256, Element kElement, int kColumns, int kDim>
FOVEATE_DEVICE void start_weighted_sum(Fragment<padded(kDim)>& sum,
                                       Packed<kElement, kColumns>& weights,
                                       const Tile<kColumns, kDim>& streamed, bool add = true) {
  const ptx::Descriptor b = streamed.descriptor();
  pin(sum);
  pin(weights);
  ptx::wgmma_begin();
  FOVEATE_UNROLL
  for (int step = 0; step < kColumns / 16; ++step) {
    constexpr int kFirst = lesser(padded(kDim), kWidest);
    ptx::Wgmma<kElement, kFirst>::template from_registers<1>(
        sum.value, &weights.value[4 * step], b.at(streamed.row_step(step)), add || step > 0);
    if constexpr (kFirst < padded(kDim)) {
      ptx::Wgmma<kElement, padded(kDim) - kFirst>::template from_registers<1>(
          sum.value + kFirst / 2, &weights.value[4 * step],
          b.at(streamed.row_step(step) + streamed.column_step(kFirst / 16)), add || step > 0);
    }
  }
  ptx::wgmma_commit();
}

// Starts sum = left^T * right.
template <Element kElement, int kRows, int kDim>
FOVEATE_DEVICE void start_transposed_sum(Fragment<kDim>& sum,
                                         const Tile<kRows, kWarpgroupRows>& left,
                                         const Tile<kRows, kDim>& right) {
  const ptx::Descriptor a = left.descriptor();
  const ptx::Descriptor b = right.descriptor();
  ptx::wgmma_begin();
  FOVEATE_UNROLL
  for (int step = 0; step < kRows / 16; ++step) {
    ptx::Wgmma<kElement, kDim>::template from_shared<1, 1>(sum.value, a.at(left.row_step(step)),
                                                           b.at(right.row_step(step)), step > 0);
  }
  ptx::wgmma_commit();
}

// Writes a warp's rows of `tile`, which start at `first_row`.
template <Element kElement, int kRows, int kDim, int kColumns>
FOVEATE_DEVICE void store_packed(Tile<kRows, kDim>& tile, int first_row,
                                 const Packed<kElement, kColumns>& from) {
  FOVEATE_UNROLL
  for (int step = 0; step < kColumns / 16; ++step) {
    const u32* words = &from.value[4 * step];
    ptx::store_matrices(tile.operand_address(first_row, step),
                        {words[0], words[1], words[2], words[3]});
  }
}

// The same for a warp's sums, which it scales and rounds.
template <Element kElement, int kRows, int kDim>
FOVEATE_DEVICE void store_finished(Tile<kRows, kDim>& tile, int first_row,
                                   const Fragment<padded(kDim)>& sums,
                                   const Both<kernels::Finish>& finish) {
  Packed<kElement, padded(kDim)> packed;
  FOVEATE_UNROLL
  for (int i = 0; i < packed.kSize; ++i) {
    packed.value[i] = finish[i % 2].template word<kElement>(sums, i % 2, i / 2);
  }
  store_packed(tile, first_row, packed);
}

}  // namespace foveate::hopper
