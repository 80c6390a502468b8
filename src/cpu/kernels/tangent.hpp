// Forward mode for a tile of query rows.
//
// With dS the logits' tangent and R = P * dS, the LSE's tangent is a row's sum of R, and the
// output's is P dV + R V, less that sum times the output. Those terms cancel what a row's dS have
// in common, and an fp32 result would show their rounding. So there a first sweep over the keys
// finds the sum, and the second takes it from each dS beforehand.
#pragma once

#include "cpu/kernels/decode.hpp"
#include "cpu/kernels/operands.hpp"
#include "cpu/kernels/residual.hpp"

namespace foveate::cpu::FOVEATE_TARGET {

class TangentTile {
 public:
  TangentTile(Scratch& scratch, const Tiling& tiling)
      : queries_(scratch, tiling.tile_rows, words_in(tiling.head_dim)),
        dq_(scratch, tiling.tile_rows, words_in(tiling.head_dim)),
        weighted_(scratch, tiling.tile_rows, padded(tiling.value_dim)),
        lanes_(scratch.take<LaneRules>(tiling.tile_rows / kPanel)),
        tops_(scratch.take(tiling.tile_rows)),
        log_sums_(scratch.take(tiling.tile_rows)),
        centres_(scratch.take(tiling.tile_rows)),
        sums_(scratch.take(tiling.tile_rows)),
        ones_(scratch.take(kPanel)),
        keys_(scratch, kMostKeys, tiling.head_dim),
        dk_(scratch, kMostKeys, tiling.head_dim),
        values_(scratch, kMostKeys, tiling.value_dim),
        dv_(scratch, kMostKeys, tiling.value_dim),
        scores_(scratch.panel(kMostKeys)),
        ds_(scratch.panel(kMostKeys)),
        dbias_(scratch.panel(kMostKeys)),
        staging_(scratch.matrix(
            kPanel, greater(padded(greater(tiling.head_dim, tiling.value_dim)), kMostKeys))),
        out_(scratch.take(padded(tiling.value_dim))),
        list_(scratch.take<const std::byte*>(kMostKeys)),
        decoded_(scratch, tiling),
        rules_(scratch) {}

  void run(const Call& call, const WeightsTask& task) const {
    const QueryRows& rows = task.rows;
    fill(ones_, kPanel, 1);
    for (int row = 0; row < rows.count; row += kPanel) start_panel(call, rows, row);
    if (call.q.dtype == FOVEATE_FLOAT32) {
      sweep(call, task, false);
      for (int i = 0; i < rows.count; ++i) {
        centres_[i] = total_of(call, rows, i);
        sums_[i] = 0;
      }
    }
    sweep(call, task, true);
    for (int row = 0; row < rows.count; row += kPanel) finish_panel(call, rows, row);
  }

 private:
  void sweep(const Call& call, const WeightsTask& task, bool with_values) const {
    const QueryRows& rows = task.rows;
    const Range keys = rounded_out(task.keys, kMostKeys);
    for (int key = keys.begin; key < keys.end; key += kMostKeys) {
      const Range used{key, lesser(key + kMostKeys, task.keys.end)};
      const Range tile = rounded_out(used, kDecodeKeys);
      const auto pack = [&](const auto& operand, const Tensor& tensor) {
        list_keys(call, tensor, rows, used, tile, list_);
        operand.pack(tensor, list_, tile.size());
      };
      pack(keys_, call.k);
      pack(dk_, call.dk);
      if (with_values) {
        pack(values_, call.v);
        pack(dv_, call.dv);
      }
      for (int row = 0; row < rows.count; row += kPanel) {
        if (lanes_[row / kPanel].seen(call, tile).empty()) continue;
        score(call, task, row, tile);
        if (with_values) add_values(call, row, tile);
      }
    }
  }

  void start_panel(const Call& call, const QueryRows& rows, int row) const {
    lanes_[row / kPanel].describe(call, rows, row, kPanel);
    weighted_.clear(row);
    for (int i = row; i < row + kPanel; ++i) {
      const auto [top, log_sum] = normalizer_of(call, rows, i, kInfinity);
      tops_[i] = top == -kInfinity ? kInfinity : top;  // which makes the weights 0
      log_sums_[i] = log_sum;
      centres_[i] = sums_[i] = 0;
    }
    list_queries(call, call.q, rows, {row, row + kPanel}, list_);
    queries_.pack(row, call.q, list_, staging_);
    list_queries(call, call.dq, rows, {row, row + kPanel}, list_);
    dq_.pack(row, call.dq, list_, staging_);
  }

  void score(const Call& call, const WeightsTask& task, int row, Range tile) const {
    const LaneRules& lanes = lanes_[row / kPanel];
    const int depth = in_units(call.k.width);
    if (task.decoded) {
      decoded_.compute(call, task.rows, tile, scores_);
    } else {
      multiply<Update::kAssign>({keys_.from(0), queries_.at(row), scores_, tile.size(), depth});
    }
    multiply<Update::kAssign>({keys_.from(0), dq_.at(row), ds_, tile.size(), depth});
    multiply<Update::kAccumulate>({dk_.from(0), queries_.at(row), ds_, tile.size(), depth}, ones_);
    if (call.dbias.tensor.data != nullptr) read_dbias(call, lanes, tile);
    weigh(call, rules_.start(call, lanes, tile, scores_.data), row, tile);
  }

