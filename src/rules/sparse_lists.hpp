// Which keys a query's list names, and which keys the query may see at all.
#pragma once

#include "rules/pages.hpp"

namespace foveate::rules {

// What one row of q knows of its sequence.
struct Query {
  int sequence;  // Sequence::index
  int kv_batch;
  int first_key;  // the row or cache slot of the sequence's key 0
  int keys;       // it sees only the first this many
  int rows_left;  // the sequence's queries from this one on; 0 for padding, or if it is faulty
  int faulty;

  FOVEATE_SHARED constexpr bool used() const { return rows_left > 0; }
};

struct Queries {
  Batch batch;
  bool causal = false;
  int ratio = 1;     // the tokens that a key stands for
  Indices totals{};  // each sequence's tokens

  // The owner of a row of q or k. Requires that the batch is in order.
  FOVEATE_SHARED constexpr Sequence sequence_at(Side side, int entry, int row) const {
    if (!batch.packed()) return batch.at(entry);
    const Indices& offsets = side == Side::kQuery ? batch.q.offsets : batch.k.offsets;
    if (row < offsets[0]) return batch.at(batch.sequences + 1);
    int low = 0;
    for (int high = batch.sequences; low < high;) {
      const int middle = low + (high - low + 1) / 2;
      if (offsets[middle] <= row) {
        low = middle;
      } else {
        high = middle - 1;
      }
    }
    return batch.at(low);
  }

  FOVEATE_SHARED constexpr Query of(const Sequence& sequence, int row) const {
    const int rows_left = greater(sequence.q.length - (row - sequence.q.start), 0);
    return {sequence.index,   sequence.kv_batch,
            sequence.k.start, rows_left > 0 ? visible(sequence, rows_left) : 0,
            rows_left,        sequence.faulty};
  }

  FOVEATE_SHARED constexpr Query at(int entry, int row) const {
    return of(sequence_at(Side::kQuery, entry, row), row);
  }

 private:
  FOVEATE_SHARED constexpr int visible(const Sequence& sequence, int rows_left) const {
    if (!causal) return sequence.k.length;
    const i64 whole = i64{sequence.k.length} * ratio;
    const i64 tokens = totals.given() ? totals[sequence.index]
                                      : clamped<i64>(sequence.q.length, whole, whole + ratio - 1);
    const i64 seen = clamped<i64>(tokens - rows_left + 1, 0, whole);
    return static_cast<int>(ratio == 1 ? seen : seen / ratio);
  }
};

// One query's entries. With blocks, an entry takes `block` slots, of which each names one key.
struct KeyList {
  char* data;
  i64 stride;  // in bytes
  bool wide;   // int64
  int block;

  // An entry as it is stored. A GPU waits for it only where it is first used.
  struct Words {
    int low;
    int high;  // if it is wide
  };

  FOVEATE_SHARED Words words(int place) const {
    const int* at = reinterpret_cast<const int*>(data + place * stride);
    return {at[0], at[wide ? 1 : 0]};
  }
  FOVEATE_SHARED i64 entry_of(Words words) const {
    return wide ? words.high * (i64{1} << 32) + static_cast<u32>(words.low) : words.low;
  }
  FOVEATE_SHARED i64 entry(int place) const { return entry_of(words(place)); }

  // Requires int32.
  FOVEATE_SHARED void set(int place, int value) const {
    *reinterpret_cast<int*>(data + place * stride) = value;
  }

  // The keys that an entry names among the first `keys`.
  FOVEATE_SHARED Range named(int place, int keys) const { return named_by(entry(place), keys); }

  // -1 if the slot names none of the first `keys`.
  FOVEATE_SHARED int key(int slot, int keys) const {
    return key_in(entry(place_of(slot)), slot, keys);
  }

  // The same for slots that lie `step` apart, whose loads go out together. Those from `end` on name
  // no key.
  template <int kCount>
  FOVEATE_SHARED void keys_of(int (&found)[kCount], int first, int step, int end, int keys) const {
    i64 entries[kCount];
    for (int i = 0; i < kCount; ++i)
      entries[i] = entry(place_of(lesser(first + i * step, end - 1)));
    for (int i = 0; i < kCount; ++i) {
      const int slot = first + i * step;
      found[i] = slot < end ? key_in(entries[i], slot, keys) : -1;
    }
  }

  FOVEATE_SHARED int place_of(int slot) const { return block == 1 ? slot : slot / block; }

  FOVEATE_SHARED Range named_by(i64 n, int keys) const {
    if (n < 0 || n >= keys || n * block >= keys) return {0, 0};
    const int first = static_cast<int>(n) * block;
    return {first, lesser(first + block, keys)};
  }

  FOVEATE_SHARED int key_in(i64 n, int slot, int keys) const {
    const Range range = named_by(n, keys);
    const int found = range.begin + (slot - place_of(slot) * block);
    return found < range.end ? found : -1;
  }
};

// A tensor of lists. Strides are in bytes.
struct KeyLists {
  char* data = nullptr;
  i64 batch_stride = 0;
  i64 row_stride = 0;
  i64 list_stride = 0;
  i64 entry_stride = 0;
  bool wide = false;
  int count = 1;  // for each query
  int keep = 0;
  int block = 1;

  FOVEATE_SHARED KeyList at(int batch, int row, int list) const {
    return {data + batch * batch_stride + row * row_stride + list * list_stride, entry_stride, wide,
            block};
  }
};

constexpr int kNoKey = -1;  // as a CacheSlot's row

// `key` is below query.keys, or -1.
FOVEATE_SHARED constexpr CacheSlot locate(const Pages& pages, const Query& query, int key) {
  if (key < 0) return {0, kNoKey};
  Sequence sequence{};
  sequence.kv_batch = query.kv_batch;
  sequence.k.start = query.first_key;
  return pages.locate(sequence, key);
}

}  // namespace foveate::rules
