// A query tile's part of dbias.
//
// Tasks that may add to the same elements form a chain. Each adds at some keys only when the one
// before it has passed them, so the order of every sum is fixed.
#pragma once

#include "cpu/kernels/lanes.hpp"
#include "cpu/kernels/scratch.hpp"

namespace foveate::cpu::FOVEATE_TARGET {

class BiasGradient {
 public:
  BiasGradient(Scratch& scratch, int tile_rows, int keys)
      : panel_(scratch.panel(keys)),
        rows_(scratch.matrix(tile_rows, keys)),
        totals_(scratch.take(tile_rows)),
        keys_(keys) {}

  // Where a panel leaves the gradients of its logits.
  Matrix panel() const { return panel_; }

  void start(int rows) const { fill(totals_, padded(rows), 0); }

  void take_panel(const Call& call, int row, int keys) const {
    if (!one_for_all_keys(call)) {
      return transpose(panel_, round_up(keys, kLanes), kPanel, rows_.from(row, 0));
    }
    for (int lane = 0; lane < kPanel; lane += kLanes) {
      Floats sum{};
      for (int key = 0; key < keys; ++key) sum += load(panel_.row(key) + lane);
      store(totals_ + row + lane, load(totals_ + row + lane) + sum);
    }
  }

  void skip_panel(int row) const {
    for (int i = row; i < row + kPanel; ++i) fill(rows_.row(i), keys_, 0);
  }

  // `active` holds the panels that were taken or skipped at these keys.
  void end_keys(const Call& call, const BackwardTask& task, const LaneRules* lanes, Range active,
                Range keys) const {
    if (one_for_all_keys(call) || active.empty()) return;
    await_turn(*task.bias_progress_of_previous, keys.end);
    add(call, lanes, {active.begin, lesser(active.end, task.rows.count)}, keys);
    pass_turn(*task.bias_progress, keys.end);
  }

  void finish(const Call& call, const BackwardTask& task, const LaneRules* lanes) const {
    await_turn(*task.bias_progress_of_previous, kPastEveryKey);
    if (one_for_all_keys(call)) {
      for (int row = 0; row < task.rows.count; ++row) {
        store_line(rows_.row(row), {splat(totals_[row]), Floats{}});
      }
      add(call, lanes, {0, task.rows.count}, {0, 1});
    }
    pass_turn(*task.bias_progress, kPastEveryKey);
  }

 private:
  static bool one_for_all_keys(const Call& call) { return call.dbias_sums.tensor.width == 1; }

  // Rows that go to the same place are joined first, which keeps the running sums short.
  [[gnu::noinline]] void add(const Call& call, const LaneRules* lanes, Range rows,
                             Range keys) const {
    const ScoreTensor& sums = call.dbias_sums;
    const Tensor part = sums.part(keys.size());
    const auto place_of = [&](int row) {
      return sums.at(lanes->sequence, lanes[row / kPanel].queries[row % kPanel], keys.begin);
    };
    const int period = sums.heads_an_entry == 1 ? call.group : 1;
    for (int row = rows.end - 1; row >= rows.begin; --row) {
      std::byte* place = place_of(row);
      const bool joined = row - period >= rows.begin && place_of(row - period) == place;
      float* sum = joined ? rows_.row(row - period) : panel_.data;
      if (!joined) read_row(part, place, sum);
      for (int key = 0; key < keys.size(); key += kLanes) {
        store(sum + key, load(sum + key) + load(rows_.row(row) + key));
      }
      if (!joined) write_row(part, place, sum, 1);
    }
  }

  Matrix panel_;
  Matrix rows_;
  float* totals_;
  int keys_;
};

}  // namespace foveate::cpu::FOVEATE_TARGET
