// The policy for a decoding step: a dense batch in which each head of a sequence is one tile. The
// keys of all sequences are laid end to end and cut into equal shares, and each share goes to a
// group of blocks, one for each head. No table is needed, so no launch comes first.
#pragma once

#include "schedule/team.hpp"
#include "schedule/work.hpp"

namespace foveate::schedule {

struct Sharing {
  Tiling tiling;
  rules::Batch batch;
  int groups;

  FOVEATE_SHARED constexpr int blocks() const { return groups * tiling.heads; }
  // A group has a part of at most two sequences. Some slots stay unused.
  FOVEATE_SHARED constexpr int slots() const { return 2 * blocks(); }
};

// Every thread of the team constructs one, and all are the same.
class EqualShares {
 public:
  template <class Team>
  FOVEATE_SHARED EqualShares(const Sharing& sharing, u32 block, Team& team)
      : head_(static_cast<int>(block % sharing.tiling.heads)),
        group_(static_cast<int>(block / sharing.tiling.heads)) {
    const int sequences = sharing.batch.sequences;
    // For so few, it is quicker that each thread reads them all.
    const bool alone = sequences <= 2;
    const int run = alone ? sequences : ceil_div(sequences, team.size());
    const int first = alone ? 0 : team.rank() * run;
    int mine = 0;
    FOVEATE_SHORT_LOOP
    for (int slot = first; slot < lesser(first + run, sequences); ++slot) {
      mine += units(sharing, sharing.tiling.seen(sharing.batch.at(slot), {0, kMaxRows}));
    }
    const Sums<int> sums = alone ? Sums<int>{0, mine} : team.sums(mine);
    share_ = greater(ceil_div<u32>(sums.total, sharing.groups), 1U);
    const int begin = group_ * static_cast<int>(share_);
    mine_ = {begin, begin < sums.total ? lesser(begin + static_cast<int>(share_), sums.total) : 0};
    if (!alone) {
      const bool holds = Range{sums.before, sums.before + mine}.holds(begin);
      slot_ = static_cast<int>(team.either(holds ? first : 0));
      passed_ = static_cast<int>(team.either(holds ? sums.before : 0));
    }
  }

  FOVEATE_SHARED WorkItem next(const Sharing& sharing) {
    FOVEATE_SHORT_LOOP
    while (passed_ < mine_.end) {
      const rules::Sequence sequence = sharing.batch.at(slot_++);
      const Range keys = sharing.tiling.seen(sequence, {0, kMaxRows});
      const Range whole{passed_, passed_ + units(sharing, keys)};
      passed_ = whole.end;
      const Range part = whole.meet(mine_);
      if (part.empty()) continue;
      const int columns = sharing.tiling.columns;
      const Range cut{keys.begin + (part.begin - whole.begin) * columns,
                      keys.begin + (part.end - whole.begin) * columns};
      const int first_group = static_cast<int>(whole.begin / share_);
      const int last_group = static_cast<int>((whole.end - 1) / share_);
      return {.sequence = sequence,
              .head = head_,
              .row = 0,
              .columns = keys.meet(cut),
              .blocks = part.size(),
              .split = group_ - first_group,
              .splits = last_group - first_group + 1,
              .slot = 2 * head_ * sharing.groups + first_group + group_};
    }
    return {};
  }

 private:
  // Blocks of keys. A sequence without any still needs someone to write its results.
  FOVEATE_SHARED static int units(const Sharing& sharing, Range keys) {
    return greater(ceil_div(keys.size(), sharing.tiling.columns), 1);
  }

  int head_;
  int group_;
  u32 share_ = 1;
  Range mine_{};
  int slot_ = 0;
  int passed_ = 0;  // the units of the sequences before that slot
};

}  // namespace foveate::schedule
