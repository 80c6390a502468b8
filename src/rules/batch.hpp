// Where each sequence of a dense or packed batch lies, and what bad index data means.
#pragma once

#include "rules/portable.hpp"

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
  int batch;  // the index on the tensors' batch axis; 0 when packed
  Extent q;
  Extent k;
  int faulty;  // its index data is bad: both lengths are 0 and its results are NaN

  FOVEATE_SHARED constexpr Extent extent(Side side) const { return side == Side::kQuery ? q : k; }
};

// The query side or the key side of a batch.
struct Axis {
  int rows = 0;     // of each batch entry, or of the whole tensor when packed
  Indices offsets;  // cu_seqlens
  Indices lengths;  // seqlens
};

// A batch is a list of slots that between them own every row exactly once. The first `sequences`
// slots are the caller's. A packed batch has two more, of length 0, for the rows after its last
// offset and before its first.
struct Batch {
  int sequences = 0;
  Axis q;
  Axis k;

  FOVEATE_SHARED constexpr bool packed() const { return q.offsets.given(); }
  FOVEATE_SHARED constexpr bool ragged() const {
    return packed() || q.lengths.given() || k.lengths.given();
  }
  FOVEATE_SHARED constexpr int slots() const { return packed() ? sequences + 2 : sequences; }

  // Whether a slot's rows lie in order inside the tensors. Unless that holds for every slot, no
  // row has a known owner, and the batch is the one sequence `spoiled()`.
  FOVEATE_SHARED constexpr bool in_order(int slot) const {
    const Range in_q = owned(q, slot);
    const Range in_k = owned(k, slot);
    return in_q.begin <= in_q.end && in_k.begin <= in_k.end;
  }

  FOVEATE_SHARED constexpr Sequence spoiled() const {
    return {0, {0, q.rows, 0}, {0, k.rows, 0}, 1};
  }

  // The first sequence of a batch that isn't ragged.
  FOVEATE_SHARED constexpr Sequence whole() const {
    return {0, {0, q.rows, q.rows}, {0, k.rows, k.rows}, 0};
  }

  // Requires that every slot is in order.
  FOVEATE_SHARED constexpr Sequence at(int slot) const {
    Sequence sequence{packed() ? 0 : slot, extent(q, slot), extent(k, slot), 0};
    if (!fits(sequence.q) || !fits(sequence.k)) {
      sequence.faulty = 1;
      sequence.q.length = 0;
      sequence.k.length = 0;
    }
    return sequence;
  }

 private:
  FOVEATE_SHARED static constexpr bool fits(Extent extent) {
    return 0 <= extent.length && extent.length <= extent.span;
  }

  FOVEATE_SHARED constexpr Range owned(const Axis& axis, int slot) const {
    if (!packed()) return {0, axis.rows};
    if (slot < sequences) return {axis.offsets[slot], axis.offsets[slot + 1]};
    if (slot == sequences) return {axis.offsets[sequences], axis.rows};
    return {0, axis.offsets[0]};
  }

  FOVEATE_SHARED constexpr Extent extent(const Axis& axis, int slot) const {
    const Range rows = owned(axis, slot);
    const int span = rows.end - rows.begin;
    if (slot >= sequences) return {rows.begin, span, 0};
    return {rows.begin, span, axis.lengths.given() ? axis.lengths[slot] : span};
  }
};

}  // namespace foveate::rules
