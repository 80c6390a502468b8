// Backward for a tile of query rows, which stays put while the keys stream past.
//
// With P the weights and dS = P * (dO V^T - delta), the tile owns its dq = dS K, and adds
// dv = P^T dO and dk = dS^T Q to each key tile when its turn comes.
#pragma once

#include "cpu/kernels/bias_gradient.hpp"
#include "cpu/kernels/decode.hpp"
#include "cpu/kernels/logits.hpp"
#include "cpu/kernels/operands.hpp"
#include "cpu/kernels/residual.hpp"

namespace foveate::cpu::FOVEATE_TARGET {

constexpr int kBackwardKeys = kPerWord == 1 ? 64 : 128;
static_assert(kBackwardKeys % kDecodeKeys == 0 && kMostKeys % kBackwardKeys == 0);

// A query tile's part of dk or dv for one key tile: coefficients^T times the tile's rows.
class KeyGradient {
 public:
  KeyGradient(Scratch& scratch, int tile_rows, int width)
      : coefficients_(scratch.matrix(kBackwardKeys, tile_rows / kPerWord)),
        rows_(scratch.matrix(tile_rows / kPerWord, padded(width))),
        part_(scratch.matrix(kBackwardKeys, padded(width))),
        width_(width) {}

  void pack_panel(int row, const Tensor& tensor, RowList list) const {
    pack_across(tensor, list, kPanel, rows_.from(row / kPerWord, 0));
  }

  // A row for each key.
  Matrix coefficients(int row) const { return coefficients_.from(0, row / kPerWord); }

  void skip_panel(int row, int keys) const {
    for (int key = 0; key < keys; ++key) put_along(coefficients(row).row(key), Line{});
  }

  void compute(int keys, Range rows) const {
    const Left left{coefficients(rows.begin).data, coefficients_.stride, 1};
    for (int column = 0; column < width_; column += kPanel) {
      if (rows.empty()) {
        for (int key = 0; key < keys; ++key) store_line(part_.row(key) + column, Line{});
        continue;
      }
      multiply<Update::kAssign>({left, rows_.from(rows.begin / kPerWord, column),
                                 part_.from(0, column), keys, rows.size()});
    }
  }

  // The first part starts the sums, and the last one writes the gradient in their place.
  void add(const QueryRows& rows, Range keys, const Tensor& sums, const Tensor& gradient,
           bool first, bool last) const {
    if (last) {
      with_dtype(gradient.dtype,
                 [&]<class Type>(Type) { add_as<Type>(rows, keys, sums, gradient, first); });
    } else {
      add_as<Float32>(rows, keys, sums, sums, first);
    }
  }

 private:
  template <class Type>
  [[gnu::noinline]] void add_as(const QueryRows& rows, Range keys, const Tensor& sums,
                                const Tensor& total, bool first) const {
    const RowFormat<Float32> reader(sums);
    const RowFormat<Type> writer(total);
    for (int key = keys.begin; key < keys.end; ++key) {
      const std::byte* from =
          first ? nullptr : sums.at(rows.sequence, Side::kKey, key, rows.kv_head);
      std::byte* to = total.at(rows.sequence, Side::kKey, key, rows.kv_head);
      const float* part = part_.row(key - keys.begin);
      for (int column = 0; column < writer.width(); column += kPanel) {
        const Line earlier = reader.read(from, column);
        const Line added = load_line(part + column);
        writer.write(to, column, {earlier.low + added.low, earlier.high + added.high});
      }
    }
  }

