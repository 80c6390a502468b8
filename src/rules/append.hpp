// What appending to a cache means: which sequences may append, and how rotary turns their rows.
#pragma once

#include "rules/pages.hpp"

namespace foveate::rules {

// The two columns that turn together, or the numbers in them.
template <class T>
struct Pair {
  T first;
  T second;
};

struct Rotary {
  int pairs = 0;      // 0: nothing turns
  int positions = 0;  // rows of the tables
  Indices starts;     // each sequence's first position
  bool interleaved = false;
  bool queries_advance = false;  // otherwise every query is at the first position

  FOVEATE_SHARED constexpr bool active() const { return pairs != 0; }

  // Of a query, or of an appended key.
  FOVEATE_SHARED constexpr int position(int slot, Side side, int row) const {
    return starts[slot] + (side == Side::kKey || queries_advance ? row : 0);
  }

  // How many positions a sequence uses.
  FOVEATE_SHARED constexpr int reach(int queries, int appended) const {
    return greater(queries_advance ? queries : lesser(queries, 1), appended);
  }

  FOVEATE_SHARED constexpr bool serves(int slot, int queries, int appended) const {
    const int used = reach(queries, appended);
    return !active() || used == 0 || (starts[slot] >= 0 && starts[slot] <= positions - used);
  }

  FOVEATE_SHARED constexpr Pair<int> columns(int pair) const {
    return interleaved ? Pair<int>{2 * pair, 2 * pair + 1} : Pair<int>{pair, pair + pairs};
  }

  FOVEATE_SHARED static constexpr Pair<float> turn(Pair<float> x, float cosine, float sine) {
    return {x.first * cosine - x.second * sine, x.first * sine + x.second * cosine};
  }
};

// The columns of a sequence's row of the page table that must name pages that exist.
FOVEATE_SHARED constexpr Range live_pages(const Sequence& sequence, const Pages& pages, Band band,
                                          int appended) {
  if (pages.table == nullptr) return {0, 0};
  const Range keys = live_keys(sequence, band, appended);
  if (keys.empty()) return {0, 0};
  return {(sequence.k.start + keys.begin) / pages.size,
          (sequence.k.start + keys.end - 1) / pages.size + 1};
}

FOVEATE_SHARED constexpr int page_at(const Sequence& sequence, const Pages& pages, int column) {
  return pages.table[sequence.kv_batch * pages.row_stride + column * pages.column_stride];
}

}  // namespace foveate::rules
