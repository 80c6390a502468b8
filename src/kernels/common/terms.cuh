// What the backward pass subtracts from the logits and from dP.
#pragma once

#include "kernels/common/softmax.cuh"

namespace foveate::kernels {

// What the block's queries need subtracted, when they are a thread's two rows.
struct RowTerms {
  Shift shifts[2];
  float deltas[2];

  FOVEATE_DEVICE bool large() const { return shifts[0].large() || shifts[1].large(); }
  FOVEATE_DEVICE Shift shift(Cell cell) const { return shifts[cell.half()]; }
  FOVEATE_DEVICE float delta(Cell cell) const { return deltas[cell.half()]; }
};

// The same when they are the columns.
template <int kColumns>
struct alignas(16) ColumnTerms {
  float shifts[kColumns];
  float deltas[kColumns];

  // The warp's lanes look at all the columns between them.
  FOVEATE_DEVICE bool large() const {
    bool found = false;
    FOVEATE_UNROLL
    for (int base = 0; base < kColumns; base += 32) {
      found |= Shift{shifts[lesser(base + ptx::lane(), kColumns - 1)]}.large();
    }
    return found;
  }
  FOVEATE_DEVICE Shift shift(Cell cell) const { return {of_column(shifts, cell)}; }
  FOVEATE_DEVICE float delta(Cell cell) const { return of_column(deltas, cell); }

 private:
  // Reads a thread's two neighbouring columns with one instruction.
  FOVEATE_DEVICE static float of_column(const float* values, Cell cell) {
    const ptx::Pair pair =
        reinterpret_cast<const ptx::Pair*>(values + thread_column())[cell.column() / 2];
    return cell.index % 2 == 0 ? pair.low : pair.high;
  }
};

}  // namespace foveate::kernels