  Matrix coefficients_;
  Matrix rows_;
  Matrix part_;
  int width_;
};

class BackwardTile {
 public:
  BackwardTile(Scratch& scratch, const Tiling& tiling)
      : queries_(scratch, tiling.tile_rows, words_in(tiling.head_dim)),
        douts_(scratch, tiling.tile_rows, words_in(tiling.value_dim)),
        dq_(scratch, tiling.tile_rows, padded(tiling.head_dim)),
        lanes_(scratch.take<LaneRules>(tiling.tile_rows / kPanel)),
        tops_(scratch.take(tiling.tile_rows)),
        log_sums_(scratch.take(tiling.tile_rows)),
        delta_(scratch.take(tiling.tile_rows)),
        ones_(scratch.take(kPanel)),
        keys_(scratch, kBackwardKeys, tiling.head_dim),
        key_columns_(scratch, kBackwardKeys, tiling.head_dim),
        values_(scratch, kBackwardKeys, tiling.value_dim),
        dk_(scratch, tiling.tile_rows, tiling.head_dim),
        dv_(scratch, tiling.tile_rows, tiling.value_dim),
        scores_(scratch.panel(kBackwardKeys)),
        dweights_(scratch.panel(kBackwardKeys)),
        staging_(scratch.matrix(kPanel, padded(greater(tiling.head_dim, tiling.value_dim)))),
        list_(scratch.take<const std::byte*>(kBackwardKeys)),
        decoded_(scratch, tiling),
        rules_(scratch),
        dbias_(scratch, tiling.tile_rows, kBackwardKeys) {}

  void run(const Call& call, const BackwardTask& task) const {
    const QueryRows& rows = task.rows;
    fill(ones_, kPanel, 1);
    if (wants_dbias(call)) dbias_.start(rows.count);
    for (int row = 0; row < rows.count; row += kPanel) start_panel(call, rows, row);

    for (int key = task.keys.begin; key < task.keys.end; key += kBackwardKeys) {
      const Range used{key, lesser(key + kBackwardKeys, rows.sequence.k.length)};
      const Range tile = rounded_out(used, kUnit);
      const Range active = panels_that_see(call, rows, tile);
      if (!active.empty()) pack_keys(call, rows, used, tile);
      for (int row = active.begin; row < active.end; row += kPanel) attend(call, task, row, tile);
      add_in_turn(call, task, used, active);
      if (wants_dbias(call)) dbias_.end_keys(call, task, lanes_, active, used);
    }

    for (int row = 0; row < rows.count; row += kPanel) finish_panel(call, rows, row);
    if (wants_dbias(call)) dbias_.finish(call, task, lanes_);
  }

 private:
  static bool wants_dbias(const Call& call) { return call.dbias_sums.tensor.data != nullptr; }

  void start_panel(const Call& call, const QueryRows& rows, int row) const {
    LaneRules& lanes = lanes_[row / kPanel];
    lanes.describe(call, rows, row, kPanel);
    dq_.clear(row);
    for (int lane = 0; lane < kPanel; ++lane) {
      const auto [top, log_sum] = normalizer_of(call, rows, row + lane, kInfinity);
      // A sink gives a row an LSE even if it has no keys.
      const bool keyless = top == -kInfinity || lanes.end[lane] <= lanes.begin[lane];
      tops_[row + lane] = keyless ? kInfinity : top;
      log_sums_[row + lane] = log_sum;
    }
    list_seeing(call, call.q, rows, row);
    queries_.pack(row, call.q, list_, staging_);
    dk_.pack_panel(row, call.q, list_);
    list_seeing(call, call.dout, rows, row);
    douts_.pack(row, call.dout, list_, staging_);
    dv_.pack_panel(row, call.dout, list_);

    // delta is the diagonal of O dO^T. Taken from the same product as V dO^T, it cancels that
    // exactly in a row with all its weight on one key.
    list_seeing(call, call.out, rows, row);
    values_.pack(call.out, list_, kPanel);
    multiply<Update::kAssign>(
        {values_.from(0), douts_.at(row), dweights_, kPanel, in_units(call.v.width)});
    for (int lane = 0; lane < kPanel; ++lane) {
      const int i = row + lane;
      delta_[i] = blind(i) ? 0 : dweights_.row(lane)[lane] - statistic(call, call.dlse, rows, i, 0);
      if (!blind(i) && call.out_residual.data != nullptr) {
        delta_[i] += dot_with_lost(call, rows, lanes.queries[lane]);
      }
    }
    if (call.sink_terms.data != nullptr) write_sink_terms(call, rows, row);
  }

