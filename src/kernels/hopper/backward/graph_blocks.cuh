// What a consumer warp of the key-gradient kernel finds out about a graph's block before it has the
// dot products. Expects `constexpr KeyGradientConfig kConfig`.
#pragma once

#include "kernels/hopper/backward/key_loader.cuh"

namespace foveate::hopper {

// For one query head of an item. Beside dK and dV there are no registers for what the band and the
// mask need to know of the rows, so a block that either cuts finds that again from the item.
template <class Logits>
class GraphBlocks {
  struct WithTerms {
    typename Logits::template Terms<kQueries> terms;

    FOVEATE_DEVICE explicit WithTerms(const Logits& logits)
        : terms(logits.template terms<kQueries>(0)) {}
    FOVEATE_DEVICE void move(const Logits& logits, GraphBlockHeader header) {
      logits.move_terms(terms, header.column);
    }
  };

  struct WithAddends {
    Both<float> key_addends;
    bool folded = false;

    FOVEATE_DEVICE explicit WithAddends(const Logits& logits) : key_addends(logits.key_addends()) {}
    FOVEATE_DEVICE void move(const Logits&, GraphBlockHeader header) {
      folded = (header.flags & header.kFolded) != 0;
    }
  };

  using ForLogits = Either<kFolds, WithAddends, WithTerms>;

 public:
  struct Block : ForLogits {
    int column;
    bool masked;
    bool cut;
    kernels::CellSet<kQueries> visible;
  };

  // `logits` has entered the head.
  FOVEATE_DEVICE GraphBlocks(const CommonParams& params, const schedule::WorkItem& item, int head,
                             int warp, const Logits& logits)
      : params_(params),
        item_(item),
        head_(head),
        warp_(warp),
        logits_(logits),
        for_logits_(logits) {
    const int row = item.row + warp / 4 * kWarpgroupRows;
    const Range all = warpgroup_reach(visibility(), Side::kKey, row).all.meet(item.columns);
    uncut_ = uniform(row + kWarpgroupRows <= item.sequence.k.length ? all : Range{0, 0});
  }

  // Starts the block's loads, which then arrive while its products start.
  FOVEATE_DEVICE void begin(const GraphBlockHeader& posted) {
    const GraphBlockHeader header{ptx::uniform(posted.column), ptx::uniform(posted.flags)};
    begun_ = {header.column, kVariant.skips() && (header.flags & header.kMasked) != 0, {}};
    if (begun_.masked)
      begun_.shared_cells = afresh().template shared_cells<kQueries>(header.column);
    for_logits_.move(logits_, header);
  }

  FOVEATE_DEVICE Block finish() const {
    const int column = begun_.column;
    const bool cut = !uncut_.covers({column, column + kQueries});
    kernels::CellSet<kQueries> visible;
    visible.fill();
    if (cut) visible = afresh().template visible<kQueries>(schedule::Block{column, 0});
    if (begun_.masked) {
      const Both<u32> shown = afresh().template shown<kQueries>(begun_);
      visible.keep_cells(0, shown[0]);
      visible.keep_cells(1, shown[1]);
    }
    visible.pin();  // or the compiler would put this off until its use
    return {for_logits_, column, begun_.masked, cut, visible};
  }

 private:
  struct Begun {
    int column;
    bool masked;
    kernels::SharedCells shared_cells;
  };

  FOVEATE_DEVICE rules::Visibility visibility() const {
    return item_.visibility(params_.schedule.tiling.band);
  }

  FOVEATE_DEVICE Logits afresh() const {
    const Both<Row> rows = kernels::thread_rows(item_, Side::kKey, warp_ * kWarpRows);
    Logits logits(params_.scores);
    logits.begin(visibility(), rows, item_.columns);
    logits.hide_unused(rows);
    logits.enter(item_.sequence, {{head_, head_}});
    return logits;
  }

  const CommonParams& params_;
  const schedule::WorkItem& item_;
  int head_;
  int warp_;
  const Logits& logits_;
  ForLogits for_logits_;
  Range uncut_;  // the queries that see all the warpgroup's keys, but for the mask
  Begun begun_;
};

}  // namespace foveate::hopper
