// Forward for a tile of query rows.
//
// Queries lie in the lanes throughout: the kernel computes (K Q^T) and (V^T P^T), so the softmax
// never reduces across lanes, and a row's bits don't depend on the tile that it is in.
#pragma once

#include "cpu/kernels/operands.hpp"
#include "cpu/kernels/softmax.hpp"

namespace foveate::cpu::FOVEATE_TARGET {

constexpr int kForwardKeys = kMostKeys;
static_assert(kSplitUnit % kUnit == 0);

class ForwardTile {
 public:
  ForwardTile(Scratch& scratch, const Tiling& tiling)
      : queries_(scratch, tiling.tile_rows, words_in(tiling.head_dim)),
        weighted_(scratch, tiling.tile_rows, padded(tiling.value_dim)),
        lanes_(scratch.take<LaneRules>(tiling.tile_rows / kPanel)),
        softmax_(scratch.take<Softmax>(tiling.tile_rows / kPanel)),
        keys_(scratch, kForwardKeys, tiling.head_dim),
        values_(scratch, kForwardKeys, tiling.value_dim),
        scores_(scratch.panel(kForwardKeys)),
        weights_(kPerWord == 1 ? scores_ : scratch.panel(kForwardKeys / kPerWord)),
        staging_(scratch.matrix(kPanel, padded(greater(tiling.head_dim, tiling.value_dim)))),
        list_(scratch.take<const std::byte*>(kForwardKeys)),
        rules_(scratch) {}

  void run(const Call& call, const ForwardTask& task) const {
    const QueryRows& rows = task.rows;
    for (int row = 0; row < rows.count; row += kPanel) start_panel(call, rows, row);

    // Tiles start at fixed multiples, wherever the task's keys do.
    const Range keys = rounded_out(task.keys, kUnit);
    for (int key = keys.begin / kForwardKeys * kForwardKeys; key < keys.end; key += kForwardKeys) {
      const Range tile = keys.meet({key, key + kForwardKeys});
      if (!any_panel_sees(call, rows, tile)) continue;
      list_keys(call, call.k, rows, task.keys, tile, list_);
      keys_.pack(call.k, list_, tile.size());
      list_keys(call, call.v, rows, task.keys, tile, list_);
      values_.pack(call.v, list_, tile.size());
      for (int row = 0; row < rows.count; row += kPanel) attend(call, row, tile);
    }

    for (int row = 0; row < rows.count; row += kPanel) finish_panel(call, task, row);
  }

 private:
  void start_panel(const Call& call, const QueryRows& rows, int row) const {
    list_queries(call, call.q, rows, {row, row + kPanel}, list_);
    queries_.pack(row, call.q, list_, staging_);
    weighted_.clear(row);
    lanes_[row / kPanel].describe(call, rows, row, kPanel);
    softmax_[row / kPanel].reset();
  }

  bool any_panel_sees(const Call& call, const QueryRows& rows, Range tile) const {
    for (int row = 0; row < rows.count; row += kPanel) {
      if (!lanes_[row / kPanel].seen(call, tile).empty()) return true;
    }
    return false;
  }

  // One panel of queries meets the part of the packed tile that it sees.
  void attend(const Call& call, int row, Range tile) const {
    const LaneRules& lanes = lanes_[row / kPanel];
    const Range seen = lanes.seen(call, tile);
    if (seen.empty()) return;
    const Range keys = rounded_out(seen, kUnit);
    const int skipped = keys.begin - tile.begin;
    Softmax& softmax = softmax_[row / kPanel];

    multiply<Update::kAssign>(
        {keys_.from(skipped), queries_.at(row), scores_, keys.size(), in_units(call.k.width)});
    softmax.step<kPanel>(rules_.start(call, lanes, keys, scores_.data), keys, scores_.data,
                         [to = weights_.data](int line, Line first, Line second) {
                           put_across(Matrix{to, kPanel}.from(line / kPerWord, 0), first, second);
                         });
    multiply<Update::kAccumulate>(
        {values_.from(skipped), weights_, weighted_.at(row), in_units(call.v.width), keys.size()},
        softmax.rescale);
  }

  void finish_panel(const Call& call, const ForwardTask& task, int row) const {
    const Softmax& softmax = softmax_[row / kPanel];
    weighted_.unpack(row, staging_);
    for (int lane = 0; lane < lesser(kPanel, task.rows.count - row); ++lane) {
      finish_row(call, task, 0, row + lane,
                 {softmax.largest[lane], softmax.sum[lane], staging_.row(lane)});
    }
  }

  Panels queries_;
  Panels weighted_;
  LaneRules* lanes_;
  Softmax* softmax_;
  KeyRows keys_;
  KeyColumns values_;
  Matrix scores_;
  Matrix weights_;
  Matrix staging_;
  RowList list_;
  ScoreRules rules_;
};

inline void forward(const Call& call, const ForwardTask& task, std::byte* memory) {
  [[maybe_unused]] const ProductScope scope;
  Scratch scratch(memory);
  ForwardTile(scratch, call.tiling).run(call, task);
}

}  // namespace foveate::cpu::FOVEATE_TARGET