  // A sink is a key whose value is 0.
  void write_sink_terms(const Call& call, const QueryRows& rows, int row) const {
    const LaneRules& lanes = lanes_[row / kPanel];
    for (int i = row; i < row + lanes.count; ++i) {
      const Query query = lanes.queries[i - row];
      const auto [top, log_sum] = normalizer_of(call, rows, i, 0);
      const float delta = blind(i) ? -statistic(call, call.dlse, rows, i, 0) : delta_[i];
      const float weight =
          __builtin_expf(entry_of(call.sinks, rows, query.head, 0) - top - log_sum);
      store(row_of(call.sink_terms, rows, query), __builtin_isinf(top) ? 0.0F : -weight * delta);
    }
  }

  // A row without keys, or past the tile's end. Its weights come out as 0.
  bool blind(int index) const { return tops_[index] == kInfinity; }

  // Blind rows read as 0, so nothing in them reaches a gradient.
  void list_seeing(const Call& call, const Tensor& tensor, const QueryRows& rows, int row) const {
    list_queries(call, tensor, rows, {row, row + kPanel}, list_);
    for (int lane = 0; lane < kPanel; ++lane) {
      if (blind(row + lane)) list_[lane] = nullptr;
    }
  }

  void pack_keys(const Call& call, const QueryRows& rows, Range used, Range tile) const {
    list_keys(call, call.k, rows, used, tile, list_);
    keys_.pack(call.k, list_, tile.size());
    key_columns_.pack(call.k, list_, tile.size());
    list_keys(call, call.v, rows, used, tile, list_);
    values_.pack(call.v, list_, tile.size());
  }

  Range panels_that_see(const Call& call, const QueryRows& rows, Range tile) const {
    const auto misses = [&](int row) { return lanes_[row / kPanel].seen(call, tile).empty(); };
    Range active{0, round_up(rows.count, kPanel)};
    while (!active.empty() && misses(active.end - kPanel)) active.end -= kPanel;
    while (!active.empty() && misses(active.begin)) active.begin += kPanel;
    return active;
  }

  void attend(const Call& call, const BackwardTask& task, int row, Range tile) const {
    const LaneRules& lanes = lanes_[row / kPanel];
    if (lanes.seen(call, tile).empty()) {
      dk_.skip_panel(row, tile.size());
      dv_.skip_panel(row, tile.size());
      if (wants_dbias(call)) dbias_.skip_panel(row);
      return;
    }
    if (task.decoded) {
      decoded_.compute(call, task.rows, tile, scores_);
    } else {
      multiply<Update::kAssign>(
          {keys_.from(0), queries_.at(row), scores_, tile.size(), in_units(call.k.width)});
    }
    multiply<Update::kAssign>(
        {values_.from(0), douts_.at(row), dweights_, tile.size(), in_units(call.v.width)});
    if (call.plain) {
      differentiate<true>(call, rules_.start(call, lanes, tile, scores_.data), row, tile);
    } else if (call.learns) {
      differentiate_and_learn(call, row, tile);
    } else {
      differentiate<false>(call, rules_.start(call, lanes, tile, scores_.data), row, tile);
      if (wants_dbias(call)) dbias_.take_panel(call, row, tile.size());
    }
    multiply<Update::kAccumulate>(
        {key_columns_.from(0), scores_, dq_.at(row), in_units(call.k.width), tile.size()}, ones_);
  }

  [[gnu::noinline]] void differentiate_and_learn(const Call& call, int row, Range tile) const {
    const LaneRules& lanes = lanes_[row / kPanel];
    float dots[kBackwardKeys * kPanel];
    __builtin_memcpy(dots, scores_.data, sizeof(float) * kPanel * (tile.end - tile.begin));
    differentiate<false>(call, rules_.start(call, lanes, tile, scores_.data), row, tile);
    learn_from(call, lanes.for_graph(tile), dots, dbias_.panel().data);
  }

