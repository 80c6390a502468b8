// The states that a graph's mask gives to the blocks of a map. They are found a square patch at a
// time. First come the bounds of the mask's parts, which depend on the query or the key alone, for
// each row or column of blocks. Only a block that those leave open has its scores evaluated.
#pragma once

#include "rules/graph_arguments.hpp"
#include "rules/graph_bounds.hpp"

namespace foveate::rules {

struct BlockClassification {
  static constexpr int kPatchSide = 16;
  static constexpr int kMostParts = 16;

  using PartBounds = Bounds[kMostParts][kPatchSide];

  BlockMap map;
  int heads;
  i64 planes;  // 0 if there are no blocks
  int len_q;
  int len_k;

  struct Patch {
    i64 plane;
    int batch;
    int head;
    int row;  // its first
    int column;
  };

  struct Block {
    Place first;
    Range queries;
    Range keys;
    bool overhangs;     // the lengths, and so is never full
    BlockState* state;  // null past the map's edge

    FOVEATE_SHARED constexpr BlockState state_for(Bounds kept) const {
      if (kept.high == 0) return BlockState::kHidden;
      return kept.low == 0 || overhangs ? BlockState::kPartial : BlockState::kFull;
    }
  };

  FOVEATE_SHARED constexpr i64 patches() const {
    return planes * ceil_div(map.rows, kPatchSide) * ceil_div(map.columns, kPatchSide);
  }

  FOVEATE_SHARED constexpr Patch patch(i64 index) const {
    const int across = ceil_div(map.columns, kPatchSide);
    const int down = ceil_div(map.rows, kPatchSide);
    const i64 plane = index / across / down;
    return {plane, static_cast<int>(plane / heads), static_cast<int>(plane % heads),
            static_cast<int>(index / across % down) * kPatchSide,
            static_cast<int>(index % across) * kPatchSide};
  }

  // Of a patch's row or column. One past the map's edge repeats the last.
  FOVEATE_SHARED constexpr Range positions(const Patch& patch, Side side, int line) const {
    const bool by_query = side == Side::kQuery;
    const int size = map.size(side).value;
    const int first = size * (by_query ? lesser(patch.row + line, map.rows - 1)
                                       : lesser(patch.column + line, map.columns - 1));
    return {first, first + lesser(size, (by_query ? len_q : len_k) - first)};
  }

  FOVEATE_SHARED constexpr Block block(const Patch& patch, int down, int across) const {
    const Range queries = positions(patch, Side::kQuery, down);
    const Range keys = positions(patch, Side::kKey, across);
    const int row = patch.row + down;
    const int column = patch.column + across;
    const bool exists = row < map.rows && column < map.columns;
    return {{patch.batch, patch.head, queries.begin, keys.begin},
            queries,
            keys,
            queries.size() < map.queries.value || keys.size() < map.keys.value,
            exists ? map.data + (patch.plane * map.rows + row) * map.columns + column : nullptr};
  }
};

}  // namespace foveate::rules
