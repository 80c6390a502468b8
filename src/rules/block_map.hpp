// FlexAttention's lists of blocks, and the map that each run makes of them: a byte for each block,
// which can be read from either side and by tiles of any size.
#pragma once

#include "rules/divisor.hpp"

namespace foveate::rules {

enum class BlockState : unsigned char {
  kHidden,
  kPartial,  // the graph says which of its scores are kept
  kFull,
};

struct BlockMap {
  BlockState* data;
  i64 batch_stride;  // these two are 0 where the axis is broadcast
  i64 head_stride;
  int rows;  // of blocks; at least 1, as are the columns
  int columns;
  Divisor queries;  // in a block
  Divisor keys;

  FOVEATE_SHARED constexpr const Divisor& size(Side side) const {
    return side == Side::kQuery ? queries : keys;
  }
  FOVEATE_SHARED constexpr int stride(Side side) const {
    return side == Side::kQuery ? columns : 1;
  }

  // A position past the map's edge counts as in its last block.
  FOVEATE_SHARED constexpr int block_of(Side side, int position) const {
    return lesser(size(side).count_in(position), (side == Side::kQuery ? rows : columns) - 1);
  }

  FOVEATE_SHARED const BlockState* plane(int sequence, int head) const {
    return data + sequence * batch_stride + head * head_stride;
  }

  // Bit n is set if these scores meet a block whose state is n. No range is empty.
  FOVEATE_SHARED u32 states(int sequence, Range heads, Range of_queries, Range of_keys) const {
    const int last_head = head_stride == 0 ? heads.begin : heads.end - 1;
    const int last_row = block_of(Side::kQuery, of_queries.end - 1);
    const int last_column = block_of(Side::kKey, of_keys.end - 1);
    u32 met = 0;
    FOVEATE_SHORT_LOOP
    for (int head = heads.begin; head <= last_head; ++head) {
      FOVEATE_SHORT_LOOP
      for (int row = block_of(Side::kQuery, of_queries.begin); row <= last_row; ++row) {
        const BlockState* line = plane(sequence, head) + i64{row} * columns;
        FOVEATE_SHORT_LOOP
        for (int column = block_of(Side::kKey, of_keys.begin); column <= last_column; ++column) {
          met |= bit(line[column]);
        }
      }
    }
    return met;
  }

  FOVEATE_SHARED static constexpr u32 bit(BlockState state) {
    return 1U << static_cast<u32>(state);
  }
  FOVEATE_SHARED static constexpr bool shows_some(u32 states) {
    return (states & ~bit(BlockState::kHidden)) != 0;
  }
  FOVEATE_SHARED static constexpr bool hides_some(u32 states) {
    return (states & ~bit(BlockState::kFull)) != 0;
  }
};

// Bits of a mask that is the same for all heads, found once for them. A line of 128 rows has room
// for some of its squares that are partly hidden: one for each remainder of their column.
struct SharedMask {
  static constexpr int kSide = 128;
  static constexpr int kWays = 32;
  static constexpr int kWordsASlot = kSide * kSide / 32;

  u32* words;          // null if there are none
  int* first_columns;  // of the square in each slot, or -1
  int lines_apart;     // from one sequence to the next; 0 if they share theirs
  Side side;           // of the rows

  FOVEATE_SHARED constexpr bool serves(Side rows) const { return words != nullptr && side == rows; }
  FOVEATE_SHARED constexpr u32 slot(u32 sequence, u32 row, u32 column) const {
    return (sequence * lines_apart + row / kSide) * kWays + column / kSide % kWays;
  }
  // A row's cells in a fragment, for one thread of its quad.
  FOVEATE_SHARED constexpr u32& word(u32 slot, u32 row, u32 in_quad) const {
    return words[u64{slot} * kWordsASlot + (row % kSide * 4 + in_quad)];
  }
};

// For each row of blocks, a count and that many columns. Strides are in elements.
struct BlockList {
  const int* counts;
  const int* indices;
  i64 count_strides[3];  // batch, head, row
  i64 index_strides[4];
  int width;  // 0 if the list is absent
  BlockState state;
};

struct BlockLists {
  BlockMap map;
  int heads;  // of the map
  i64 lines;  // its rows, in all its planes
  BlockList lists[2];

  // `Team` has rank(), size() and sync(). Entries that lie outside the map are passed over.
  template <class Team>
  FOVEATE_SHARED void fill_line(i64 index) const {
    BlockState* line = map.data + index * map.columns;
    for (int column = Team::rank(); column < map.columns; column += Team::size()) {
      line[column] = BlockState::kHidden;
    }
    const i64 plane = index / map.rows;
    const auto offset = [&](const i64* strides) {
      return plane / heads * strides[0] + plane % heads * strides[1] +
             index % map.rows * strides[2];
    };
    for (const BlockList& list : lists) {
      Team::sync();
      if (list.width == 0) continue;
      const int count = lesser(list.counts[offset(list.count_strides)], list.width);
      const int* entries = list.indices + offset(list.index_strides);
      for (int i = Team::rank(); i < count; i += Team::size()) {
        const int column = entries[i * list.index_strides[3]];
        if (column >= 0 && column < map.columns) line[column] = list.state;
      }
    }
  }
};

}  // namespace foveate::rules
