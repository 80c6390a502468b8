// The rows of one head are usually too far apart for the hardware to see the pattern, so the
// kernels ask for them ahead of time.
#pragma once

#include <cstddef>

#include "cpu/kernels/vector.hpp"

namespace foveate::cpu::FOVEATE_TARGET {

// Kernels reach rows through lists of addresses, so they don't know how a sequence is laid out.
using RowList = const std::byte**;

// To the second-level cache: the first can't hold many rows at the usual strides.
FOVEATE_INLINE void prefetch(const std::byte* address) { __builtin_prefetch(address, 0, 2); }

// Works through a list of rows, skipping null ones.
class Prefetcher {
 public:
  Prefetcher() = default;
  Prefetcher(RowList rows, int count, i64 bytes) : next_(rows), end_(rows + count), bytes_(bytes) {}

  FOVEATE_INLINE void fetch_rows(int rows) {
    for (; rows > 0 && next_ != end_; --rows, ++next_) {
      const std::byte* row = *next_;
      for (i64 at = 0; row != nullptr && at < bytes_; at += kCacheLine) prefetch(row + at);
    }
  }

  bool done() const { return next_ == end_; }

 private:
  RowList next_ = nullptr;
  RowList end_ = nullptr;
  i64 bytes_ = 0;
};

// What a kernel will read or write next. Products fetch it bit by bit, while memory is idle.
struct Ahead {
  Prefetcher keys;
  Prefetcher values;
  Prefetcher queries;  // or other rows that belong to queries
};

FOVEATE_INLINE void fetch(Ahead* ahead) {
  if (ahead == nullptr) return;
  ahead->queries.fetch_rows(1);
  (ahead->keys.done() ? ahead->values : ahead->keys).fetch_rows(1);
}

}  // namespace foveate::cpu::FOVEATE_TARGET
