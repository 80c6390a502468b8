// Hands work items to a block. Callers loop over first() and next() and never see the policy.
#pragma once

#include "schedule/table.hpp"

namespace foveate::schedule {

enum class Policy : int {
  kSingleTile,         // one item a block; the hardware balances
  kStaticPersistent,   // block b takes items b, b + blocks, ...; for items of equal cost
  kDynamicPersistent,  // a block draws a ticket when it is about to run dry
};

struct Schedule {
  Tiling tiling;
  rules::Batch batch;
  Policy policy;
  Table* table;  // filled by fill_table; unused by a static policy on a batch that isn't ragged
};

class Scheduler {
 public:
  FOVEATE_SHARED Scheduler(const Schedule& schedule, u32 block, u32 blocks)
      : schedule_(schedule), index_(block), blocks_(blocks) {}

  FOVEATE_SHARED WorkItem first() const { return locate(); }

  FOVEATE_SHARED WorkItem next() {
    // The single-tile policy is the static one with a block for every item.
    index_ = blocks_ + (schedule_.policy == Policy::kDynamicPersistent
                            ? fetch_add(&schedule_.table->tickets_drawn, 1U)
                            : index_);
    return locate();
  }

 private:
  FOVEATE_SHARED WorkItem locate() const {
    const Tiling& tiling = schedule_.tiling;
    const rules::Batch& batch = schedule_.batch;
    const bool ragged = batch.ragged();
    // Equal sequences are ordered as one, with every sequence's heads side by side.
    rules::Sequence sequence = batch.whole(0);
    const int tiles = ragged ? schedule_.table->tiles : tiling.tiles(sequence) * batch.sequences;
    if (index_ >= static_cast<u32>(tiles * tiling.heads)) return {};

    int index = static_cast<int>(index_);
    int heads = tiling.heads;
    if (ragged) {
      const Entry& entry = schedule_.table->find(index / heads);
      sequence = entry.sequence;
      index -= entry.first_tile * heads;
    } else {
      heads *= batch.sequences;
    }
    const Place at = place(tiling, index, heads, tiling.tiles(sequence),
                           sequence.extent(opposite(tiling.side)).length);
    if (!ragged) sequence = batch.whole(at.head / tiling.heads);
    return tiling.item(sequence, at.head % tiling.heads, at.tile);
  }

  const Schedule& schedule_;
  u32 index_;
  u32 blocks_;
};

}  // namespace foveate::schedule
