// A bit for each of a thread's cells. Selecting by a bit costs one instruction a cell, where
// comparing with both ends of a range costs three.
#pragma once

#include "kernels/fragment/fragment.cuh"

namespace foveate::kernels {

template <int kColumns>
class CellSet {
 public:
  static_assert(kColumns <= 128, "a row's cells fill at most one word");

  FOVEATE_DEVICE bool has(Cell cell) const {
    return (bits_[cell.half()] & 1U << cell.ordinal()) != 0;
  }

  // A bit for each of a row's cells in `columns`, counted from the fragment's first.
  FOVEATE_DEVICE static u32 cells_in(Range columns) {
    return ptx::low_bits(cells_before(columns.end)) & ~ptx::low_bits(cells_before(columns.begin));
  }

  FOVEATE_DEVICE void fill() { bits_[0] = bits_[1] = ~0U; }
  FOVEATE_DEVICE void assign(int half, Range columns) { bits_[half] = cells_in(columns); }
  FOVEATE_DEVICE void keep_cells(int half, u32 cells) { bits_[half] &= cells; }

  FOVEATE_DEVICE void pin() {
    for (u32& word : bits_) ptx::pin(word);
  }

  // Keeps a row's cells whose columns are set in `words`, a bit for every column.
  FOVEATE_DEVICE void keep(int half, const u32* words) {
    u32 mine = 0;
    FOVEATE_UNROLL
    for (int i = 0; i < kColumns / 32; ++i) {
      // The thread has two bits of each byte; the product lines them up in the top byte.
      const u32 pairs = words[i] >> thread_column() & 0x03030303U;
      mine |= pairs * 0x01041040U >> 24U << (8 * i);
    }
    bits_[half] &= mine;
  }

 private:
  FOVEATE_DEVICE static int cells_before(int column) {
    const int distance = clamped(column - thread_column(), 0, kColumns);
    return distance / 8 * 2 + lesser(distance % 8, 2);
  }

  u32 bits_[2] = {};
};

}  // namespace foveate::kernels
