// Work for a kernel whose result is shaped like the score matrix: the attention weights, or a
// bias's gradient. A CTA takes one tile of the result at a time and adds up, in a fixed order,
// every tile of scores that is broadcast from it.
#pragma once

#include "schedule/scheduler.hpp"

namespace foveate::schedule {

// The result's sizes; 1 on an axis that is summed over. A `batch` between 1 and the number of
// sequences cuts them into that many runs, each with a sum of its own.
struct ResultShape {
  int batch;
  int heads;
  int queries;
  int keys;

  FOVEATE_SHARED constexpr i64 tiles(const Tiling& tiling) const {
    return i64{batch} * heads * ceil_div(queries, tiling.rows) * ceil_div(keys, tiling.columns);
  }
};

// Each tile is a run of items to add up, then one whose task is kCloseTile. That one names the tile
// by sequence.index, head, row and columns.begin, and is faulty if any sequence was.
class ScoreTileScheduler {
 public:
  // A packed batch's table has been prepared, by any tiling.
  FOVEATE_SHARED ScoreTileScheduler(const Schedule& schedule, const ResultShape& result, u32 cta,
                                    u32 ctas)
      : schedule_(schedule), result_(result), result_tile_(cta), ctas_(ctas) {}

  FOVEATE_SHARED WorkItem next() {
    const Tiling& tiling = schedule_.tiling;
    const rules::Batch& batch = schedule_.batch;
    if (result_tile_ >= result_.tiles(tiling)) return {};
    const u32 across = ceil_div(result_.keys, tiling.columns);
    const u32 down = ceil_div(result_.queries, tiling.rows);
    const int column = static_cast<int>(result_tile_ % across) * tiling.columns;
    const int row_tile = static_cast<int>(result_tile_ / across % down);
    const int plane = static_cast<int>(result_tile_ / across / down);
    const int members = tiling.heads / result_.heads;
    const int first_head = plane % result_.heads * members;
    const int entry = plane / result_.heads;
    const int in_entry = ceil_div(batch.sequences, result_.batch);
    const int first_seq = entry * in_entry;

    const bool spoiled = batch.packed() && schedule_.table->out_of_order > 0;
    const int sequences = lesser(in_entry, batch.sequences - first_seq);
    for (; !spoiled && seq_ < sequences; ++seq_, tile_ = 0) {
      const rules::Sequence sequence = batch.at(first_seq + seq_);
      faulty_ |= sequence.faulty;
      const int tiles = result_.queries == 1 ? ceil_div(sequence.q.length, tiling.rows) : 1;
      for (; tile_ < tiles; ++tile_, member_ = 0) {
        const Range within{column, result_.keys == 1 ? kMaxRows : column + tiling.columns};
        WorkItem item = tiling.item(sequence, first_head + member_, row_tile + tile_, within);
        if (item.columns.empty() || member_ == members) continue;
        ++member_;
        return item;
      }
    }
    WorkItem closing{.sequence = batch.whole(entry),
                     .head = first_head,
                     .row = row_tile * tiling.rows,
                     .columns = {column, column},
                     .blocks = 1,
                     .split = 0,
                     .splits = 1,
                     .task = Task::kCloseTile};
    closing.sequence.faulty = spoiled ? 1 : faulty_;
    result_tile_ += ctas_;
    seq_ = faulty_ = 0;
    return closing;
  }

 private:
  const Schedule& schedule_;
  const ResultShape& result_;
  u32 result_tile_;
  u32 ctas_;
  int seq_ = 0;
  int tile_ = 0;
  int member_ = 0;
  int faulty_ = 0;
};

}  // namespace foveate::schedule
