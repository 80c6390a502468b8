// Matrices in shared memory, and how a CTA's threads fill them.
#pragma once

#include "base/small_floats.cuh"
#include "kernels/portable/roles.cuh"

namespace foveate::portable {

// The first `bytes` of the kBytes at `from`, then zeros. With kWhole, `bytes` is all or none.
template <int kBytes, bool kWhole>
FOVEATE_DEVICE ptx::Words fetch(const char* from, int bytes) {
  struct alignas(kBytes) Vector {
    u32 word[kBytes / 4];
  };
  ptx::Words x{};
  if (bytes >= kBytes) {
    const Vector whole = *reinterpret_cast<const Vector*>(from);
    FOVEATE_UNROLL
    for (int i = 0; i < kBytes / 4; ++i) x.word[i] = whole.word[i];
  } else if constexpr (!kWhole) {
    FOVEATE_UNROLL
    for (int i = 0; i < kBytes - 1; ++i) {
      if (i < bytes) x.word[i / 4] |= u32{static_cast<unsigned char>(from[i])} << (i % 4 * 8);
    }
  }
  return x;
}

// The first `count` of kCount elements, of kBytes each, that lie `step` bytes apart; then zeros.
template <int kBytes, int kCount>
FOVEATE_DEVICE ptx::Words fetch_apart(const char* from, i64 step, int count) {
  ptx::Words x{};
  FOVEATE_UNROLL
  for (int i = 0; i < kCount; ++i, from += step) {
    if (i >= count) continue;
    const u32 bits = kBytes == 4   ? *reinterpret_cast<const u32*>(from)
                     : kBytes == 2 ? *reinterpret_cast<const u16*>(from)
                                   : static_cast<unsigned char>(*from);
    x.word[i * kBytes / 4] |= bits << (i * kBytes % 4 * 8);
  }
  return x;
}

template <Element kWide>
FOVEATE_DEVICE u32 widened_pair(u16 pair) {
  if constexpr (!kConfig.fnuz) return ptx::widen_e4m3<kWide>(pair);
  return ptx::pack<kWide>(kernels::from_e4m3<true>(pair), kernels::from_e4m3<true>(pair >> 8U));
}

// Sixteen bytes of elements, from as many e4m3 numbers.
FOVEATE_DEVICE ptx::Words widened(const ptx::Words& narrow) {
  ptx::Words wide;
  FOVEATE_UNROLL
  for (int i = 0; i < 4; ++i) {
    if constexpr (kElement == Element::kFloat32) {
      const auto code = static_cast<u16>(narrow.word[0] >> (8 * i) & 0xffU);
      wide.word[i] = widened_pair<Element::kBFloat16>(code) << 16U;
    } else {
      wide.word[i] = widened_pair<kElement>(static_cast<u16>(narrow.word[i / 2] >> (i % 2 * 16)));
    }
  }
  return wide;
}

// Where a row of a matrix comes from.
struct Source {
  const char* data;
  bool wanted;           // otherwise the row is 0
  bool missing = false;  // its page doesn't exist, and the row is NaN
  i64 step = 0;          // in an unaligned cache, the bytes from one column to the next
  // From column `split` on, `later` stands in for `data`.
  int split = kMaxRows;
  const char* later = nullptr;

  FOVEATE_DEVICE Source for_column(int column) const {
    Source part = *this;
    if (kConfig.q_rope && column >= split) part.data = later;
    return part;
  }
};

// Eight threads copy each panel of a row. A thread has a part in every kRowStep-th row.
constexpr int kRowStep = kShape.threads() / 8;
static_assert(kRowStep % 8 == 0, "a thread's rows are swizzled alike");

constexpr int kUnitColumns = 16 / kElementBytes;

// The thread's first column. A Source that is to be copied points there.
FOVEATE_DEVICE int copied_column() { return static_cast<int>(threadIdx.x % 8) * kUnitColumns; }

template <int kRows>
struct Sources {
  static constexpr int kCount = ceil_div(kRows, kRowStep);
  Source of[kCount];

  // The row of the matrix that the i-th stands for. It may be past the last.
  FOVEATE_DEVICE static int row(int i) { return static_cast<int>(threadIdx.x / 8) + i * kRowStep; }
};

// Swizzled panels of 128-byte rows, so that no access has a bank conflict. Columns from kDim to the
// next multiple of 16 are 0.
template <int kRows, int kDim>
struct Tile {
  static constexpr int kRowBytes = padded(kDim) * kElementBytes;
  static constexpr int kPanels = ceil_div(kRowBytes, kPanelBytes);

