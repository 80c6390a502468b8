// Where a key of a sequence lies in k and v, be they a paged cache or not.
#pragma once

#include "rules/batch.hpp"
#include "rules/visibility.hpp"

namespace foveate::rules {

// Indices on the first two axes of k and v.
struct Slot {
  int entry;  // negative if the page table names a page that doesn't exist
  int row;
};

struct Pages {
  const int* table = nullptr;  // null: not paged
  i64 row_stride = 0;
  i64 column_stride = 0;
  int size = 0;  // keys in a page
  int count = 0;

  // `key` is below the sequence's length.
  FOVEATE_SHARED constexpr Slot locate(const Sequence& sequence, int key) const {
    const int position = sequence.k.start + key;
    if (table == nullptr) return {sequence.kv_batch, position};
    const int page = table[sequence.kv_batch * row_stride + position / size * column_stride];
    return {page < count ? page : -1, position % size};
  }
};

// The keys whose pages must exist: from the first that a query sees or that is appended, to the
// last. Others are never looked up, so an engine may free the pages that a window has passed.
FOVEATE_SHARED constexpr Range live_keys(const Sequence& sequence, Band band, int appended) {
  const Visibility visibility{band, sequence.q.length, sequence.k.length};
  const Range seen = visibility.reach(Side::kQuery, {0, sequence.q.length}).any;
  const int first_appended = sequence.k.length - appended;
  return {seen.empty() ? first_appended : lesser(seen.begin, first_appended), sequence.k.length};
}

}  // namespace foveate::rules
