// Stream-K, the policy for a decoding step: a batch in which each head of a sequence is one tile.
// The keys of all sequences are laid end to end and cut into shares of equal length, and each share
// goes to one CTA for each head. No table is needed, so no launch comes first.
//
// A packed batch may turn out to have longer sequences. Each of their tiles then takes a place in
// the line, with all of the sequence's keys.
#pragma once

#include "rules/pages.hpp"
#include "schedule/table.hpp"

namespace foveate::schedule {

struct StreamKSchedule {
  Tiling tiling;
  rules::Batch batch;
  int shares;

  FOVEATE_SHARED constexpr int ctas() const { return shares * tiling.heads; }
  // A share has a part of at most two tiles. Some results stay unused.
  FOVEATE_SHARED constexpr int split_results() const { return 2 * ctas(); }
};

// Every thread of the team constructs one, and all are the same.
template <bool kPacked = false>
class StreamK {
 public:
  template <class Team>
  FOVEATE_SHARED StreamK(const StreamKSchedule& stream_k, u32 cta, Team& team)
      : schedule_(stream_k),
        head_(static_cast<int>(cta % stream_k.tiling.heads)),
        share_(static_cast<int>(cta / stream_k.tiling.heads)) {
    const int sequences = stream_k.batch.sequences + (kPacked ? 2 : 0);
    // For so few, it is quicker that each thread reads them all.
    const bool alone = !kPacked && sequences <= 2;
    const int run = alone ? sequences : ceil_div(sequences, team.size());
    const int first = alone ? 0 : team.rank() * run;
    u32 mine = 0;
    bool falls = false;
    FOVEATE_SHORT_LOOP
    for (int seq = first; seq < lesser(first + run, sequences); ++seq) {
      const bool in_order = !kPacked || stream_k.batch.in_order(seq);
      if (in_order) mine += units(stream_k.batch.at(seq));
      falls |= !in_order;
    }
    const Sums<u32> sums = alone ? Sums<u32>{0, mine} : team.sums(mine);
    share_out(sums.total);
    if (alone) return;
    const bool holds = static_cast<u32>(mine_.begin) - sums.before < mine;
    const u32 found = team.either((holds ? first : 0) | (falls ? kFalls : 0));
    seq_ = static_cast<int>(found & ~kFalls);
    passed_ = static_cast<int>(team.either(holds ? sums.before : 0));
    spoiled_ = kPacked && found >= kFalls;
    if (!spoiled_) return;
    passed_ = 0;
    share_out(units(stream_k.batch.spoiled()));
  }

  FOVEATE_SHARED WorkItem next() {
    const StreamKSchedule& stream_k = schedule_;
    FOVEATE_SHORT_LOOP
    while (passed_ < mine_.end && !mine_.empty()) {
      const rules::Sequence sequence =
          kPacked && spoiled_ ? stream_k.batch.spoiled() : stream_k.batch.at(seq_);
      const Range keys = keys_of(sequence);
      const int blocks = blocks_of(keys);
      const int tile = tiles(sequence) > 1 ? (mine_.begin - passed_) / blocks : 0;
      const Range whole{passed_ + tile * blocks,
                        passed_ + lesser(tile + 1, tiles(sequence)) * blocks};
      const Range part = whole.meet(mine_);
      if (tile + 1 >= tiles(sequence)) {
        passed_ = whole.end;
        ++seq_;
      }
      if (part.empty()) continue;
      if (kPacked) mine_.begin = part.end;
      const int columns = stream_k.tiling.columns;
      const Range cut{keys.begin + (part.begin - whole.begin) * columns,
                      keys.begin + (part.end - whole.begin) * columns};
      const int first_share = static_cast<int>(whole.begin / share_units_);
      const int last_share = static_cast<int>((whole.end - 1) / share_units_);
      return {.sequence = sequence,
              .head = head_,
              .row = tile * stream_k.tiling.rows,
              .columns = keys.meet(cut),
              .blocks = part.size(),
              .split = share_ - first_share,
              .splits = last_share - first_share + 1,
              .split_result = 2 * head_ * stream_k.shares + first_share + share_};
    }
    return {};
  }

 private:
  static constexpr u32 kFalls = 1U << 31U;

  FOVEATE_SHARED void share_out(u32 total) {
    share_units_ = greater(ceil_div<u32>(total, schedule_.shares), 1U);
    const u32 begin = share_ * share_units_;
    mine_ = {static_cast<int>(begin),
             begin < total ? static_cast<int>(lesser(begin + share_units_, total)) : 0};
  }

  // A packed batch's kernel lets a block start at any key.
  FOVEATE_SHARED Range keys_of(const rules::Sequence& sequence) const {
    return kPacked ? rules::live_keys(sequence, schedule_.tiling.band, 0)
                   : schedule_.tiling.seen(sequence, {0, kMaxRows});
  }
  FOVEATE_SHARED int tiles(const rules::Sequence& sequence) const {
    return kPacked ? schedule_.tiling.tiles(sequence) : 1;
  }
  // A tile without any keys still needs someone to write its results.
  FOVEATE_SHARED int blocks_of(Range keys) const {
    return greater(ceil_div(keys.size(), schedule_.tiling.columns), 1);
  }
  FOVEATE_SHARED int units(const rules::Sequence& sequence) const {
    return tiles(sequence) * blocks_of(keys_of(sequence));
  }

  const StreamKSchedule& schedule_;
  int head_;
  int share_;
  u32 share_units_ = 1;
  Range mine_{};  // in a packed batch, what is left of it
  int seq_ = 0;
  int passed_ = 0;  // the units of the sequences before that one
  bool spoiled_ = false;
};

}  // namespace foveate::schedule