  u32 start;  // a multiple of 128, but for what moved() puts in its low bits

  // Of byte `near + far` of row `row + octets * 8`. `near` is less than the lowest set bit of
  // `far`. A thread's own offsets go in `row` and `near`, so that the others can fold to constants.
  FOVEATE_DEVICE u32 offset(u32 row, u32 near, u32 octets, u32 far) const {
    const u32 mine = (start ^ near ^ row % 8 * 16) + row * kPanelBytes;
    return (mine ^ far % kPanelBytes) + (far / kPanelBytes * kRows + octets * 8) * kPanelBytes;
  }

  // The same from a later corner, which takes a warp's own offsets. `rows` is a multiple of 8, and
  // no `far` may share a set bit with `bytes % 128`.
  FOVEATE_DEVICE Tile moved(u32 rows, u32 bytes) const { return {offset(0, 0, rows / 8, bytes)}; }

  // For the wave layer: 16 rows from `first_row`, and columns [16 * step, 16 * step + 16).
  FOVEATE_DEVICE auto operand(u32 first_row, u32 step) const {
    return [=, *this](u32 row, u32 byte) { return offset(row, byte, first_row / 8, 32 * step); };
  }

  // The rows are there after the copies' commit and wait, and a barrier.
  template <bool kNarrow = false, bool kApart = false>
  FOVEATE_DEVICE void fill(const Sources<kRows>& sources) const {
    if constexpr (wave::kHasAsyncCopies && !kNarrow && !kApart) {
      FOVEATE_UNROLL
      for (int i = 0; i < sources.kCount; ++i) copy_row(sources, i);
    } else {
      load_and_store<kNarrow, kApart>(sources);
    }
  }

 private:
  // Sixteen bytes of the tile.
  struct Unit {
    Source source;
    u32 to;
    int column;  // of the panel
    int count;   // of the columns that are read
    bool exists;

    FOVEATE_DEVICE void spoil() const { shared_at<ptx::Words>(to) = {{~0U, ~0U, ~0U, ~0U}}; }

    template <bool kNarrow, bool kApart>
    FOVEATE_DEVICE ptx::Words load() const {
      constexpr int kBytes = kNarrow ? 1 : kElementBytes;
      if constexpr (kApart) {
        return fetch_apart<kBytes, kUnitColumns>(source.data + column * source.step, source.step,
                                                 exists ? count : 0);
      }
      return fetch<kUnitColumns * kBytes, kDim % kUnitColumns == 0>(
          source.data + i64{column} * kBytes, exists ? count * kBytes : 0);
    }
  };

  FOVEATE_DEVICE void copy_row(const Sources<kRows>& sources, int i) const {
    const auto each_unit = [&](auto visit) {
      FOVEATE_UNROLL
      for (int panel = 0; panel < kPanels; ++panel) {
        const Unit one = unit(sources, i * kPanels + panel);
        if (one.exists) visit(one);
      }
    };
    if (sources.of[i].missing) return each_unit([](const Unit& one) { one.spoil(); });
    each_unit([](const Unit& one) {
      wave::copy_async<16>(one.to, one.source.data + i64{one.column} * kElementBytes,
                           one.count * kElementBytes);
    });
  }

  // The loads go out in batches, so that they share one wait.
  template <bool kNarrow, bool kApart>
  FOVEATE_DEVICE void load_and_store(const Sources<kRows>& sources) const {
    constexpr int kUnits = Sources<kRows>::kCount * kPanels;
    constexpr int kBatch = kApart ? 1 : kNarrow ? 8 : 4;
    FOVEATE_UNROLL
    for (int first = 0; first < kUnits; first += kBatch) {
      ptx::Words loaded[kBatch];
      FOVEATE_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        if (first + i < kUnits)
          loaded[i] = unit(sources, first + i).template load<kNarrow, kApart>();
      }
      FOVEATE_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        if (first + i >= kUnits) continue;
        const Unit one = unit(sources, first + i);
        if (!one.exists) continue;
        if (one.source.missing) {
          one.spoil();
        } else {
          shared_at<ptx::Words>(one.to) = kNarrow ? widened(loaded[i]) : loaded[i];
        }
      }
    }
  }

  FOVEATE_DEVICE Unit unit(const Sources<kRows>& sources, int index) const {
    const int i = index / kPanels;
    const int panel = index % kPanels;
    const u32 chunk = threadIdx.x % 8;
    const int column = 8 * panel * kUnitColumns + copied_column();
    const bool whole_panel = (panel + 1) * 8 * kUnitColumns <= kDim;
    const int count = whole_panel ? kUnitColumns : clamped(kDim - column, 0, int{kUnitColumns});
    return {sources.of[i].for_column(column),
            offset(sources.row(0), 16 * chunk, i * kRowStep / 8, panel * kPanelBytes),
            8 * panel * kUnitColumns, sources.of[i].wanted ? count : 0,
            (whole_panel || column < padded(kDim)) &&
                ((i + 1) * kRowStep <= kRows || sources.row(i) < kRows)};
  }
};

