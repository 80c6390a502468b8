// The part of a schedule that depends on the true lengths, and how a team fills it in.
#pragma once

#include "schedule/splitting.hpp"

namespace foveate::schedule {

// A unit is one part of one tile, in every head.
struct Entry {
  rules::Sequence sequence;
  int splits;
  int first_unit;
  int first_split_unit;  // counts only the units that make split results
};

struct Tally {
  int entries;
  int units;
  int split_units;

  FOVEATE_SHARED constexpr Tally operator+(const Tally& other) const {
    return {entries + other.entries, units + other.units, split_units + other.split_units};
  }
  template <class Map>
  FOVEATE_SHARED constexpr Tally mapped(Map map) const {
    return {map(entries), map(units), map(split_units)};
  }
};

// Followed in memory by one Entry a sequence of the batch.
struct Table {
  u32 tickets_drawn;
  int entry_count;
  int units;
  int split_units;
  int out_of_order;
  // Where nothing else is cut, the last items may be, so that they fill the last wave.
  int tail_items;
  int tail_splits;

  FOVEATE_SHARED static constexpr u64 bytes(u64 entries) {
    return sizeof(Table) + sizeof(Entry) * entries;
  }

  FOVEATE_SHARED constexpr int split_results(int heads) const {
    return split_units * heads + tail_items * tail_splits;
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
      const int steps = team.count(passed);
      from += static_cast<int>(steps * stride);
      spreading = spreading && steps == team.size();
      stride = spreading ? stride * (team.size() + 1) : stride / (team.size() + 1);
    }
    return from;
  }
};

// A table that a CTA builds for itself, which saves a small batch a launch.
struct SmallTable {
  static constexpr int kMostSequences = 16;

  Table table;
  Entry entries[kMostSequences];
};

namespace detail {

// What a team's threads know of the batch's sequences, which they take in turn. A batch no larger
// than the team is read once; kSmall promises that it is one.
template <class Team, bool kSmall, class Batch = rules::Batch>
class Sequences {
 public:
  struct Facts {
    rules::Sequence sequence;
    int tiles;
    int blocks;
  };

  FOVEATE_SHARED Sequences(const Tiling& tiling, const Batch& batch, Team& team)
      : tiling_(tiling), batch_(batch), team_(team) {
    hold(team.rank());
  }

  // All threads call visit(facts, real) equally often; `real` is false past the last sequence.
  template <class Visit>
  FOVEATE_SHARED void each(Visit visit) {
    FOVEATE_SHORT_LOOP
    for (int base = 0; base < (kSmall ? 1 : batch_.all_sequences()); base += team_.size()) {
      const int seq = base + team_.rank();
      if (!kSmall && seq != held_) hold(seq);
      visit(facts_, seq == held_);
    }
  }

 private:
  FOVEATE_SHARED void hold(int seq) {
    if (seq >= batch_.all_sequences()) return;
    facts_.sequence = batch_.at(seq);
    facts_.tiles = tiling_.tiles(facts_.sequence);
    facts_.blocks = tiling_.blocks(facts_.sequence);
    held_ = seq;
  }

  const Tiling& tiling_;
  const Batch& batch_;
  Team& team_;
  int held_ = -1;
  Facts facts_{};
};

// One bit, the higher the longer the parts. Sorting by it is enough to balance the CTAs.
FOVEATE_SHARED u32 length_class(int blocks, int splits) {
  return 1U << (top_bit(blocks + splits) - top_bit(splits));
}

}  // namespace detail

template <class Team>
FOVEATE_SHARED bool is_in_order(const rules::Batch& batch, Team& team) {
  if (!batch.packed()) return true;
  bool in_order = true;
  FOVEATE_SHORT_LOOP
  for (int seq = team.rank(); seq < batch.all_sequences(); seq += team.size())
    in_order &= batch.in_order(seq);
  return team.either(in_order ? 0 : 1) == 0;
}

// Lists the sequences, those with the longest parts first, but for any whose `splits_of` is 0.
template <class Sequences, class Team, class SplitsOf, class OnListed = Ignore>
FOVEATE_SHARED void list_sequences(Table& table, Sequences& sequences, Team& team,
                                   SplitsOf splits_of, OnListed on_listed = {}) {
  const auto class_of = [&](const auto& seq, bool real) {
    return real && splits_of(seq) > 0 ? detail::length_class(seq.blocks, splits_of(seq)) : 0;
  };
  u32 classes = 0;
  sequences.each([&](const auto& seq, bool real) { classes |= class_of(seq, real); });

  Tally listed{};
  FOVEATE_SHORT_LOOP
  for (classes = team.either(classes); classes != 0; classes &= ~(1U << top_bit(classes))) {
    sequences.each([&](const auto& seq, bool real) {
      const int splits = splits_of(seq);
      const bool now = class_of(seq, real) == 1U << top_bit(classes);
      const int units = seq.tiles * splits;
      const int split_units = splits > 1 || seq.sequence.is_listed() ? units : 0;
      const Sums<Tally> sums = team.sums(now ? Tally{1, units, split_units} : Tally{});
      const Tally before = listed + sums.before;
      if (now) {
        on_listed(table.entries()[before.entries] = {seq.sequence, splits, before.units,
                                                     before.split_units});
      }
      listed = listed + sums.total;
    });
  }
  if (team.rank() == 0) {
    table.entry_count = listed.entries;
    table.units = listed.units;
    table.split_units = listed.split_units;
    table.out_of_order = table.tail_items = 0;
    table.tail_splits = 1;
  }
}

// Every team makes the same list, and `table` may be dirty. With kSmall, the batch is dense and has
// no more sequences than the team has threads.
template <bool kSmall = false, class Team>
FOVEATE_SHARED void fill_table(Table& table, const Tiling& tiling, const rules::Batch& batch,
                               const Splitting& splitting, Team& team) {
  if (!kSmall && !is_in_order(batch, team)) {
    if (team.rank() == 0) {
      table.entry_count = table.out_of_order = 1;
      table.units = tiling.tiles(batch.spoiled());
      table.split_units = table.tail_items = 0;
      table.tail_splits = 1;
      table.entries()[0] = {batch.spoiled(), 1, 0, 0};
    }
    return;
  }

  detail::Sequences<Team, kSmall> sequences(tiling, batch, team);
  const Shares shares = balance(splitting, tiling, [&](auto value_of) {
    float sum = 0;
    sequences.each(
        [&](const auto& seq, bool real) { sum += real ? value_of(seq.tiles, seq.blocks) : 0; });
    return team.sums(sum).total;
  });
  list_sequences(table, sequences, team,
                 [&](const auto& seq) { return shares.splits(tiling, seq.blocks); });
}

}  // namespace foveate::schedule
