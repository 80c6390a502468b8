// Where each sequence of a dense or packed batch lies, and what bad index data means.
#pragma once

#include "base/math.hpp"

namespace foveate::rules {

// An optional, strided vector of int32.
struct Indices {
  const int* data = nullptr;
  i64 stride = 0;

  FOVEATE_SHARED constexpr bool given() const { return data != nullptr; }
  FOVEATE_SHARED constexpr int operator[](int i) const { return data[i * stride]; }
};

// A sequence owns rows [start, start + span) of a tensor and uses the first `length` of them.
// The others are padding: never read, and written as 0.
struct Extent {
  int start;
  int span;
  int length;
};

struct Sequence {
  // In place of `batch`: its queries are those of a list, and they see all of its keys.
  static constexpr int kListed = -1;

  int batch;  // the index on q's batch axis; 0 when packed
  Extent q;
  Extent k;
  int faulty;    // its index data is bad: both lengths are 0 and its results are NaN
  int kv_batch;  // the index on k's batch axis, or the row of the page table
  int index;     // its number in the batch, for whatever is given by sequence

  FOVEATE_SHARED constexpr bool is_listed() const { return batch == kListed; }
  FOVEATE_SHARED constexpr Extent extent(Side side) const { return side == Side::kQuery ? q : k; }
  FOVEATE_SHARED constexpr int batch_of(Side side) const {
    return side == Side::kQuery ? batch : kv_batch;
  }

  FOVEATE_SHARED constexpr void spoil() {
    faulty = 1;
    q.length = 0;
    k.length = 0;
  }
};

// The queries, the keys or the appended keys of a batch.
struct Axis {
  int rows = 0;            // of each batch entry, or of the whole tensor when packed
  Indices offsets;         // cu_seqlens
  Indices lengths;         // seqlens
  int longest = kMaxRows;  // the most that the mask, the bias and the weights have room for
};

// When the keys are a cache, the key axis has its capacity as `rows` and cache_seqlens as
// `lengths`. A sequence's keys then start after its left padding and end after the append.
struct Cache {
  // A sequence with this for its cache_seqlens only pads the batch: all its rows are padding.
  static constexpr int kSkipped = -1;

  bool given = false;
  int entries = 0;  // rows of the cache, or of its page table
  Indices rows;
  Indices leftpad;
  Axis fresh;        // k_new
  Indices faults{};  // non-zero where an audit of the pages and positions found a fault
};

// A batch is a list of sequences that between them own every row exactly once, those of a cache
// apart. The first `sequences` are the caller's. A packed batch has two more, of length 0, for the
// rows after its last offset and before its first.
struct Batch {
  int sequences = 0;
  Axis q;
  Axis k;
  Cache cache{};

  FOVEATE_SHARED constexpr bool packed() const { return q.offsets.given(); }
  FOVEATE_SHARED constexpr bool ragged() const {
    return packed() || q.lengths.given() || k.lengths.given();
  }
  FOVEATE_SHARED constexpr int all_sequences() const {
    return packed() ? sequences + 2 : sequences;
  }

  // Whether a sequence's rows lie in order inside the tensors. Unless that holds for all, no
  // row has a known owner, and the batch is the one sequence `spoiled()`. Only a packed batch can
  // be out of order.
  FOVEATE_SHARED constexpr bool in_order(int seq) const {
    return rises(owned(q, seq)) && rises(owned(k, seq)) && rises(owned(cache.fresh, seq));
  }

  FOVEATE_SHARED constexpr Sequence spoiled() const {
    return {0, {0, q.rows, 0}, {0, k.rows, 0}, 1, 0, 0};
  }

  // A sequence of a batch that isn't ragged.
  FOVEATE_SHARED constexpr Sequence whole(int seq) const {
    return {seq, {0, q.rows, q.rows}, {0, k.rows, k.rows}, 0, seq, seq};
  }

  // Requires that every sequence is in order.
  FOVEATE_SHARED constexpr Sequence at(int seq) const {
    const int entry = packed() ? 0 : seq;
    const bool real = seq < sequences;
    Sequence sequence{entry, extent(q, seq), extent(k, seq), 0, entry, real ? seq : 0};
    if (cache.given && real && !place_in_cache(sequence)) sequence.spoil();
    if (!fits(sequence.q, q) || !fits(sequence.k, k)) sequence.spoil();
    return sequence;
  }

  // The rows of k_new that a sequence appends; they become the last of its keys.
  FOVEATE_SHARED constexpr Extent appended(int seq) const {
    Extent rows = extent(cache.fresh, seq);
    if (cache.given && seq < sequences && k.lengths[seq] == Cache::kSkipped) rows.length = 0;
    return rows;
  }

 private:
  FOVEATE_SHARED static constexpr bool rises(Range rows) { return rows.begin <= rows.end; }

  FOVEATE_SHARED static constexpr bool fits(Extent extent, const Axis& axis) {
    return 0 <= extent.length && extent.length <= lesser(extent.span, axis.longest);
  }

  FOVEATE_SHARED constexpr Range owned(const Axis& axis, int seq) const {
    if (!axis.offsets.given()) return {0, axis.rows};
    if (seq < sequences) return {axis.offsets[seq], axis.offsets[seq + 1]};
    if (seq == sequences) return {axis.offsets[sequences], axis.rows};
    return {0, axis.offsets[0]};
  }

  FOVEATE_SHARED constexpr Extent extent(const Axis& axis, int seq) const {
    const Range rows = owned(axis, seq);
    const int span = rows.end - rows.begin;
    if (seq >= sequences) return {rows.begin, span, 0};
    return {rows.begin, span, axis.lengths.given() ? axis.lengths[seq] : span};
  }

  FOVEATE_SHARED constexpr bool place_in_cache(Sequence& sequence) const {
    const int seq = sequence.index;
    const int row = cache.rows.given() ? cache.rows[seq] : seq;
    const int pad = cache.leftpad.given() ? cache.leftpad[seq] : 0;
    const int used = sequence.k.length;
    if (cache.faults.given() && cache.faults[seq] != 0) return false;
    if (used == Cache::kSkipped) {
      sequence.q.length = sequence.k.length = 0;
      return true;
    }
    if (row < 0 || row >= cache.entries || pad < 0 || pad > used || used > k.rows) return false;
    sequence.kv_batch = row;
    sequence.k = {pad, k.rows - pad, used - pad + extent(cache.fresh, seq).length};
    return true;
  }
};

}  // namespace foveate::rules