// One of the tile's own two matrices. Making it starts its copies.
template <int kDim>
class Held {
 public:
  FOVEATE_DEVICE Held(const CommonParams& params, const WorkItem& item, const Input& input,
                      u32 start, const LastColumns& last = {})
      : tile_{start} {
    const auto source = [&](int row_in_tile, int column = 0) {
      const Row row(item, kSide, row_in_tile, pack_of(params));
      constexpr i64 kBytes = kConfig.fp8_queries ? 1 : kElementBytes;
      Source found{input.at(row.position) + column * kBytes, row.used};
      if constexpr (kConfig.q_rope) {
        found.split = last.start;
        found.later = last.input.at(row.position) + (column - last.start) * kBytes;
      }
      return found;
    };
    if constexpr (kShape.staged) {
      Sources<kShape.rows()> sources;
      FOVEATE_UNROLL
      for (int i = 0; i < sources.kCount; ++i)
        sources.of[i] = source(sources.row(i), copied_column());
      tile_.template fill<kConfig.fp8_queries>(sources);
    } else {
      each_stripe([&](int stripe) {
        rows_[stripe] = kernels::both(
            [&](int half) { return source(stripe_row(stripe) + kernels::thread_row(half)); });
      });
    }
  }

  // If it is staged.
  FOVEATE_DEVICE Tile<kShape.rows(), kDim> tile() const { return tile_; }

  // Of one of the thread's rows, from byte `at`.
  template <int kBytes>
  FOVEATE_DEVICE ptx::Words bytes(int stripe, int half, int at) const {
    if constexpr (kShape.staged && kBytes == 16) {
      return shared_at<ptx::Words>(
          tile_.offset(kernels::thread_row(0), 0, stripe_row(stripe) / 8 + half, at));
    } else {
      constexpr int kDataBytes = kDim * kElementBytes;
      const Source row = rows_[stripe][half].for_column(at / kElementBytes);
      return fetch<kBytes, kDataBytes % kBytes == 0>(row.data + at,
                                                     row.wanted ? kDataBytes - at : 0);
    }
  }

  // Columns [16 * step, 16 * step + 16) of a stripe of 16-bit elements.
  FOVEATE_DEVICE wave::Left left(int stripe, int step) const {
    const auto word = [&](int half, int byte) {
      return bytes<4>(stripe, half, 32 * step + byte + 2 * kernels::thread_column()).word[0];
    };
    return kShape.staged
               ? wave::load_left(tile_.moved(stripe_row(0), 0).operand(kStripeRows * stripe, step))
               : wave::Left{{word(0, 0), word(1, 0), word(0, 16), word(1, 16)}};
  }

 private:
  Tile<kShape.rows(), kDim> tile_;
  Striped<Both<Source>> rows_;  // unless staged
};

FOVEATE_DEVICE Held<kVariant.head_dim> held_heads(const CommonParams& params, const WorkItem& item,
                                                  const LastColumns& last = {}) {
  return {params, item, kSide == Side::kQuery ? params.q : params.k, kConfig.control_bytes(), last};
}

FOVEATE_DEVICE Held<kVariant.value_dim> held_values(const CommonParams& params,
                                                    const WorkItem& item) {
  constexpr u32 kStart = kConfig.control_bytes() + kConfig.held_bytes(kVariant.head_dim);
  return {params, item, kSide == Side::kQuery ? params.dout : params.v, kStart};
}

}  // namespace foveate::portable
