// The part of a schedule that lives in the workspace, and how a team of threads fills it in from
// the true lengths.
#pragma once

#include "schedule/work.hpp"

namespace foveate::schedule {

template <class T>
FOVEATE_SHARED T fetch_add(T* counter, T amount) {
#ifdef __CUDA_ARCH__
  return atomicAdd(counter, amount);
#else
  return __atomic_fetch_add(counter, amount, __ATOMIC_RELAXED);
#endif
}

struct Entry {
  rules::Sequence sequence;
  int first_tile;  // tiles in the entries before this one
};

// Followed in memory by one Entry a slot of a ragged batch, longest sequences first.
struct Table {
  // Sequences are sorted only by the bit width of their length.
  static constexpr int kClasses = 32;

  // Entries in the high half and tiles in the low half, so that one atomic claims both.
  u64 class_total[kClasses];
  u64 class_claimed[kClasses];
  u32 tickets_drawn;
  int entry_count;
  int tiles;
  int out_of_order;

  FOVEATE_SHARED static constexpr u64 bytes(u64 entries) {
    return sizeof(Table) + sizeof(Entry) * entries;
  }

  FOVEATE_SHARED Entry* entries() { return reinterpret_cast<Entry*>(this + 1); }

  // The entry that holds the `tile`-th tile of the batch.
  FOVEATE_SHARED const Entry& find(int tile) {
    int low = 0;
    for (int count = entry_count; count > 1; count -= count / 2) {
      if (entries()[low + count / 2].first_tile <= tile) low += count / 2;
    }
    return entries()[low];
  }
};

namespace detail {

FOVEATE_SHARED constexpr int class_of(const Tiling& tiling, const rules::Sequence& sequence) {
  int index = Table::kClasses - 1;
  for (int length = sequence.extent(opposite(tiling.side)).length; length > 0; length /= 2) --index;
  return index;
}

FOVEATE_SHARED constexpr u64 claim_of(const Tiling& tiling, const rules::Sequence& sequence) {
  return u64{1} << 32U | static_cast<u32>(tiling.tiles(sequence));
}

// A counting sort. The order within a class varies from run to run, which no result depends on.
template <class Team>
FOVEATE_SHARED void sort_sequences(Table& table, const Tiling& tiling, const rules::Batch& batch,
                                   Team& team) {
  for (int slot = team.rank(); slot < batch.slots(); slot += team.size()) {
    const rules::Sequence sequence = batch.at(slot);
    fetch_add(&table.class_total[class_of(tiling, sequence)], claim_of(tiling, sequence));
  }
  team.sync();
  for (int index = team.rank(); index < Table::kClasses; index += team.size()) {
    u64 before = 0;
    for (int other = 0; other < Table::kClasses; ++other) {
      before += other < index ? table.class_total[other] : 0;
    }
    table.class_claimed[index] = before;
    if (index == Table::kClasses - 1) {
      table.entry_count = batch.slots();
      table.tiles = static_cast<int>(static_cast<u32>(before + table.class_total[index]));
    }
  }
  team.sync();
  for (int slot = team.rank(); slot < batch.slots(); slot += team.size()) {
    const rules::Sequence sequence = batch.at(slot);
    const u64 claim =
        fetch_add(&table.class_claimed[class_of(tiling, sequence)], claim_of(tiling, sequence));
    table.entries()[claim >> 32U] = {sequence, static_cast<int>(static_cast<u32>(claim))};
  }
}

}  // namespace detail

// Called by every thread of `team`, which has rank(), size() and sync(). `table` may be dirty.
template <class Team>
FOVEATE_SHARED void fill_table(Table& table, const Tiling& tiling, const rules::Batch& batch,
                               Team& team) {
  if (team.rank() == 0) table.tickets_drawn = 0;
  if (!batch.ragged()) return;

  if (team.rank() == 0) table.out_of_order = 0;
  for (int index = team.rank(); index < Table::kClasses; index += team.size()) {
    table.class_total[index] = 0;
  }
  team.sync();
  for (int slot = team.rank(); slot < batch.slots(); slot += team.size()) {
    if (!batch.in_order(slot)) fetch_add(&table.out_of_order, 1);
  }
  team.sync();
  if (table.out_of_order == 0) {
    detail::sort_sequences(table, tiling, batch, team);
  } else if (team.rank() == 0) {
    table.entry_count = 1;
    table.tiles = tiling.tiles(batch.spoiled());
    table.entries()[0] = {batch.spoiled(), 0};
  }
}

}  // namespace foveate::schedule
