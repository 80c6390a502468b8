// What the rules say about the queries in the lanes of a line.
//
// A tile of scores is stored key by key, with the same number of queries for each. In a panel a
// line is one key; decode has fewer rows, and several keys in a line. Either way, a lane keeps its
// query from one line to the next.
#pragma once

#include "cpu/graph_tiles.hpp"
#include "cpu/kernels/rows.hpp"

namespace foveate::cpu::FOVEATE_TARGET {

// No kernel's tile of keys holds a multiple of this, except as its first key.
constexpr int kMostKeys = 128;

// The smallest range of whole units that holds `range`.
FOVEATE_INLINE Range rounded_out(Range range, int unit) {
  return {range.begin / unit * unit, round_up(range.end, unit)};
}

struct LaneRules {
  // For each lane. Keys count from the line's first.
  int begin[kPanel];
  int end[kPanel];
  int distance[kPanel];                      // to key 0
  float numbers[rules::kMostRules][kPanel];  // RowValues::number

  Query queries[kPanel];
  int rows;   // in a line; a power of two
  int count;  // of those, the ones that exist
  int sequence;
  int queries_in_sequence;
  int keys_in_sequence;
  Range positions;
  Range heads;
  rules::Reach reach;
  float scale;  // with the factors of FP8 queries and keys

  // The lanes take `rows_in_line` of the rows, from `first` on, over and over.
  [[gnu::noinline, gnu::flatten]] void describe(const Call& call, const QueryRows& tile, int first,
                                                int rows_in_line) {
    const rules::Visibility visibility{call.band, tile.sequence.q.length, tile.sequence.k.length};
    rows = rows_in_line;
    count = lesser(rows, tile.count - first);
    for (int row = 0; row < rows; ++row) {
      const Query query = queries[row] = query_at(call, tile, first + lesser(row, count - 1));
      const Range keys = row < count ? visibility.partners(Side::kQuery, query.position) : Range{};
      for (int lane = row, key = 0; lane < kPanel; lane += rows, ++key) {
        begin[lane] = keys.begin - key;
        end[lane] = keys.end - key;
        distance[lane] = visibility.distance(query.position, key);
      }
    }
    sequence = tile.sequence.index;
    queries_in_sequence = tile.sequence.q.length;
    keys_in_sequence = tile.sequence.k.length;
    for (int index = 0; index < call.rules.count; ++index) {
      for (int lane = 0; lane < kPanel; ++lane) {
        float* number = &numbers[index][lane];
        *number = lane < rows ? row_values(call.rules.of[index], lane).number : number[-rows];
      }
    }
    positions = {queries[0].position, queries[count - 1].position + 1};
    heads = {tile.kv_head * call.group, (tile.kv_head + 1) * call.group};
    reach = visibility.reach(Side::kQuery, positions);
    scale = call.scale * (entry_of(call.q_scale, tile, heads.begin, 1) *
                          entry_of(call.k_scale, tile, heads.begin, 1));
  }

  FOVEATE_INLINE rules::RowIndex row_index(int row) const {
    return {sequence,
            queries[row].head,
            Side::kQuery,
            queries[row].position,
            queries_in_sequence,
            keys_in_sequence};
  }

  // A row that sees nothing may be of a sequence for which nothing is given.
  FOVEATE_INLINE rules::RowValues<float> row_values(const BoundRule& rule, int row) const {
    if (end[row] <= begin[row]) return {0, nullptr};
    return rule.spec->enter(rule.capture, row_index(row));
  }

  // The part of a tile outside which the band and a mask hide everything.
  FOVEATE_INLINE Range seen(const Call& call, Range tile) const {
    const Range keys{greater(reach.any.begin, tile.begin), lesser(reach.any.end, tile.end)};
    if (call.graph != nullptr) return listed_keys(call, for_graph(keys));
    return call.mask.data == nullptr ? keys : without_empty_blocks(call.mask, keys);
  }

  FOVEATE_INLINE GraphTile for_graph(Range keys) const {
    return {sequence, rows, queries, begin, end, heads, positions, keys};
  }

  // Errs towards kPartial.
  [[gnu::noinline, gnu::flatten]] rules::Cover cover(const rules::MaskSummary& mask,
                                                     Range keys) const {
    keys.end = lesser(keys.end, keys_in_sequence);
    const i64 first = mask.plane_of(sequence, heads.begin);
    const rules::Cover of_first = mask.cover(first, positions, keys);
    for (i64 plane = mask.plane_of(sequence, heads.end - 1); plane > first; --plane) {
      if (mask.cover(plane, positions, keys) != of_first) return rules::Cover::kPartial;
    }
    return of_first;
  }

 private:
  [[gnu::noinline, gnu::flatten]] Range without_empty_blocks(const rules::MaskSummary& mask,
                                                             Range keys) const {
    constexpr int kBlock = rules::MaskSummary::kBlock;
    const auto hidden = [&](int key) {
      return cover(mask, {key, key + 1}) == rules::Cover::kEmpty;
    };
    while (!keys.empty() && hidden(keys.begin)) keys.begin = round_up(keys.begin + 1, kBlock);
    while (!keys.empty() && hidden(keys.end - 1)) keys.end = (keys.end - 1) / kBlock * kBlock;
    return keys;
  }
};

// A bit for each score of a tile.
class ScoreBits {
 public:
  static constexpr int kWord = 32;

  // Bit i of words[row] is for that row and key i of the word that holds `key`.
  void set(const LaneRules& lanes, int key, const u32* words) {
    u32* to = words_[key % kMostKeys / kWord];
    for (int lane = 0, shift = 0; lane < kPanel; ++shift) {
      for (int row = 0; row < lanes.rows; ++row) to[lane++] = words[row] >> shift;
    }
  }

  // `key` is the first key of the line, and `lane` the first lane of the vector.
  FOVEATE_INLINE Floats select(int key, int lane, Floats if_set, Floats if_clear) const {
    const auto at = static_cast<u32>(key);
    const Bits word = load<Bits>(words_[at % kMostKeys / kWord] + lane);
    return (word & 1U << at % kWord) == 0 ? if_clear : if_set;
  }

 private:
  u32 words_[kMostKeys / kWord][kPanel];
};

}  // namespace foveate::cpu::FOVEATE_TARGET
