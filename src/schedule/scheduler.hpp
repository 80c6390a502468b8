// Hands work items to a CTA. Its roles take them from a queue, and never see the policy.
#pragma once

#include "schedule/table.hpp"

namespace foveate::schedule {

enum class Policy : int {
  kSingleTile,         // one item a CTA; the hardware balances
  kStaticPersistent,   // an item of each wave; see Turns
  kDynamicPersistent,  // a CTA draws a ticket when it is about to run dry
};

struct Schedule {
  Tiling tiling;
  rules::Batch batch;
  Policy policy;
  Splitting splitting;
  // In the workspace, and filled by prepare(). Null if there is nothing to keep there: the policy
  // draws no tickets, and the batch isn't listed or each CTA lists it in a SmallTable.
  Table* table;
  // A CTA draws a ticket for its first item too, so every item before a running one is running or
  // done, however few of the CTAs fit on the GPU.
  bool in_order = false;

  // Whether items come from a table, rather than from the shapes alone.
  FOVEATE_SHARED constexpr bool listed() const { return batch.ragged() || splitting.forced != 1; }

  template <class Team>
  FOVEATE_SHARED void prepare(Team& team) const {
    if (team.rank() == 0) table->tickets_drawn = 0;
    if (listed()) fill_table(*table, tiling, batch, splitting, team);
  }
};

// The table's index-th item, which is one of this entry's.
template <bool kSplits>
FOVEATE_SHARED WorkItem item_of(const Tiling& tiling, const Entry& entry, int index) {
  const int heads = tiling.heads;
  const int splits = kSplits ? entry.splits : 1;
  const Place at = place(tiling, entry.sequence, splits, index - entry.first_unit * heads, heads);
  const int split = at.tile % splits;
  Range part = splits == 1 ? Range{0, kMaxRows} : tiling.part(entry.sequence, split, splits);
  rules::Sequence sequence = entry.sequence;
  const bool listed = kSplits && sequence.is_listed();
  if (listed) {
    // As if its queries followed the keys, so that no band hides one.
    part.end = lesser(part.end, sequence.k.length);
    sequence.k.length += sequence.q.length;
  }
  WorkItem item = tiling.item(sequence, at.head, at.tile / splits, part);
  item.split = split;
  item.splits = splits;
  item.split_result = splits == 1 && !listed
                          ? 0
                          : entry.first_split_unit * heads +
                                at.head * tiling.tiles(entry.sequence) * splits + at.tile;
  return item;
}

// The same in the order of the tickets, in which the last tiles may be cut. `entry` is where the
// search starts, and then the item's.
template <bool kSplits, class Team>
FOVEATE_SHARED WorkItem find_item(const Tiling& tiling, Table& table, u32 ticket, int& entry,
                                  Team& team) {
  const int heads = tiling.heads;
  const int tail = kSplits ? table.tail_items : 0;
  const u32 whole = table.units * heads - tail;
  const bool cut = ticket >= whole;
  if (cut && (tail == 0 || ticket - whole >= static_cast<u32>(tail * table.tail_splits))) return {};
  const int splits = cut ? table.tail_splits : 1;
  const int result = static_cast<int>(ticket - whole);
  const int index = static_cast<int>(cut ? whole + result / splits : ticket);
  entry = table.find(index / heads, entry, team);
  WorkItem item = item_of<kSplits>(tiling, table.entries()[entry], index);
  if (kSplits && cut) item.become_part(result % splits, splits, result, tiling.columns);
  return item;
}

// A CTA's place among those that share the items.
struct Turns {
  static constexpr u32 kNone = ~0U;  // as `cta`: it gets no item, and the table may hold anything

  u32 cta;
  u32 ctas;
  const WorkItem* first = nullptr;  // if it is ready, which spares several trips to memory

  // Without tickets, the waves go to and fro: a CTA whose item was long next gets a short one.
  FOVEATE_SHARED constexpr u32 item_in(u32 wave) const {
    return wave * ctas + (wave % 2 == 0 ? cta : ctas - 1 - cta);
  }
};

// Every thread of the team makes every call, and all get the same item. kShape repeats what the
// schedule's tiling says, as constants: that turns most divisions into shifts.
template <class Team, TileShape kShape>
class Scheduler {
 public:
  // `table` may be another than the schedule's, which has the tickets.
  FOVEATE_SHARED Scheduler(const Schedule& schedule, Table* table, Turns turns, Team team)
      : schedule_(schedule),
        table_(table),
        index_(turns.cta),
        ctas_(turns.ctas),
        first_(turns.first),
        team_(team) {}

  // The first call gives the item that has the CTA's own number, unless the schedule is in order.
  FOVEATE_SHARED WorkItem next() {
    if (kShape.split_kv && index_ == Turns::kNone) return {};
    if (kShape.split_kv && !started_ && first_ != nullptr) {
      started_ = true;
      return *first_;
    }
    // The single-tile policy is the static one with a CTA for every item.
    if ((started_ || schedule_.in_order) && schedule_.policy == Policy::kDynamicPersistent) {
      index_ =
          team_.either(team_.rank() == 0 ? fetch_add(&schedule_.table->tickets_drawn, 1U) : 0U);
    }
    if (started_ && !schedule_.in_order && schedule_.policy == Policy::kStaticPersistent) {
      index_ = 2 * (index_ / ctas_ + 1) * ctas_ - 1 - index_;  // as Turns::item_in goes on
    } else if (started_ && !schedule_.in_order) {
      index_ += ctas_;
    }
    started_ = true;
    return schedule_.listed() ? find_item<kShape.split_kv>(tiling(), *table_, index_, entry_, team_)
                              : locate_among_equals();
  }

 private:
  FOVEATE_SHARED Tiling tiling() const { return schedule_.tiling.with(kShape); }

  // Equal sequences go as one, with all their heads side by side.
  FOVEATE_SHARED WorkItem locate_among_equals() const {
    const rules::Batch& batch = schedule_.batch;
    const int heads = tiling().heads;
    if (index_ >= static_cast<u32>(tiling().tiles(batch.whole(0)) * batch.sequences * heads))
      return {};
    const Place at =
        place(tiling(), batch.whole(0), 1, static_cast<int>(index_), heads * batch.sequences);
    return tiling().item(batch.whole(at.head / heads), at.head % heads, at.tile);
  }

  const Schedule& schedule_;
  Table* table_;
  u32 index_;
  u32 ctas_;
  const WorkItem* first_;
  int entry_ = 0;
  bool started_ = false;
  Team team_;
};

}  // namespace foveate::schedule
