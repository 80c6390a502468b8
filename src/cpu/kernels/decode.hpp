// Forward for a sequence with only a few query rows for each KV head.
//
// Memory sets the pace. Where KV heads are adjacent, a task takes several through each tile
// together.
#pragma once

#include "cpu/kernels/decode_products.hpp"
#include "cpu/kernels/softmax.hpp"

namespace foveate::cpu::FOVEATE_TARGET {

// Long, as each stream takes a while to get up to speed.
constexpr int kDecodeTileKeys = 4 * kMostKeys;

class DecodeTile {
 public:
  DecodeTile(Scratch& scratch, const Tiling& tiling, int padded_rows)
      : DecodeTile(scratch, tiling, padded_rows, tiling.decode_heads_with(padded_rows)) {}

  void run(const Call& call, const ForwardTask& task, const DecodeProducts& products) const {
    for (int head = 0; head < task.kv_heads; ++head) start_head(call, task, products, head);

    for (Range tile{0, task.keys.begin}; tile.end < task.keys.end;) {
      tile = first_tile(call, {tile.end, task.keys.end});
      // The keys' range sets the order of the sums, so only heads that see the same go together.
      for (Range heads{0, 0}; heads.end < task.kv_heads;) {
        heads = {heads.end, heads.end + 1};
        const Range seen = lanes_[heads.begin].seen(call, tile);
        if (seen.empty()) continue;
        for (; heads.end < task.kv_heads; ++heads.end) {
          const Range other = lanes_[heads.end].seen(call, tile);
          if (other.begin != seen.begin || other.end != seen.end) break;
        }
        attend(call, task, products, heads, rounded_out(seen, kDecodeKeys));
      }
    }

    for (int head = 0; head < task.kv_heads; ++head) finish_head(call, task, products, head);
  }

 private:
  // The heads' buffers lie close together, so that they spread evenly over the first-level cache.
  DecodeTile(Scratch& scratch, const Tiling& tiling, i64 padded_rows, int heads)
      : queries_(scratch.matrix(heads, padded_rows * padded(tiling.head_dim))),
        weighted_(scratch.matrix(heads, padded_rows * padded(tiling.value_dim))),
        added_(scratch.matrix(heads, padded_rows * padded(tiling.value_dim))),
        scores_(scratch.matrix(heads, padded_rows * kDecodeTileKeys)),
        lanes_(scratch.take<LaneRules>(heads)),
        softmax_(scratch.take<Softmax>(heads)),
        copies_(scratch.matrix(kStreams, padded(greater(tiling.head_dim, tiling.value_dim)))),
        list_(scratch.take<const std::byte*>(i64{3} * kDecodeTileKeys)),
        rules_(scratch) {}

  // Only a tile's ends can be skipped, so under a mask it is short. A unit that isn't whole is
  // slower to read, so it is a tile of its own.
  static Range first_tile(const Call& call, Range keys) {
    const bool masked = call.mask.data != nullptr || call.graph != nullptr;
    const int length = masked ? kMostKeys : kDecodeTileKeys;
    const int whole_end = keys.end / kDecodeKeys * kDecodeKeys;
    if (keys.begin % kDecodeKeys != 0 || keys.begin == whole_end) {
      return {keys.begin, lesser(keys.end, round_up(keys.begin + 1, kDecodeKeys))};
    }
    return {keys.begin, lesser(whole_end, round_up(keys.begin + 1, length))};
  }

  void start_head(const Call& call, const ForwardTask& task, const DecodeProducts& products,
                  int head) const {
    QueryRows rows = task.rows;
    rows.kv_head += head;
    products.pack_queries(call, rows, copies_.data, queries_.row(head));
    fill(weighted_.row(head), i64{products.padded_rows} * padded(call.v.width), 0);
    fill(added_.row(head), i64{products.padded_rows} * padded(call.v.width), 0);
    lanes_[head].describe(call, rows, 0, products.padded_rows);
    softmax_[head].reset();
  }

  void attend(const Call& call, const ForwardTask& task, const DecodeProducts& products,
              Range heads, Range keys) const {
    QueryRows rows = task.rows;
    rows.kv_head += heads.begin;
    const int count = keys.size();
    const Range next = keys.end + count <= task.keys.end ? Range{keys.end, keys.end + count} : keys;
    list_keys(call, call.k, rows, task.keys, keys, list_);
    list_keys(call, call.v, rows, task.keys, keys, list_ + count);
    list_keys(call, call.k, rows, task.keys, next, list_ + i64{2} * count);

    const Matrix scores = scores_.from(heads.begin, 0);
    products.dots(queries_.from(heads.begin, 0), {&call.k, list_, count, heads.size(), copies_},
                  scores);
    with_decode_rows(products.padded_rows, [&](auto padded_rows) {
      for (int head = heads.begin; head < heads.end; ++head) {
        weigh<decltype(padded_rows)::value>(call, head, keys);
      }
    });
    products.values(scores, {&call.v, list_ + count, count, heads.size(), copies_},
                    added_.from(heads.begin, 0));
    for (int head = heads.begin; head < heads.end; ++head) join(call, products.padded_rows, head);
  }

