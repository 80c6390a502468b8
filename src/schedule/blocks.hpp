// Which blocks of columns a work item visits, and in what order: last first, so that a causal tile
// starts at its diagonal.
#pragma once

#include "rules/block_map.hpp"
#include "rules/key_intervals.hpp"
#include "rules/mask_summary.hpp"
#include "schedule/team.hpp"
#include "schedule/work.hpp"

namespace foveate::schedule {

struct Block {
  int column;
  int masked;  // its source hides part of it
};

// All of the `left` blocks that start at column `first`. This is the whole iterator where only the
// band hides anything, and what a role counts with when another has classified the blocks.
template <int kColumns>
struct BandBlocks {
  int first;
  int left;

  FOVEATE_SHARED constexpr int upcoming() const { return first + (left - 1) * kColumns; }
  FOVEATE_SHARED constexpr int next() { return first + --left * kColumns; }

  // Calls visit(column) for each.
  template <class Visit>
  FOVEATE_SHARED constexpr void each(Visit visit) const {
    FOVEATE_SHORT_LOOP
    for (int column = upcoming(); column >= first; column -= kColumns) visit(column);
  }

  // The same where there is at least one. A loop that is short of registers compiles tighter so.
  template <class Visit>
  FOVEATE_SHARED constexpr void each_of_some(Visit visit) const {
    int column = first + left * kColumns;
    FOVEATE_SHORT_LOOP
    do {
      visit(column -= kColumns);
    } while (column > first);
  }

  // For a stream that is bound by memory, which is read the way it lies. Calls
  // visit(column, following); the last one's `following` lies past `columns`.
  template <class Visit>
  FOVEATE_SHARED static constexpr void each_rising(Range columns, Visit visit) {
    FOVEATE_SHORT_LOOP
    for (int column = columns.begin; column < columns.end; column += kColumns) {
      visit(column, column + kColumns);
    }
  }
};

// What a source says of a tile's rows and a block's columns.
struct Seen {
  bool some = false;
  bool partly = false;

  FOVEATE_SHARED constexpr void add(rules::Cover cover) {
    some = some || cover != rules::Cover::kEmpty;
    partly = partly || cover != rules::Cover::kFull;
  }
};

// A source that skips blocks has `Seen look(item, side, rows, columns)`, which may err towards
// `some` and `partly`.
struct BandSource {
  static constexpr bool kSkips = false;
};

// What any of `members` query heads sees, from `first_head` on.
struct MaskSource {
  static constexpr bool kSkips = true;

  const rules::BroadcastView& flags;  // MaskSummary::flag_view
  int first_head;
  int members;

  FOVEATE_SHARED Seen look(const WorkItem& item, Side side, Range rows, Range columns) const {
    const bool by_query = side == Side::kQuery;
    Seen seen;
    FOVEATE_SHORT_LOOP
    for (int member = 0; member < members;
         member += flags.head_stride == 0 ? members : flags.heads_an_entry) {
      seen.add(rules::MaskSummary::cover(flags, item.sequence.index, first_head + member,
                                         by_query ? rows : columns, by_query ? columns : rows));
    }
    return seen;
  }
};

// FlexAttention's lists of blocks, for a tile of kRows that meets these query heads. Each of its
// tokens takes `pack` rows.
template <int kRows>
struct ListSource {
  static constexpr bool kSkips = true;

  const rules::BlockMap& map;
  Range heads;
  int pack;

  FOVEATE_SHARED Seen look(const WorkItem& item, Side side, Range, Range columns) const {
    const Range rows{item.row / pack,
                     lesser(ceil_div(item.row + kRows, pack), item.sequence.extent(side).length)};
    const bool by_query = side == Side::kQuery;
    const u32 states = map.states(item.sequence.index, heads, by_query ? rows : columns,
                                  by_query ? columns : rows);
    return {map.shows_some(states), map.hides_some(states)};
  }
};

// A dynamic mask, for a tile of queries.
struct KeyIntervalSource {
  static constexpr bool kSkips = true;

