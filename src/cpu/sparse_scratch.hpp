// One thread's matrices in the sparse passes: a tile of one query's heads, and a block of its keys.
#pragma once

#include <array>
#include <cmath>
#include <cstddef>
#include <limits>

#include "cpu/scalars.hpp"
#include "cpu/sparse_products.hpp"
#include "problem/sparse_problem.hpp"

namespace foveate::cpu {

constexpr int kTileHeads = 64;
constexpr int kBlockKeys = 64;
constexpr float kMinusInfinity = -std::numeric_limits<float>::infinity();

// Some of the heads of one group, for one query.
struct HeadTile {
  int batch;
  int row;
  rules::Query query;
  int group;
  Range heads;
};

// Calls visit(tile) for all the heads of a group.
template <class Visit>
void each_head_tile(const rules::SparseOperands& operands, int batch, int row, int group,
                    Visit visit) {
  const rules::Query query = operands.queries.at(batch, row);
  const int end = (group + 1) * operands.members();
  for (int first = group * operands.members(); first < end; first += kTileHeads) {
    visit(HeadTile{batch, row, query, group, {first, lesser(first + kTileHeads, end)}});
  }
}

// Counts through every query's groups or lists, of which each has `count`.
struct QueryPart {
  QueryPart(const rules::SparseOperands& operands, i64 index, int count)
      : batch(static_cast<int>(index / count / operands.rows_q())),
        row(static_cast<int>(index / count % operands.rows_q())),
        part(static_cast<int>(index % count)) {}

  int batch;
  int row;
  int part;
};

// Writes the `count` numbers of a row, each times `factor`.
template <class Number>
void store_row(const rules::View& view, char* row, const Number* numbers, int count,
               Number factor) {
  for (int i = 0; i < count; ++i) {
    store_number(view.format, row + i * view.column_bytes(),
                 static_cast<float>(numbers[i] * factor));
  }
}

// One head's softmax, as its blocks go by.
struct RunningSoftmax {
  float top = kMinusInfinity;
  double sum = 0;

  // Turns logits into weights, and returns the factor for the earlier ones.
  float absorb(float* logits, int count);
};

// What the passes after forward need to know of one head of one query.
struct HeadSummary {
  float top;      // finite
  float inverse;  // of the sum of the weights against the top; 0 without a key or a sink
  float sink_weight;
  float delta;  // dO . O, less the LSE's gradient
};

class SparseScratch {
 public:
  static std::size_t floats_for(const SparseProblem& problem);
  SparseScratch(const SparseProblem& posed, const SparseProducts& chosen, float* memory);

  // Of q, and in attention's backward pass of dout.
  void load_heads(const HeadTile& tile);
  // Of the first `count` of `keys`.
  void load_keys(const rules::Query& query, int group);

  // Calls visit() with each block of the list's keys for which wanted(key) holds.
  template <class Wanted, class Visit>
  void each_block(const HeadTile& tile, Wanted wanted, Visit visit) {
    const rules::KeyList list =
        operands.lists.at(tile.batch, tile.row, operands.list_of(tile.group));
    const auto flush = [&] {
      load_keys(tile.query, tile.group);
      visit();
      count = 0;
    };
    count = 0;
    for (int place = 0; place < operands.lists.keep && tile.query.keys > 0; ++place) {
      const Range named = list.named(place, tile.query.keys);
      for (int key = named.begin; key < named.end; ++key) {
        if (!wanted(key)) continue;
        keys[count] = key;
        places[count] = place;
        if (++count == kBlockKeys) flush();
      }
    }
    if (count > 0) flush();
  }

  template <class Visit>
  void each_block(const HeadTile& tile, Visit visit) {
    each_block(tile, [](int /*key*/) { return true; }, visit);
  }

  // These fill `scores`. The second also leaves each logit's derivative in `slopes`.
  void find_dots(int heads) const;
  void find_logits(const HeadTile& tile) const;
  // Also takes the logits to weights.
  void find_weights(const HeadTile& tile, const HeadSummary* summaries) const;
  // Fills `ds`.
  void find_dp(int heads) const;

  // Goes over the whole list, with the tile's heads loaded. Only backward gets a delta.
  void summarize(const HeadTile& tile, HeadSummary* summaries);

  const SparseProblem& problem;
  const rules::SparseOperands& operands;
  const SparseProducts& products;
  const int head_width;  // the two dims, padded
  const int value_width;

  // A row for each head.
  FloatRows q{};
  FloatRows dout{};
  FloatRows scores{};
  FloatRows slopes{};
  FloatRows ds{};
  // A row for each of the block's keys.
  FloatRows k{};
  FloatRows v{};
  // Either, with room for both widths.
  FloatRows sums{};

  int count = 0;
  std::array<int, kBlockKeys> keys{};
  std::array<int, kBlockKeys> places{};  // of their entries in the list
};

}  // namespace foveate::cpu