  // Leaves P and dS as the coefficients of dv and dk, and dS in place of the scores for dq.
  template <bool kPlain>
  [[gnu::noinline, gnu::flatten]] void differentiate(const Call& call, const Logits logits, int row,
                                                     Range tile) const {
    const Floats scale = splat(call.scale);
    const bool drops = !kPlain && logits.drops();
    const Floats boost = splat(kPlain ? 1 : call.dropout.survivor_scale());
    const float* derivatives = kPlain || !call.has_derivative ? nullptr : rules_.derivatives().data;
    float* dlogits = kPlain || !(wants_dbias(call) || call.learns) ? nullptr : dbias_.panel().data;
    const Line top = load_line(tops_ + row);
    const Line log_sum = load_line(log_sums_ + row);
    const Line delta = load_line(delta_ + row);
    const Matrix scores{scores_.data, kPanel};
    const Matrix dweights{dweights_.data, kPanel};
    const Matrix for_dv = dv_.coefficients(row);
    const Matrix for_dk = dk_.coefficients(row);
    for (int pair = 0; pair < tile.size(); pair += 2) {
      Line ddots[2];
      FOVEATE_UNROLL
      for (int i = 0; i < 2; ++i) {
        const int key = pair + i;
        const Line weights =
            exponential_less(logits(load_line(scores.row(key)), tile.begin + key) - top, log_sum);
        const auto after_dropout = [&](Line line) {
          return drops ? logits.kept_or(line * Line{boost, boost}, Line{}, tile.begin + key) : line;
        };
        Line dlogit = weights * (after_dropout(load_line(dweights.row(key))) - delta);
        if (dlogits != nullptr) store_line(dlogits + i64{key} * kPanel, dlogit);
        if (derivatives != nullptr) dlogit = dlogit * load_line(derivatives + i64{key} * kPanel);
        ddots[i] = dlogit * Line{scale, scale};
        put_along(for_dv.row(key), after_dropout(weights));
        put_along(for_dk.row(key), ddots[i]);
      }
      put_across(scores.from(pair / kPerWord, 0), ddots[0], ddots[1]);
    }
  }

  void add_in_turn(const Call& call, const BackwardTask& task, Range keys, Range active) const {
    const bool first = !task.keys_of_previous.holds(keys.begin);
    const bool last = !task.keys_of_next.holds(keys.begin);
    const bool writes = first || last || !active.empty();
    if (writes) {
      dk_.compute(round_up(keys.size(), kUnit), active);
      dv_.compute(round_up(keys.size(), kUnit), active);
    }
    int& current = task.turns[keys.begin / kBackwardKeys];
    if (!first) await_turn(current, task.turn);
    if (writes) {
      dk_.add(task.rows, keys, call.dk_sums, call.dk, first, last);
      dv_.add(task.rows, keys, call.dv_sums, call.dv, first, last);
    }
    if (!last) pass_turn(current, task.turn + 1);
  }

  void finish_panel(const Call& call, const QueryRows& rows, int row) const {
    dq_.unpack(row, staging_);
    for (int lane = 0; lane < lesser(kPanel, rows.count - row); ++lane) {
      // A NaN in a hidden key may have got into the sums.
      if (blind(row + lane)) fill(staging_.row(lane), padded(call.dq.width), 0);
      write_row(call.dq, row_of(call.dq, rows, query_at(call, rows, row + lane)),
                staging_.row(lane), 1);
    }
  }

  Panels queries_;
  Panels douts_;
  Panels dq_;
  LaneRules* lanes_;
  float* tops_;
  float* log_sums_;
  float* delta_;
  float* ones_;
  KeyRows keys_;
  KeyColumns key_columns_;
  KeyRows values_;
  KeyGradient dk_;
  KeyGradient dv_;
  Matrix scores_;
  Matrix dweights_;
  Matrix staging_;
  RowList list_;
  DecodedScores decoded_;
  TileRules rules_;
  BiasGradient dbias_;
};

}  // namespace foveate::cpu::FOVEATE_TARGET
