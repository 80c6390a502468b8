// Forward for a sequence with only a few query rows for each KV head.
//
// Memory sets the pace. A task takes neighbouring KV heads through each key tile together, because
// their rows are usually adjacent.
#pragma once

#include "cpu/kernels/decode_products.hpp"
#include "cpu/kernels/softmax.hpp"

namespace foveate::cpu::FOVEATE_TARGET {

class DecodeTile {
 public:
  DecodeTile(Scratch& scratch, const Tiling& tiling)
      : queries_(scratch.matrix(tiling.decode_heads, i64{kDecodeRows} * padded(tiling.head_dim))),
        weighted_(scratch.matrix(i64{tiling.decode_heads} * kDecodeRows, padded(tiling.value_dim))),
        softmax_(scratch.take<Softmax>(tiling.decode_heads)),
        scores_(scratch.take(i64{kDecodeKeys} * kDecodeRows)),
        copies_(scratch.matrix(kDecodeKeys, padded(greater(tiling.head_dim, tiling.value_dim)))) {}

  template <class Type, int kRows>
  void run(const Call& call, const ForwardTask& task) const {
    LaneRules lanes;
    lanes.describe(call, task.rows, 0, kRows);
    for (int head = 0; head < task.kv_heads; ++head) start_head<Type>(call, task, head, kRows);

    const Range keys = rounded_out(task.keys, kDecodeKeys);
    NextTile<kDecodeKeys> next;
    for (int key = keys.begin; key < keys.end; key += kDecodeKeys) {
      const Range tile{key, key + kDecodeKeys};
      const Logits logits(call, lanes, tile);
      DecodeCursor ahead = next.start(call, task.rows, task.kv_heads, tile.end, task.keys.end);
      for (int head = 0; head < task.kv_heads; ++head) {
        const std::byte* rows[kDecodeKeys];
        find<Type>(call.k, task, head, tile, rows);
        decode_dots<Type, kRows>(queries_.row(head), rows, call.k.width, scores_, ahead);
        weigh<kRows>(logits, tile, softmax_[head]);
        find<Type>(call.v, task, head, tile, rows);
        decode_values<Type, kRows>(scores_, rows, call.v.width, softmax_[head].rescale,
                                   weighted_.from(i64{head} * kRows, 0), ahead);
      }
    }

    for (int head = 0; head < task.kv_heads; ++head) finish_head<Type>(call, task, head, kRows);
  }

 private:
  template <class Type>
  [[gnu::noinline]] void start_head(const Call& call, const ForwardTask& task, int head,
                                    int slots) const {
    QueryRows rows = task.rows;
    rows.kv_head += head;
    pack_decode_queries<Type>(call, rows, slots, copies_, queries_.row(head));
    fill(weighted_.row(i64{head} * slots), slots * weighted_.stride, 0);
    softmax_[head].reset();
  }

  template <class Type>
  [[gnu::noinline]] void find(const Tensor& tensor, const ForwardTask& task, int head, Range tile,
                              RowList rows) const {
    list_keys(tensor, task.rows.sequence, task.rows.kv_head + head, tile, rows);
    make_readable<Type>(tensor, rows, kDecodeKeys, copies_);
  }

  template <int kRows>
  [[gnu::noinline]] void weigh(const Logits& logits, Range tile, Softmax& softmax) const {
    softmax.step<kRows>(logits, tile, scores_, [to = scores_](int line, Line first, Line second) {
      store_line(to + i64{line} * kPanel, first);
      store_line(to + i64{line + 1} * kPanel, second);
    });
  }

  template <class Type>
  [[gnu::noinline]] void finish_head(const Call& call, const ForwardTask& task, int head,
                                     int slots) const {
    const Softmax& softmax = softmax_[head];
    for (int row = 0; row < task.rows.count; ++row) {
      float sum = 0;
      for (int lane = row; lane < kPanel; lane += slots) sum += softmax.sum[lane];
      unshuffle<Type>(weighted_.row(i64{head} * slots + row), call.v.width, copies_.data);
      finish_row(call, task, head, row, {softmax.largest[row], sum, copies_.data});
    }
  }

  Matrix queries_;  // a row for each head
  Matrix weighted_;
  Softmax* softmax_;
  float* scores_;
  Matrix copies_;
};

inline void decode(const Call& call, const ForwardTask& task, std::byte* memory) {
  Scratch scratch(memory);
  const DecodeTile tile(scratch, call.tiling);
  with_dtype(call.q.dtype, [&]<class Type>(Type) {
    with_decode_rows(task.rows.count,
                     [&](auto rows) { tile.run<Type, decltype(rows)::value>(call, task); });
  });
}

// Decode's dot products laid out as a panel, for backward: with large scores, its weights are right
// only if it rounds each logit as forward did.
class DecodedScores {
 public:
  DecodedScores(Scratch& scratch, const Tiling& tiling)
      : queries_(scratch.take(i64{kDecodeRows} * padded(tiling.head_dim))),
        copies_(scratch.matrix(kDecodeKeys, padded(tiling.head_dim))) {}

  // Fills whole tiles of kDecodeKeys lines.
  void compute(const Call& call, const QueryRows& rows, Range keys, Matrix panel) const {
    with_dtype(call.q.dtype, [&]<class Type>(Type) {
      DecodeCursor idle;
      int slots = 0;
      void (*dots_of)(const float*, RowList, int, float*, DecodeCursor&) = nullptr;
      with_decode_rows(rows.count, [&](auto constant) {
        slots = decltype(constant)::value;
        dots_of = decode_dots<Type, decltype(constant)::value>;
      });
      pack_decode_queries<Type>(call, rows, slots, copies_, queries_);
      for (int key = keys.begin; key < keys.end; key += kDecodeKeys) {
        const std::byte* list[kDecodeKeys];
        float dots[kDecodeKeys * kDecodeRows];
        list_keys(call.k, rows.sequence, rows.kv_head, {key, key + kDecodeKeys}, list);
        make_readable<Type>(call.k, list, kDecodeKeys, copies_);
        dots_of(queries_, list, call.k.width, dots, idle);
        for (int i = 0; i < kDecodeKeys; ++i) {
          float* line = panel.row(key - keys.begin + i);
          store_line(line, Line{});
          __builtin_memcpy(line, dots + i64{i} * slots, slots * sizeof(float));
        }
      }
    });
  }

 private:
  float* queries_;
  Matrix copies_;
};

}  // namespace foveate::cpu::FOVEATE_TARGET
