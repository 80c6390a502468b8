// The part of a schedule that depends on the true lengths, and how a team fills it in.
#pragma once

#include "schedule/splitting.hpp"

namespace foveate::schedule {

// A unit is one part of one tile, in every head.
struct Entry {
  rules::Sequence sequence;
  int splits;
  int first_unit;
  int first_split_unit;  // counts only the units of sequences that are cut
};

// Followed in memory by one Entry a slot of the batch.
struct Table {
  // Sequences are sorted only by the bit width of their parts' length.
  static constexpr int kClasses = 32;

  // Entries in the high half and units in the low half, so that one atomic claims both.
  u64 class_total[kClasses];
  u64 class_claimed[kClasses];
  u32 tickets_drawn;
  int entry_count;
  int units;
  int split_units;
  int out_of_order;

  FOVEATE_SHARED static constexpr u64 bytes(u64 entries) {
    return sizeof(Table) + sizeof(Entry) * entries;
  }

  FOVEATE_SHARED Entry* entries() { return reinterpret_cast<Entry*>(this + 1); }

  // The entry that holds `unit`, which is `from` or a later one. It is usually near, so the probes
  // start close together and spread out.
  template <class Team>
  FOVEATE_SHARED int find(int unit, int from, Team& team) {
    const int count = entry_count;
    bool spreading = true;
    for (i64 stride = 1; stride > 0;) {
      const i64 probe = from + (team.rank() + 1) * stride;
      const bool passed = probe < count && entries()[probe].first_unit <= unit;
      const int steps = team.sums(passed ? 1 : 0).total;
      from += static_cast<int>(steps * stride);
      spreading = spreading && steps == team.size();
      stride = spreading ? stride * (team.size() + 1) : stride / (team.size() + 1);
    }
    return from;
  }
};

// A table that a block builds for itself, which saves a small batch a launch.
struct SmallTable {
  static constexpr int kMostSlots = 16;

  Table table;
  Entry entries[kMostSlots];
};

namespace detail {

// A sequence with what the sort needs of it.
struct Candidate {
  rules::Sequence sequence;
  int splits;
  int units;
  int length_class = Table::kClasses - 1;

  FOVEATE_SHARED Candidate(const Tiling& tiling, const Shares& shares, const rules::Sequence& of)
      : sequence(of),
        splits(shares.splits(tiling, tiling.blocks(of))),
        units(tiling.tiles(of) * splits) {
    for (int n = of.extent(opposite(tiling.side)).length / splits; n > 0; n /= 2) --length_class;
  }

  FOVEATE_SHARED u64 claim() const { return u64{1} << 32U | static_cast<u32>(units); }
};

// A counting sort. The order within a class varies from run to run, which no result depends on.
template <class Team>
FOVEATE_SHARED void sort_sequences(Table& table, const Tiling& tiling, const rules::Batch& batch,
                                   const Shares& shares, Team& team) {
  for (int slot = team.rank(); slot < batch.slots(); slot += team.size()) {
    const Candidate candidate(tiling, shares, batch.at(slot));
    fetch_add(&table.class_total[candidate.length_class], candidate.claim());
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
      table.units = static_cast<int>(static_cast<u32>(before + table.class_total[index]));
    }
  }
  team.sync();
  for (int slot = team.rank(); slot < batch.slots(); slot += team.size()) {
    const Candidate candidate(tiling, shares, batch.at(slot));
    const u64 claim = fetch_add(&table.class_claimed[candidate.length_class], candidate.claim());
    const int split_unit =
        candidate.splits > 1 ? fetch_add(&table.split_units, candidate.units) : 0;
    table.entries()[claim >> 32U] = {candidate.sequence, candidate.splits,
                                     static_cast<int>(static_cast<u32>(claim)), split_unit};
  }
}

}  // namespace detail

// Lists the sequences, those with the longest parts first. `table` may be dirty.
template <class Team>
FOVEATE_SHARED void fill_table(Table& table, const Tiling& tiling, const rules::Batch& batch,
                               const Splitting& splitting, Team& team) {
  const auto over_slots = [&](auto value_of) {
    decltype(value_of(0)) sum = 0;
    for (int slot = team.rank(); slot < batch.slots(); slot += team.size()) sum += value_of(slot);
    return team.sums(sum).total;
  };
  for (int index = team.rank(); index < Table::kClasses; index += team.size()) {
    table.class_total[index] = 0;
  }
  const int out_of_order =
      batch.packed() ? over_slots([&](int slot) { return batch.in_order(slot) ? 0 : 1; }) : 0;
  if (team.rank() == 0) {
    table.split_units = 0;
    table.out_of_order = out_of_order;
    if (out_of_order > 0) {
      table.entry_count = 1;
      table.units = tiling.tiles(batch.spoiled());
      table.entries()[0] = {batch.spoiled(), 1, 0, 0};
    }
  }
  if (out_of_order > 0) return;
  const Shares shares = balance(splitting, tiling, [&](auto value_of) {
    return over_slots([&](int slot) {
      const rules::Sequence sequence = batch.at(slot);
      return value_of(tiling.tiles(sequence), tiling.blocks(sequence));
    });
  });
  team.sync();
  detail::sort_sequences(table, tiling, batch, shares, team);
}

// Lists a dense batch in its own order, so that every block that builds the table builds the same
// one. The team has a thread for each sequence.
template <class Team>
FOVEATE_SHARED void fill_small_table(SmallTable& small, const Tiling& tiling,
                                     const rules::Batch& batch, const Splitting& splitting,
                                     Team& team) {
  int tiles = 0;
  int blocks = 0;
  const bool mine = team.rank() < batch.sequences;
  if (mine) {
    const rules::Sequence sequence = batch.at(team.rank());
    small.entries[team.rank()].sequence = sequence;
    tiles = tiling.tiles(sequence);
    blocks = tiling.blocks(sequence);
  }
  const Shares shares = balance(
      splitting, tiling, [&](auto value_of) { return team.sums(value_of(tiles, blocks)).total; });
  const int splits = shares.splits(tiling, blocks);
  const Sums<int> units = team.sums(tiles * splits);
  const Sums<int> split_units = team.sums(splits > 1 ? tiles * splits : 0);
  if (mine) {
    Entry& entry = small.entries[team.rank()];
    entry.splits = splits;
    entry.first_unit = units.before;
    entry.first_split_unit = split_units.before;
  }
  if (team.rank() == 0) {
    small.table.entry_count = batch.sequences;
    small.table.units = units.total;
    small.table.split_units = split_units.total;
  }
  team.sync();
}

}  // namespace foveate::schedule
