// Hands work items to a block. Its roles take them from a queue, and never see the policy.
#pragma once

#include "schedule/table.hpp"

namespace foveate::schedule {

enum class Policy : int {
  kSingleTile,         // one item a block; the hardware balances
  kStaticPersistent,   // block b takes items b, b + blocks, ...
  kDynamicPersistent,  // a block draws a ticket when it is about to run dry
};

struct Schedule {
  Tiling tiling;
  rules::Batch batch;
  Policy policy;
  Splitting splitting;
  // In the workspace, and filled by prepare(). Null if there is nothing to keep there: the policy
  // draws no tickets, and the batch isn't listed or each block lists it in a SmallTable.
  Table* table;

  // Whether items come from a table, rather than from the shapes alone.
  FOVEATE_SHARED constexpr bool listed() const { return batch.ragged() || splitting.forced != 1; }

  template <class Team>
  FOVEATE_SHARED void prepare(Team& team) const {
    if (team.rank() == 0) table->tickets_drawn = 0;
    if (listed()) fill_table(*table, tiling, batch, splitting, team);
  }
};

// Every thread of the team makes every call, and all get the same item. Without kSplits, the
// schedule neither cuts keys nor packs heads.
template <class Team, bool kSplits>
class Scheduler {
 public:
  FOVEATE_SHARED Scheduler(const Schedule& schedule, Table* table, u32 block, u32 blocks, Team team)
      : schedule_(schedule), table_(table), index_(block), blocks_(blocks), team_(team) {}

  // The first call gives the item that has the block's own number.
  FOVEATE_SHARED WorkItem next() {
    // The single-tile policy is the static one with a block for every item.
    if (started_ && schedule_.policy == Policy::kDynamicPersistent) {
      index_ = team_.sums(team_.rank() == 0 ? fetch_add(&table_->tickets_drawn, 1U) : 0U).total;
    }
    if (started_) index_ += blocks_;
    started_ = true;
    return locate();
  }

 private:
  FOVEATE_SHARED WorkItem locate() {
    Tiling tiling = schedule_.tiling;
    if (!kSplits) tiling.pack = 1;
    const rules::Batch& batch = schedule_.batch;
    const bool listed = schedule_.listed();
    const int units = listed ? table_->units : tiling.tiles(batch.whole(0)) * batch.sequences;
    if (index_ >= static_cast<u32>(units * tiling.heads)) return {};

    int index = static_cast<int>(index_);
    int heads = tiling.heads;
    Entry entry{batch.whole(0), 1, 0, 0};
    if (listed) {
      entry_ = table_->find(index / heads, entry_, team_);
      entry = table_->entries()[entry_];
      index -= entry.first_unit * heads;
    } else {
      heads *= batch.sequences;  // equal sequences go as one, with all their heads side by side
    }
    const int splits = kSplits ? entry.splits : 1;
    const int tiles = tiling.tiles(entry.sequence);
    // A lone tile reuses nothing. Its heads then go together, as they share pages of memory.
    const int length = tiles == 1 ? 1 : entry.sequence.extent(opposite(tiling.side)).length;
    Place at = place(tiling, index, heads, tiles * splits, length);
    if (!listed) {
      entry.sequence = batch.whole(at.head / tiling.heads);
      at.head %= tiling.heads;
    }
    if (splits == 1) return tiling.item(entry.sequence, at.head, at.tile);

    const int split = at.tile % splits;
    WorkItem item = tiling.item(entry.sequence, at.head, at.tile / splits,
                                tiling.part(entry.sequence, split, splits));
    item.split = split;
    item.splits = splits;
    item.slot = entry.first_split_unit * heads + at.head * tiles * splits + at.tile;
    return item;
  }

  const Schedule& schedule_;
  Table* table_;
  u32 index_;
  u32 blocks_;
  int entry_ = 0;
  bool started_ = false;
  Team team_;
};

}  // namespace foveate::schedule
