// Work items, and the order in which a batch's tiles are worth starting.
#pragma once

#include "rules/batch.hpp"
#include "rules/visibility.hpp"

namespace foveate::schedule {

enum class Task : int {
  kAttend,
  kPostprocessAndAttend,  // a key tile first rounds a share of dQ; see Overlap
  kCloseTile,             // see ScoreTileScheduler
};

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
  // This is part `split` of the tile's `splits`. With more than one, its result goes to
  // `split_result` in the workspace, beside those of the other parts.
  int split;
  int splits;
  // No kernel needs both, and a larger item would reorder the tuned loops.
  union {
    int split_result;
    Task task;
  };

  FOVEATE_SHARED constexpr bool is_part() const { return splits > 1 || sequence.is_listed(); }

  // Of its own blocks, which are `block` columns wide.
  FOVEATE_SHARED constexpr void become_part(int which, int of, int result, int block) {
    const int each = ceil_div(blocks, of) * block;
    const Range part =
        columns.meet({columns.begin + which * each, columns.begin + (which + 1) * each});
    columns = part.empty() ? Range{0, 0} : part;
    blocks = greater(ceil_div(part.size(), block), 1);
    split = which;
    splits = of;
    split_result = result;
  }

  FOVEATE_SHARED constexpr rules::Visibility visibility(rules::Band band) const {
    return {band, sequence.q.length, sequence.k.length};
  }
};

// Hands a CTA its items, and at the end one without blocks. A kernel picks one at compile time.
template <class T>
concept AnyScheduler = requires(T scheduler, WorkItem item) { item = scheduler.next(); };

// A kernel holds `rows` of `side`, and streams blocks of `columns` past them.
struct TileShape {
  Side side;
  int rows;
  int columns;
  bool pack_gqa = false;  // it follows Tiling::pack
  bool split_kv = false;  // it can cut keys into parts, and list a small batch itself
  int siblings = 1;       // an item's head stands for this many query heads, each with `rows`
  int grain = 0;  // if not 0, the first tile may start a multiple of this before the sequence
};

struct Tiling {
  rules::Band band;
  Side side;    // of the rows
  int rows;     // in a tile
  int columns;  // in a block
  int heads;
  int sharing_heads;   // this many neighbouring heads stream the same columns
  int cached_columns;  // this many distinct columns stay in L2 together
  // Each of `heads` stands for this many query heads, whose rows are interleaved: row r is token
  // r / pack of member r % pack. That fills a tile when there are few queries.
  int pack = 1;
  int grain = 0;

  FOVEATE_SHARED constexpr Tiling with(TileShape shape) const {
    return {band,       shape.side,    shape.rows,     shape.columns,
            heads,      sharing_heads, cached_columns, shape.pack_gqa ? pack : 1,
            shape.grain};
  }

  FOVEATE_SHARED constexpr int tiles(const rules::Sequence& sequence) const {
    return ceil_div(sequence.extent(side).span * pack, rows);
  }

  // Where later queries see more, the tile that isn't full had better be the first.
  FOVEATE_SHARED constexpr int idle_rows(const rules::Sequence& sequence) const {
    if (grain == 0 || band.right >= band.left) return 0;
    return tiles(sequence) * rows - round_up(sequence.q.span, grain);
  }

  // The columns that these tokens see, from the start of the first one's block.
  FOVEATE_SHARED constexpr Range seen(const rules::Sequence& sequence, Range tokens) const {
    const rules::Visibility visibility{band, sequence.q.length, sequence.k.length};
    const Range any = visibility.reach(side, tokens).any;
    return any.empty() ? Range{0, 0} : Range{any.begin - any.begin % columns, any.end};
  }

  FOVEATE_SHARED constexpr int blocks(const rules::Sequence& sequence) const {
    return ceil_div(seen(sequence, {0, kMaxRows}).size(), columns);
  }

  // The cuts depend on the sequence alone, not on the tile or its size.
  FOVEATE_SHARED constexpr Range part(const rules::Sequence& sequence, int split,
                                      int splits) const {
    const Range whole = seen(sequence, {0, kMaxRows});
    const int total = ceil_div(whole.size(), columns);
    const int first = split * (total / splits) + lesser(split, total % splits);
    const int count = total / splits + (split < total % splits ? 1 : 0);
    return {whole.begin + first * columns, whole.begin + (first + count) * columns};
  }

  FOVEATE_SHARED constexpr WorkItem item(const rules::Sequence& sequence, int head, int tile,
                                         Range within = {0, kMaxRows}) const {
    const int row = tile * rows - idle_rows(sequence);
    const Range range =
        seen(sequence, {greater(row, 0) / pack, ceil_div(row + rows, pack)}).meet(within);
    if (range.empty()) return {sequence, head, row, {0, 0}, 1, 0, 1, {}};
    return {sequence, head, row, range, ceil_div(range.size(), columns), 0, 1, {}};
  }
};

struct Place {
  int head;
  int tile;
};

// The index-th item of a sequence that has `heads` heads; each part of a split tile counts as a
// tile. Only heads with the same columns go together, longest tiles first, as CTAs that stream the
// same memory at the same time cost the least. The last set of heads is as large as L2 can serve,
// so that the run ends on enough small tiles to even out the CTAs.
FOVEATE_SHARED constexpr Place place(const Tiling& tiling, const rules::Sequence& sequence,
                                     int splits, int index, int heads) {
  const int tiles = tiling.tiles(sequence) * splits;
  // A lone tile reuses nothing. All its heads then go together, as they share pages of memory.
  const int length = tiles == splits ? 1 : sequence.extent(opposite(tiling.side)).length;
  const int fitting = greater(tiling.cached_columns / greater(length, 1), 1);
  const int last_size =
      lesser(fitting, ceil_div(heads, tiling.sharing_heads)) * tiling.sharing_heads;
  const int last_head = heads - last_size;
  const int head = index / tiles;
  const int size = head >= last_head ? last_size : tiling.sharing_heads;
  const int first_head = head >= last_head ? last_head : head / size * size;
  const int within = index - first_head * tiles;
  const int rank = within / size;
  const bool later_queries_see_more = tiling.band.right <= tiling.band.left;
  const bool last_is_longest = later_queries_see_more == (tiling.side == Side::kQuery);
  return {first_head + within % size, last_is_longest ? tiles - 1 - rank : rank};
}

}  // namespace foveate::schedule
