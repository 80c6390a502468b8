// Writing a warp's rows of results, and reading rows back, straight from registers.
#pragma once

#include "kernels/common/fragment.cuh"
#include "kernels/common/tensors.hpp"
#include "schedule/work.hpp"

namespace foveate::kernels {

// The 16 rows of a work item that one warp owns.
struct WarpRows {
  Position first;
  int used;   // rows below this hold data; may be out of [0, 16]
  int owned;  // rows below this are written
  bool faulty;

  FOVEATE_DEVICE WarpRows(const schedule::WorkItem& item, Side side, int row_in_tile) {
    const rules::Extent extent = item.sequence.extent(side);
    const int row = item.row + row_in_tile;
    first = {item.sequence.batch, item.head, extent.start + row};
    used = extent.length - row;
    owned = extent.span - row;
    faulty = item.sequence.faulty != 0;
  }

  FOVEATE_DEVICE bool uses(int half) const { return thread_row(half) < used; }
  FOVEATE_DEVICE bool owns(int half) const { return thread_row(half) < owned; }
  FOVEATE_DEVICE Position position(int half) const {
    return {first.batch, first.head, first.row + thread_row(half)};
  }
};

// The last step for each of a thread's two rows: a factor, or zeros whatever was accumulated.
struct Finish {
  float factor[2];
  bool blank[2];

  FOVEATE_DEVICE void set(const WarpRows& rows, int half, float by, bool sees_something) {
    factor[half] = rows.faulty ? ptx::not_a_number() : by;
    blank[half] = !rows.faulty && !(rows.uses(half) && sees_something);
  }

  FOVEATE_DEVICE static Finish scaling(const WarpRows& rows, float by) {
    Finish finish{};
    finish.set(rows, 0, by, true);
    finish.set(rows, 1, by, true);
    return finish;
  }

  // The thread's two values among columns [8 * octet, 8 * octet + 8), rounded.
  template <Element kElement, int kColumns>
  FOVEATE_DEVICE u32 word(const Fragment<kColumns>& from, int half, int octet) const {
    if (octet >= kColumns / 8) return 0;
    const float* pair = &from.value[4 * octet + 2 * half];
    return blank[half] ? 0 : ptx::pack<kElement>(pair[0] * factor[half], pair[1] * factor[half]);
  }
};

// Transposes the 4 x 4 words of a quad.
FOVEATE_DEVICE void transpose_in_quad(ptx::Words& x) {
  FOVEATE_UNROLL
  for (int step = 1; step < 4; step *= 2) {
    const bool upper = (ptx::lane() & step) != 0;
    FOVEATE_UNROLL
    for (int i = 0; i < 4; ++i) {
      if ((i & step) != 0) continue;
      const u32 got = ptx::exchange(upper ? x.word[i] : x.word[i + step], step);
      x.word[i] = upper ? got : x.word[i];
      x.word[i + step] = upper ? x.word[i + step] : got;
    }
  }
}

// Each thread ends up with 8 neighbouring columns, so that stores are 16 bytes wide.
template <Element kElement, int kDim, int kColumns>
FOVEATE_DEVICE void store_rows(const Strided<u16>& tensor, const WarpRows& rows,
                               const Fragment<kColumns>& from, const Finish& finish) {
  FOVEATE_UNROLL
  for (int half = 0; half < 2; ++half) {
    u16* row = tensor.at(rows.position(half));
    FOVEATE_UNROLL
    for (int base = 0; base < kDim; base += 32) {
      ptx::Words x;
      FOVEATE_UNROLL
      for (int i = 0; i < 4; ++i) x.word[i] = finish.word<kElement>(from, half, base / 8 + i);
      transpose_in_quad(x);
      const int column = base + 4 * thread_column();
      if (!rows.owns(half)) continue;
      if (base + 32 <= kDim || column + 8 <= kDim) {
        ptx::store_global(row + column, x);
      } else if (column < kDim) {
        FOVEATE_UNROLL
        for (int i = 0; i < kDim % 8; ++i) {
          row[column + i] = static_cast<u16>(x.word[i / 2] >> (i % 2 * 16));
        }
      }
    }
  }
}

// A quarter of a row, as the thread's share of its quad. Zero past kDim, or unless `wanted`.
template <int kDim>
struct RowShare {
  static constexpr int kParts = ceil_div(kDim, 32);
  ptx::Words part[kParts];

  FOVEATE_DEVICE RowShare(const u16* row, bool wanted) {
    FOVEATE_UNROLL
    for (int p = 0; p < kParts; ++p) {
      const int column = 32 * p + 4 * thread_column();
      part[p] = {};
      if (!wanted) continue;
      if (32 * p + 32 <= kDim || column + 8 <= kDim) {
        part[p] = ptx::load_global(row + column);
      } else if (column < kDim) {
        FOVEATE_UNROLL
        for (int i = 0; i < kDim % 8; ++i) {
          part[p].word[i / 2] |= static_cast<u32>(row[column + i]) << (i % 2 * 16);
        }
      }
    }
  }

  // Of the whole rows.
  template <Element kElement>
  FOVEATE_DEVICE float dot(const RowShare& other) const {
    float low = 0;
    float high = 0;
    FOVEATE_UNROLL
    for (int i = 0; i < 4 * kParts; ++i) {
      const ptx::Pair a = ptx::unpack<kElement>(part[i / 4].word[i % 4]);
      const ptx::Pair b = ptx::unpack<kElement>(other.part[i / 4].word[i % 4]);
      low = fmaf(a.low, b.low, low);
      high = fmaf(a.high, b.high, high);
    }
    return quad_sum(low + high);
  }
};

}  // namespace foveate::kernels
