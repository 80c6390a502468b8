// The portable kernels' tiles as the sparse ones use them. Expects `constexpr Config kConfig`, as
// do the headers that include this.
#pragma once

#include "kernels/sparse/config.hpp"
#include "kernels/sparse/queries.cuh"

namespace foveate::portable {
constexpr Config kConfig = sparse::kConfig.as_portable();
}

#include "kernels/portable/arithmetic.cuh"

namespace foveate::sparse {

using kernels::Both;
using kernels::Cell;
using kernels::Fragment;
using kernels::Row;
using portable::shared_at;
using portable::Striped;
using portable::Tile;
using portable::warp_index;
using portable::warp_slice;

constexpr Element kElement = kConfig.element;
constexpr Shape kShape = kConfig.shape;
constexpr int kRows = kShape.rows;
constexpr int kColumns = kShape.columns;
constexpr int kHeadDim = kConfig.head_dim;
constexpr int kValueDim = kConfig.value_dim;

// The values are widened one by one, since each 128 have a factor.
template <int kTileRows>
FOVEATE_DEVICE void fill_from_scaled_rows(Tile<kTileRows, kHeadDim> tile,
                                          const portable::Sources<kTileRows>& sources) {
  constexpr rules::ScaledRow kRow{kHeadDim, kValueDim};
  const u32 chunk = threadIdx.x % 8;
  FOVEATE_UNROLL
  for (int i = 0; i < sources.kCount; ++i) {
    if (sources.row(i) >= kTileRows) continue;
    const portable::Source& source = sources.of[i];
    ptx::Words loaded[tile.kPanels];
    FOVEATE_UNROLL
    for (int panel = 0; panel < tile.kPanels; ++panel) {
      const int column = 64 * panel + portable::copied_column();
      const bool wanted = source.wanted && column < kHeadDim;
      if (64 * panel < kValueDim) {
        loaded[panel] = portable::fetch<8, true>(source.data + column, wanted ? 8 : 0);
        loaded[panel].word[2] =
            portable::fetch<4, true>(source.data + kRow.factor_byte(64 * panel), wanted ? 4 : 0)
                .word[0];
      } else {
        loaded[panel] =
            portable::fetch<16, true>(source.data + kRow.wide_byte(column), wanted ? 16 : 0);
      }
    }
    FOVEATE_UNROLL
    for (int panel = 0; panel < tile.kPanels; ++panel) {
      const u32* words = loaded[panel].word;
      const bool narrow = 64 * panel < kValueDim;
      const float factor = narrow ? __uint_as_float(words[2]) : 1.0F;
      ptx::Words wide;
      FOVEATE_UNROLL
      for (int j = 0; j < 4; ++j) {
        const auto codes = static_cast<u16>(words[j / 2] >> (j % 2 * 16));
        const ptx::Pair pair =
            narrow ? ptx::unpack<Element::kFloat16>(ptx::widen_e4m3<Element::kFloat16>(codes))
                   : ptx::unpack<Element::kBFloat16>(words[j]);
        wide.word[j] =
            source.missing ? ~0U : ptx::pack<kElement>(pair.low * factor, pair.high * factor);
      }
      shared_at<ptx::Words>(tile.offset(sources.row(0), 16 * chunk, i * portable::kRowStep / 8,
                                        panel * kPanelBytes)) = wide;
    }
  }
}

// Starts to fill a tile with rows of k or v. `slot_of(row)` says where each lies.
template <int kTileRows, int kDim, class SlotOf>
FOVEATE_DEVICE void fill_keys(Tile<kTileRows, kDim> tile, const rules::View& view, int kv_head,
                              SlotOf slot_of) {
  constexpr bool kNarrow = kConfig.keys != Storage::kPlain;
  constexpr i64 kBytes = kNarrow ? 1 : portable::kElementBytes;
  const i64 step = kConfig.unaligned ? view.dim_stride * kBytes : kBytes;
  const char* first = view.data + kv_head * view.head_stride * kBytes;
  if (kConfig.keys != Storage::kScaledRows) first += portable::copied_column() * step;
  portable::Sources<kTileRows> sources;
  FOVEATE_UNROLL
  for (int i = 0; i < sources.kCount; ++i) {
    const rules::CacheSlot slot = slot_of(lesser(sources.row(i), kTileRows - 1));
    const i64 offset =
        greater(slot.entry, 0) * view.batch_stride + greater(slot.row, 0) * view.row_stride;
    sources.of[i] = {first + offset * kBytes, slot.entry >= 0 && slot.row >= 0, slot.entry < 0,
                     step};
  }
  if constexpr (kConfig.keys == Storage::kScaledRows && kDim == kHeadDim) {
    fill_from_scaled_rows(tile, sources);
  } else {
    tile.template fill<kNarrow, kConfig.unaligned>(sources);
  }
}

// Likewise with rows of q or dout. `row_of(row)` gives each one's address, or null for zeros.
template <int kTileRows, int kDim, class RowOf>
FOVEATE_DEVICE void fill_heads(Tile<kTileRows, kDim> tile, const rules::View& view, RowOf row_of) {
  constexpr i64 kBytes = kConfig.fp8_queries ? 1 : portable::kElementBytes;
  portable::Sources<kTileRows> sources;
  FOVEATE_UNROLL
  for (int i = 0; i < sources.kCount; ++i) {
    const char* row = row_of(sources.row(i));
    sources.of[i] = {(row != nullptr ? row : view.data) + portable::copied_column() * kBytes,
                     row != nullptr};
  }
  tile.template fill<kConfig.fp8_queries>(sources);
}

}  // namespace foveate::sparse
