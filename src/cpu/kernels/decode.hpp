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
        lanes_(scratch.take<LaneRules>(tiling.decode_heads)),
        softmax_(scratch.take<Softmax>(tiling.decode_heads)),
        scores_(scratch.take(i64{kDecodeKeys} * kDecodeRows)),
        copies_(scratch.matrix(kDecodeKeys, padded(greater(tiling.head_dim, tiling.value_dim)))),
        rules_(scratch) {}

  void run(const Call& call, const ForwardTask& task) const {
    const DecodeProducts products = decode_products(call.k.dtype, task.rows.count);
    for (int head = 0; head < task.kv_heads; ++head) start_head(call, task, products, head);

    const i64 bytes = task.kv_heads * lesser(dense_bytes(call.k), dense_bytes(call.v));
    const Range keys = rounded_out(task.keys, kDecodeKeys);
    const std::byte* lists[2][2 * kDecodeKeys];
    list_tile(call, task, keys.begin, lists[0]);
    for (int key = keys.begin, turn = 0; key < keys.end; key += kDecodeKeys, turn = 1 - turn) {
      const Range tile{key, key + kDecodeKeys};
      const RowList next = lists[1 - turn];
      list_tile(call, task, tile.end, next);
      DecodeCursor ahead;
      if (bytes > 0 && tile.end + kDecodeKeys <= task.keys.end) ahead = {next, bytes};
      for (int head = 0; head < task.kv_heads; ++head) {
        attend(call, products, head, tile, lists[turn], ahead);
      }
    }

    for (int head = 0; head < task.kv_heads; ++head) finish_head(call, task, products, head);
  }

 private:
  void start_head(const Call& call, const ForwardTask& task, const DecodeProducts& products,
                  int head) const {
    QueryRows rows = task.rows;
    rows.kv_head += head;
    products.pack_queries(call, rows, copies_.data, queries_.row(head));
    fill(weighted_.row(i64{head} * products.slots), products.slots * weighted_.stride, 0);
    lanes_[head].describe(call, rows, 0, products.slots);
    softmax_[head].reset();
  }

  // The keys and then the values of the task's first head.
  static void list_tile(const Call& call, const ForwardTask& task, int key, RowList list) {
    const Range tile{key, key + kDecodeKeys};
    list_keys(call, call.k, task.rows, task.keys, tile, list);
    list_keys(call, call.v, task.rows, task.keys, tile, list + kDecodeKeys);
  }

  void attend(const Call& call, const DecodeProducts& products, int head, Range tile, RowList list,
              DecodeCursor& ahead) const {
    if (lanes_[head].seen(call, tile).empty()) return;
    const std::byte* rows[kDecodeKeys];
    products.find(call.k, list, head, rows, copies_);
    products.dots(queries_.row(head), rows, call.k.width, scores_, ahead);
    with_decode_rows(products.slots,
                     [&](auto slots) { weigh<decltype(slots)::value>(call, head, tile); });
    products.find(call.v, list + kDecodeKeys, head, rows, copies_);
    products.values(scores_, rows, call.v.width, softmax_[head].rescale,
                    weighted_.from(i64{head} * products.slots, 0), ahead);
  }

  template <int kRows>
  [[gnu::noinline]] void weigh(const Call& call, int head, Range tile) const {
    softmax_[head].step<kRows>(rules_.start(call, lanes_[head], tile, scores_), tile, scores_,
                               [to = scores_](int line, Line first, Line second) {
                                 store_line(to + i64{line} * kPanel, first);
                                 store_line(to + i64{line + 1} * kPanel, second);
                               });
  }

  void finish_head(const Call& call, const ForwardTask& task, const DecodeProducts& products,
                   int head) const {
    const Softmax& softmax = softmax_[head];
    for (int row = 0; row < task.rows.count; ++row) {
      float sum = 0;
      for (int lane = row; lane < kPanel; lane += products.slots) sum += softmax.sum[lane];
      products.unshuffle(weighted_.row(i64{head} * products.slots + row), call.v.width,
                         copies_.data);
      finish_row(call, task, head, row, {softmax.largest[row], sum, copies_.data});
    }
  }

  Matrix queries_;  // a row for each head
  Matrix weighted_;
  LaneRules* lanes_;
  Softmax* softmax_;
  float* scores_;
  Matrix copies_;
  ScoreRules rules_;
};

inline void decode(const Call& call, const ForwardTask& task, std::byte* memory) {
  Scratch scratch(memory);
  DecodeTile(scratch, call.tiling).run(call, task);
}

// Decode's dot products laid out as a panel, for backward and the weights: with large scores, a
// weight is right only if it rounds each logit as forward did.
class DecodedScores {
 public:
  DecodedScores(Scratch& scratch, const Tiling& tiling)
      : queries_(scratch.take(i64{kDecodeRows} * padded(tiling.head_dim))),
        copies_(scratch.matrix(kDecodeKeys, padded(tiling.head_dim))) {}

  // Fills whole tiles of kDecodeKeys lines.
  void compute(const Call& call, const QueryRows& rows, Range keys, Matrix panel) const {
    const DecodeProducts products = decode_products(call.k.dtype, rows.count);
    products.pack_queries(call, rows, copies_.data, queries_);
    DecodeCursor idle;
    for (int key = keys.begin; key < keys.end; key += kDecodeKeys) {
      const std::byte* list[kDecodeKeys];
      float dots[kDecodeKeys * kDecodeRows];
      list_keys(call, call.k, rows, {0, rows.sequence.k.length}, {key, key + kDecodeKeys}, list);
      products.find(call.k, list, 0, list, copies_);
      products.dots(queries_, list, call.k.width, dots, idle);
      for (int i = 0; i < kDecodeKeys; ++i) {
        float* line = panel.row(key - keys.begin + i);
        store_line(line, Line{});
        __builtin_memcpy(line, dots + i64{i} * products.slots, products.slots * sizeof(float));
      }
    }
  }

 private:
  float* queries_;
  Matrix copies_;
};

}  // namespace foveate::cpu::FOVEATE_TARGET
