// Work items, and the order in which a batch's tiles are worth starting.
#pragma once

#include "rules/batch.hpp"
#include "rules/visibility.hpp"

namespace foveate::schedule {

// One tile of rows of one head, against the columns that it sees. Rows are queries and columns
// keys, or the reverse; both count from the start of the sequence.
struct WorkItem {
  rules::Sequence sequence;
  int head;
  int row;
  Range columns;  // begins at a multiple of the block size
  // Blocks of columns; 0 means that no work is left. A tile that sees nothing still gets one empty
  // block, so that the ordinary path writes its zeros.
  int blocks;

  FOVEATE_SHARED constexpr rules::Visibility visibility(rules::Band band) const {
    return {band, sequence.q.length, sequence.k.length};
  }
};

struct Tiling {
  rules::Band band;
  Side side;    // of the rows
  int rows;     // in a tile
  int columns;  // in a block
  int heads;
  int sharing_heads;   // this many neighbouring heads stream the same columns
  int cached_columns;  // this many distinct columns stay in L2 together

  FOVEATE_SHARED constexpr int tiles(const rules::Sequence& sequence) const {
    return ceil_div(sequence.extent(side).span, rows);
  }

  FOVEATE_SHARED constexpr WorkItem item(const rules::Sequence& sequence, int head,
                                         int tile) const {
    WorkItem work{sequence, head, tile * rows, {0, 0}, 1};
    const Range seen = work.visibility(band).reach(side, {work.row, work.row + rows}).any;
    if (!seen.empty()) {
      work.columns = {seen.begin - seen.begin % columns, seen.end};
      work.blocks = ceil_div(work.columns.size(), columns);
    }
    return work;
  }
};

struct Place {
  int head;
  int tile;
};

// The index-th of `heads` x `tiles` items, each of which streams up to `length` columns. Heads go
// in groups whose columns fit L2, and a group's longest tiles go first. The one short group leads,
// so that the run ends on enough small tiles to even out the blocks.
FOVEATE_SHARED constexpr Place place(const Tiling& tiling, int index, int heads, int tiles,
                                     int length) {
  const int fitting = greater(tiling.cached_columns / greater(length, 1), 1);
  const int group = lesser(fitting, ceil_div(heads, tiling.sharing_heads)) * tiling.sharing_heads;
  const int short_group = heads % group;
  int first_head = 0;
  int size = short_group;
  if (index >= short_group * tiles) {
    first_head = short_group + (index / tiles - short_group) / group * group;
    size = group;
  }
  const int within = index - first_head * tiles;
  const int rank = within / size;
  const bool later_queries_see_more = tiling.band.right <= tiling.band.left;
  const bool last_is_longest = later_queries_see_more == (tiling.side == Side::kQuery);
  return {first_head + within % size, last_is_longest ? tiles - 1 - rank : rank};
}

}  // namespace foveate::schedule
