// A cache that holds only some of each sequence's keys, as under context parallelism.
#pragma once

#include "base/math.hpp"

namespace foveate::rules {

struct KeyShard {
  int stride = 1;
  int offset = 0;

  FOVEATE_SHARED constexpr i64 position(int key) const { return i64{key} * stride + offset; }

  // Whether `len_k` keys all lie in a sequence of `total`. Anything else is bad index data.
  FOVEATE_SHARED constexpr bool lies_within(int len_k, int total) const {
    return len_k == 0 || position(len_k - 1) < total;
  }

  // How many of `len_k` keys stand after the query that has `later` more behind it. Requires
  // lies_within(), so the count is at most `later`, and some keys.
  FOVEATE_SHARED constexpr int keys_after(int later, int len_k, int total) const {
    const int ahead = static_cast<int>(position(len_k - 1)) - (total - 1) + later;
    return ahead <= 0 ? 0 : ceil_div(ahead, stride);
  }
};

}  // namespace foveate::rules