  const rules::KeyIntervals& intervals;

  FOVEATE_SHARED Seen look(const WorkItem& item, Side, Range rows, Range columns) const {
    Seen seen;
    seen.add(intervals.cover(item.sequence, item.head, rows, columns.begin));
    return seen;
  }
};

// The blocks of an item that its source doesn't empty.
struct LiveBlocks {
  int count;
  int end;  // of their columns
};

// Gives an item's blocks without those that its source empties. `Warp` is a team of 32, all of
// which make every call and get the same answers. To spare registers, each call takes the item and
// the source afresh.
template <TileShape kShape, class Warp>
class BlockIterator {
  static constexpr int kColumns = kShape.columns;

 public:
  // Without skipping, an item that has no columns gives `fewest` empty blocks.
  FOVEATE_SHARED explicit BlockIterator(const WorkItem& item, int fewest = 1)
      : left_(greater(ceil_div(item.columns.size(), kColumns), fewest)) {}

  template <class Source>
  FOVEATE_SHARED static LiveBlocks count(const WorkItem& item, const Source& source) {
    LiveBlocks found{0, item.columns.begin};
    FOVEATE_SHORT_LOOP
    for (int left = ceil_div(item.columns.size(), kColumns); left > 0; left -= 32) {
      const u32 live = classify_blocks(item, source, left).live;
      if (found.count == 0 && live != 0) {
        found.end =
            lesser(column_of(item, left - Warp::lowest_bit(live)) + kColumns, item.columns.end);
      }
      found.count += Warp::count_bits(live);
    }
    return found;
  }

  // Of looking up the blocks of that many columns. Each waits for memory.
  FOVEATE_SHARED static constexpr int rounds(int columns) {
    return ceil_div(columns, 32 * kColumns);
  }

  // For a role that hasn't been told the count. If so, take() gives the block.
  template <class Source>
  FOVEATE_SHARED bool more(const WorkItem& item, const Source& source) {
    if constexpr (Source::kSkips) {
      FOVEATE_SHORT_LOOP
      for (; ahead_.live == 0 && left_ > 0; left_ -= 32)
        ahead_ = classify_blocks(item, source, left_);
      return ahead_.live != 0;
    }
    return left_ > 0;
  }

  template <class Source>
  FOVEATE_SHARED Block take(const WorkItem& item, const Source&) {
    if (!Source::kSkips) return {column_of(item, left_--), 0};
    const int lane = Warp::lowest_bit(ahead_.live);
    ahead_.live &= ahead_.live - 1;
    return {column_of(item, left_ + 32 - lane), static_cast<int>(ahead_.partial >> lane & 1U)};
  }

  // For a role that knows that there is one more.
  template <class Source>
  FOVEATE_SHARED Block next(const WorkItem& item, const Source& source) {
    if constexpr (Source::kSkips) {
      for (; ahead_.live == 0; left_ -= 32) ahead_ = classify_blocks(item, source, left_);
    }
    return take(item, source);
  }

 private:
  // Bit n is about the n-th of the next 32 blocks.
  struct Classes {
    u32 live;
    u32 partial;
  };

  FOVEATE_SHARED static int column_of(const WorkItem& item, int left) {
    return BandBlocks<kColumns>{item.columns.begin, left}.upcoming();
  }

  template <class Source>
  FOVEATE_SHARED static Classes classify_blocks(const WorkItem& item, const Source& source,
                                                int left) {
    Seen seen;
    if (left - 1 - Warp::rank() >= 0) {
      const int column = column_of(item, left - Warp::rank());
      const int length = item.sequence.extent(kShape.side).length;
      seen = source.look(item, kShape.side, {item.row, lesser(item.row + kShape.rows, length)},
                         {column, lesser(column + kColumns, item.columns.end)});
    }
    return {Warp::ballot(seen.some), Warp::ballot(seen.partly)};
  }

  int left_;  // the blocks that are yet to be classified
  Classes ahead_{};
};

}  // namespace foveate::schedule