  // The rules take kMostKeys at a time, so the earlier pieces' weights have to be rescaled too.
  template <int kRows>
  [[gnu::noinline]] void weigh(const Call& call, int head, Range keys) const {
    Softmax& softmax = softmax_[head];
    const auto scores_of = [&](int key) {
      return scores_.row(head) + i64{key - keys.begin} * kRows;
    };
    const Range whole = rounded_out(keys, kMostKeys);
    Line rescales[kDecodeTileKeys / kMostKeys];
    int pieces = 0;
    for (int key = whole.begin; key < whole.end; key += kMostKeys) {
      const Range piece = keys.meet({key, key + kMostKeys});
      float* scores = scores_of(piece.begin);
      softmax.step<kRows>(rules_.start(call, lanes_[head], piece, scores), piece, scores,
                          [scores](int line, Line first, Line second) {
                            store_line(scores + i64{line} * kPanel, first);
                            store_line(scores + i64{line + 1} * kPanel, second);
                          });
      rescales[pieces++] = load_line(softmax.rescale);
    }
    Line factor = rescales[--pieces];
    while (pieces > 0) {
      const int key = whole.begin + --pieces * kMostKeys;
      const float* end = scores_of(key + kMostKeys);
      for (float* at = scores_of(greater(key, keys.begin)); at < end; at += kPanel) {
        store_line(at, load_line(at) * factor);
      }
      factor = factor * rescales[pieces];
    }
    store_line(softmax.rescale, factor);
  }

  // Each tile's sums start from 0, so a long sum is a sum of short ones.
  void join(const Call& call, int padded_rows, int head) const {
    float* weighted = weighted_.row(head);
    float* added = added_.row(head);
    const i64 end = i64{padded_rows} * padded(call.v.width);
    for (i64 row = 0; row < padded_rows; ++row) {
      const Floats factor = splat(softmax_[head].rescale[row]);
      for (i64 at = row * kPanel; at < end; at += i64{padded_rows} * kPanel) {
        const Line earlier = load_line(weighted + at);
        const Line line = load_line(added + at);
        store_line(weighted + at, {multiply_add(earlier.low, factor, line.low),
                                   multiply_add(earlier.high, factor, line.high)});
        store_line(added + at, Line{});
      }
    }
  }

  void finish_head(const Call& call, const ForwardTask& task, const DecodeProducts& products,
                   int head) const {
    const Softmax& softmax = softmax_[head];
    for (int row = 0; row < task.rows.count; ++row) {
      float sum = 0;
      for (int lane = row; lane < kPanel; lane += products.padded_rows) sum += softmax.sum[lane];
      products.unshuffle(weighted_.row(head) + i64{row} * kPanel,
                         i64{products.padded_rows} * kPanel, call.v.width, copies_.data);
      finish_row(call, task, head, row, {softmax.largest[row], sum, copies_.data});
    }
  }

  // These four have a row for each head.
  Matrix queries_;
  Matrix weighted_;
  Matrix added_;
  Matrix scores_;
  LaneRules* lanes_;
  Softmax* softmax_;
  Matrix copies_;
  RowList list_;
  TileRules rules_;
};

inline void decode(const Call& call, const ForwardTask& task, std::byte* memory) {
  Scratch scratch(memory);
  const DecodeProducts products = decode_products(call.k.dtype, task.rows.count);
  DecodeTile(scratch, call.tiling, products.padded_rows).run(call, task, products);
}

// Decode's dot products laid out as a panel, for backward and the weights: with large scores, a
// weight is right only if it rounds each logit as forward did.
class DecodedScores {
 public:
  DecodedScores(Scratch& scratch, const Tiling& tiling)
      : queries_(scratch.take(i64{kDecodeRows} * padded(tiling.head_dim))),
        copies_(scratch.matrix(kStreams, padded(tiling.head_dim))) {}

  // Fills whole tiles of kDecodeKeys lines.
  void compute(const Call& call, const QueryRows& rows, Range keys, Matrix panel) const {
    const DecodeProducts products = decode_products(call.k.dtype, rows.count);
    products.pack_queries(call, rows, copies_.data, queries_);
    for (int key = keys.begin; key < keys.end; key += kDecodeKeys) {
      const std::byte* list[2 * kDecodeKeys];
      float dots[kDecodeKeys * kDecodeRows];
      list_keys(call, call.k, rows, {0, rows.sequence.k.length}, {key, key + kDecodeKeys}, list);
      __builtin_memcpy(list + kDecodeKeys, list, sizeof list / 2);
      products.dots({queries_, 0}, {&call.k, list, kDecodeKeys, 1, copies_}, {dots, 0});
      for (int i = 0; i < kDecodeKeys; ++i) {
        float* line = panel.row(key - keys.begin + i);
        store_line(line, Line{});
        __builtin_memcpy(line, dots + i64{i} * products.padded_rows,
                         products.padded_rows * sizeof(float));
      }
    }
  }

 private:
  float* queries_;
  Matrix copies_;
};

}  // namespace foveate::cpu::FOVEATE_TARGET