  void add_values(const Call& call, int row, Range tile) const {
    const int columns = in_units(call.v.width);
    multiply<Update::kAccumulate>({dv_.from(0), scores_, weighted_.at(row), columns, tile.size()},
                                  ones_);
    multiply<Update::kAccumulate>({values_.from(0), ds_, weighted_.at(row), columns, tile.size()},
                                  ones_);
  }

  void read_dbias(const Call& call, const LaneRules& lanes, Range tile) const {
    const Tensor part = call.dbias.part(lesser(tile.end, lanes.keys_in_sequence) - tile.begin);
    for (int lane = 0; lane < lanes.count; ++lane) {
      read_row(part, call.dbias.at(lanes.sequence, lanes.queries[lane], tile.begin),
               staging_.row(lane));
    }
    transpose(staging_, kPanel, round_up(tile.size(), kLanes), dbias_);
  }

  // Leaves P in place of the scores, and R in place of their tangents.
  [[gnu::noinline, gnu::flatten]] void weigh(const Call& call, const Logits logits, int row,
                                             Range tile) const {
    const Floats scale = splat(call.scale);
    const Line top = load_line(tops_ + row);
    const Line log_sum = load_line(log_sums_ + row);
    const Line centre = load_line(centres_ + row);
    const bool biased = call.dbias.tensor.data != nullptr;
    // Summed as the product will see them, so that what the values have in common cancels.
    const auto rounded = [](Floats logit, Floats r) FOVEATE_INLINE_LAMBDA {
      r = logit == -kInfinity ? Floats{} : r;
      return kPerWord == 1 ? r : Bfloat16::widen(Bfloat16::narrow(r));
    };
    Line sum{};
    for (int pair = 0; pair < tile.size(); pair += 2) {
      Line p[2];
      Line r[2];
      FOVEATE_UNROLL
      for (int i = 0; i < 2; ++i) {
        const int key = pair + i;
        const Line logit = logits(load_line(scores_.row(key)), tile.begin + key);
        Line ds = load_line(ds_.row(key)) * Line{scale, scale};
        if (call.has_derivative) ds = ds * load_line(rules_.derivatives().row(key));
        if (biased) ds = plus(ds, load_line(dbias_.row(key)));
        ds = ds - centre;
        p[i] = exponential_less(logit - top, log_sum);
        r[i] = {rounded(logit.low, p[i].low * ds.low), rounded(logit.high, p[i].high * ds.high)};
        sum = plus(sum, r[i]);
        if (!logits.drops()) continue;
        p[i] = logits.kept_or(p[i], Line{}, tile.begin + key);
        r[i] = logits.kept_or(r[i], Line{}, tile.begin + key);
      }
      put_across(scores_.from(pair / kPerWord, 0), p[0], p[1]);
      put_across(ds_.from(pair / kPerWord, 0), r[0], r[1]);
    }
    store_line(sums_ + row, plus(load_line(sums_ + row), sum));
  }

  FOVEATE_INLINE static Line plus(Line a, Line b) { return {a.low + b.low, a.high + b.high}; }

  // The LSE's tangent, less the row's centre.
  float total_of(const Call& call, const QueryRows& rows, int i) const {
    if (tops_[i] == kInfinity) return 0;
    if (!call.sinks.given()) return sums_[i];
    const int head = query_at(call, rows, i).head;
    const float dsink = call.dsinks.given() ? entry_of(call.dsinks, rows, head, 0) : 0;
    const float sink = entry_of(call.sinks, rows, head, 0);
    return sums_[i] + __builtin_expf(sink - tops_[i] - log_sums_[i]) * (dsink - centres_[i]);
  }

  void finish_panel(const Call& call, const QueryRows& rows, int row) const {
    weighted_.unpack(row, staging_);
    const float boost = call.dropout.active() ? call.dropout.survivor_scale() : 1;
    for (int i = row; i < lesser(row + kPanel, rows.count); ++i) {
      const Query query = query_at(call, rows, i);
      const bool blind = tops_[i] == kInfinity;
      const float total = total_of(call, rows, i);
      float* sums = staging_.row(i - row);
      read_restored(call, rows, query, out_);
      for (int column = 0; column < call.dout.width; ++column) {
        sums[column] = blind ? 0 : sums[column] * boost - total * out_[column];
      }
      write_row(call.dout, row_of(call.dout, rows, query), sums, 1);
      if (call.dlse.data != nullptr) store(row_of(call.dlse, rows, query), centres_[i] + total);
    }
  }

  Panels queries_;
  Panels dq_;
  Panels weighted_;
  LaneRules* lanes_;
  float* tops_;
  float* log_sums_;
  float* centres_;  // what is taken from each dS
  float* sums_;     // of R
  float* ones_;
  KeyRows keys_;
  KeyRows dk_;
  KeyColumns values_;
  KeyColumns dv_;
  Matrix scores_;
  Matrix ds_;
  Matrix dbias_;
  Matrix staging_;
  float* out_;
  RowList list_;
  DecodedScores decoded_;
  TileRules rules_;
};

}  // namespace foveate::cpu::FOVEATE_TARGET
