// The arguments of the sparse kernels, which all take the same ones.
#pragma once

#include "kernels/common/params.hpp"
#include "rules/sparse_operands.hpp"

namespace foveate::sparse {

constexpr int kSmallThreads = 256;
constexpr int kRadixBits = 11;
constexpr int kShortlisted = 4096;
constexpr int kSelectSharedBytes = 256 + (4 << kRadixBits) + 8 * kShortlisted;

// What a packed batch's offsets say, as the first kernel leaves it.
struct QueryTable {
  rules::Query* queries = nullptr;
  int* disordered = nullptr;
};

// The results over parts of the lists, for each tile of heads and then each part.
struct Parts {
  static constexpr int kMost = 32;

  int count = 1;
  kernels::SplitResults results{};  // without a count or items
  float unit = 1;                   // what the states' tops must be multiplied by
};

// dK and dV while queries add to them: `pitch` sums for each row of each KV head.
//
// In fixed point, a first launch finds the largest term of each row of dK and of dV. A second adds
// the terms as multiples of a unit that lies `fraction_bits` below that.
struct KeySums {
  void* data = nullptr;   // float, or i64 in fixed point
  u32* bounds = nullptr;  // two for each row, as the bits of fp32; null unless in fixed point
  i64 rows = 0;
  int pitch = 0;
  int first_of_dv = 0;  // 0 if dK takes dV too
  int fraction_bits = 0;
  bool measuring = false;  // this is the first launch

  // Of each 16 columns, the four that one thread holds lie together.
  FOVEATE_SHARED static constexpr int place_of(int column) {
    return column / 16 * 16 + column % 8 / 2 * 4 + column / 8 % 2 * 2 + column % 2;
  }

  // Whether a row's terms include an infinity or a NaN.
  FOVEATE_SHARED static constexpr bool is_spoiled(u32 bound) { return bound >= 0x7f800000U; }
  // A term is multiplied by 2 to this power.
  FOVEATE_SHARED constexpr int shift_for(u32 bound) const {
    return fraction_bits + 126 - static_cast<int>(bound >> 23U);
  }
};

// The queries whose scores the workspace holds: a row of `pitch` for each of their lists.
struct Slab {
  u32* orders = nullptr;  // as rules::Ranking gives them
  i64 pitch = 0;
  i64 first = 0;
  int count = 0;
  int queries_a_tile = 0;
  int lanes = 0;  // the CTAs that share out a tile's keys
};

// The lists as the Hopper kernel takes them: for each group of each query, the addresses of the
// keys that it sees, without gaps. A work item for each tile and part says how many they are.
struct CompactLists {
  static constexpr int kTileRows = 64;
  static constexpr int kBlockKeys = 64;

  u64* addresses = nullptr;
  i64 pitch = 0;
  schedule::WorkItem* items = nullptr;  // whose kv_batch is the row of `addresses`
};

// What each key of a list takes from each head, for a slab of groups: dS, and then the weight. They
// are rounded, and lie as the left operands of products that have keys for rows.
struct KeyFactorSlab {
  static constexpr int kMostHeads = 128;

  u32* words = nullptr;
  u32* products = nullptr;  // for each CTA of backward, two floats for each head and slot
  i64 first = 0;            // counts the groups of all the queries
  int groups = 0;
  int slots = 0;  // a multiple of 64
  int heads = 0;  // of whole tiles

  // Of 16 slots and 16 heads, which are four words for each lane.
  FOVEATE_SHARED u32* square(i64 group, int slot, int matrix, int head) const {
    return words + (((group - first) * slots + slot) * 2 + i64{matrix} * 16) * heads / 2 +
           i64{head} * 8;
  }
};

struct Params {
  rules::SparseOperands operands;
  QueryTable table;
  kernels::Results results;
  Parts parts;
  kernels::Strided<float> sink_terms;  // each row's delta times its sink's weight; may be null
  kernels::Strided<u16> dq;
  KeySums sums;
  Slab slab;
  CompactLists compact;
  KeyFactorSlab factors;
};

}  // namespace foveate::sparse
