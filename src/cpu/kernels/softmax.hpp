// The running softmax of forward and decode, and what becomes of a row when its keys are done.
#pragma once

#include "cpu/kernels/logits.hpp"
#include "cpu/kernels/residual.hpp"
#include "cpu/kernels/scratch.hpp"
#include "rules/combine.hpp"

namespace foveate::cpu::FOVEATE_TARGET {

// What to subtract from logits. A row that has seen no key yet must not take -inf from -inf.
FOVEATE_INLINE Floats offset_for(Floats largest) {
  return largest == -kInfinity ? Floats{} : largest;
}

// The state of the lanes of one line. Lanes with the same query share their maximum, but each has
// its own part of the sum.
struct Softmax {
  float largest[kPanel];
  float sum[kPanel];
  float rescale[kPanel];  // what the latest step did to all earlier weights

  void reset() {
    fill(largest, kPanel, -kInfinity);
    fill(sum, kPanel, 0);
  }

  // Takes in a tile of scores, an even number of lines, and overwrites it. Hands its weights
  // to put(line number, that line, the next line).
  template <int kRows, class Put>
  FOVEATE_INLINE void step(const Logits& given, Range keys, float* tile, Put put) {
    constexpr int kKeysInLine = kPanel / kRows;
    const Logits logits = given;
    const int lines = (keys.end - keys.begin) / kKeysInLine;
    const Line before = load_line(largest);
    Line top = before;
    for (int line = 0; line < lines; line += 2) {
      float* at = tile + i64{line} * kPanel;
      const int key = keys.begin + line * kKeysInLine;
      const Line first = logits(load_line(at), key);
      const Line second = logits(load_line(at + kPanel), key + kKeysInLine);
      store_line(at, first);
      store_line(at + kPanel, second);
      top = {maximum(maximum(first.low, second.low), top.low),
             maximum(maximum(first.high, second.high), top.high)};
    }
    if constexpr (kRows < kPanel) {
      top.low = top.high = maximum_modulo<kRows>(maximum(top.low, top.high));
    }
    store_line(largest, top);

    const Line offset{offset_for(top.low), offset_for(top.high)};
    Line added{};
    for (int line = 0; line < lines; line += 2) {
      const float* at = tile + i64{line} * kPanel;
      Line first = exponential_less(load_line(at), offset);
      Line second = exponential_less(load_line(at + kPanel), offset);
      added = {added.low + (first.low + second.low), added.high + (first.high + second.high)};
      if (logits.drops()) [[unlikely]] {
        const int key = keys.begin + line * kKeysInLine;
        first = logits.kept_or(first, Line{}, key);
        second = logits.kept_or(second, Line{}, key + kKeysInLine);
      }
      put(line, first, second);
    }
    const Line factor = exponential_less(before, offset);
    store_line(rescale, factor);
    store_line(sum, {multiply_add(load(sum), factor.low, added.low),
                     multiply_add(load(sum + kLanes), factor.high, added.high)});
  }
};

struct RowState {
  float largest;
  float sum;
  float* weighted;  // the values, weighted and summed; padded to whole lines
};

[[gnu::noinline, gnu::flatten]] inline void write_results(const Call& call, const QueryRows& rows,
                                                          int index, RowState state) {
  const Query query = query_at(call, rows, index);
  rules::SoftmaxState total{state.largest, state.sum};
  float factor = entry_of(call.v_scale, rows, query.head, 1);
  if (call.dropout.active()) factor *= call.dropout.survivor_scale();
  if (call.sinks.given()) {
    const rules::Combination with_sink =
        rules::combine(total, {entry_of(call.sinks, rows, query.head, 0), 1},
                       [](float x) { return __builtin_expf(x); });
    total = with_sink.state;
    factor *= with_sink.first;
  }
  const bool blind = state.sum == 0;
  // A NaN in a hidden value may have got into the sums.
  if (blind) fill(state.weighted, padded(call.out.width), 0);
  const float divisor = blind ? 1 : total.sum / factor;
  write_row(call.out, row_of(call.out, rows, query), state.weighted, divisor);
  if (call.out_residual.data != nullptr) {
    write_residuals(call, row_of(call.out_residual, rows, query), state.weighted, divisor);
  }
  if (call.max_scores.data != nullptr) {
    // The largest passes over NaN.
    store(row_of(call.max_scores, rows, query),
          __builtin_isnan(state.sum) ? state.sum : state.largest);
  }
  if (call.lse.data == nullptr) return;
  const float log_sum = __builtin_logf(total.sum);
  store(row_of(call.lse, rows, query), total.sum == 0 ? -kInfinity : total.top + log_sum);
  if (call.softmax_state.data == nullptr) return;
  std::byte* words = row_of(call.softmax_state, rows, query);
  store(words, total.top);
  store(words + call.softmax_state.element, log_sum);
}

// `head` counts from the task's first KV head.
inline void finish_row(const Call& call, const ForwardTask& task, int head, int index,
                       RowState state) {
  if (task.split_results == nullptr) {
    QueryRows rows = task.rows;
    rows.kv_head += head;
    write_results(call, rows, index, state);
    return;
  }
  const int width = call.out.width;
  float* result =
      task.split_results + (i64{head} * task.rows.count + index) * split_result_floats(width);
  __builtin_memcpy(result, state.weighted, padded(width) * sizeof(float));
  float* statistics = result + split_result_floats(width) - 2;
  statistics[0] = state.largest;
  statistics[1] = state.sum;
}

// Sums into the first split.
inline void combine(const Call& call, const CombineTask& task) {
  const int width = call.out.width;
  const float* statistics = task.split_results + split_result_floats(width) - 2;
  RowState total{-kInfinity, 0, task.split_results};
  for (int split = 0; split < task.splits; ++split) {
    total.largest = greater(total.largest, statistics[split * task.split_stride]);
  }
  for (int split = 0; split < task.splits; ++split) {
    const i64 at = split * task.split_stride;
    const Floats factor = exponential(statistics[at] - offset_for(splat(total.largest)));
    total.sum += statistics[at + 1] * factor[0];
    for (int column = 0; column < padded(width); column += kLanes) {
      const Floats earlier = split == 0 ? Floats{} : load(total.weighted + column);
      store(total.weighted + column,
            multiply_add(load(task.split_results + at + column), factor, earlier));
    }
  }
  write_results(call, task.row, 0, total);
}

}  // namespace foveate::cpu::FOVEATE_TARGET
