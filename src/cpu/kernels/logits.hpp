// The one place where dot products become logits and are masked, for forward, decode and backward.
//
// A tile of scores is stored key by key, with kRows queries for each. With kRows == kPanel a line
// is one key; decode has fewer rows, and several keys in a line. Either way, a lane keeps its query
// from one line to the next.
#pragma once

#include "cpu/kernels/rows.hpp"

namespace foveate::cpu::FOVEATE_TARGET {

// What the queries in the lanes of a line see.
struct LaneRules {
  int begin[kPanel];
  int end[kPanel];
  rules::Reach reach;
  rules::Scores scores;  // with an FP8 key's factor in the scale

  // The lanes take `rows_in_line` of the rows, from `first` on, over and over.
  [[gnu::flatten]] void describe(const Call& call, const QueryRows& rows, int first,
                                 int rows_in_line) {
    const rules::Visibility visibility{call.band, rows.sequence.q.length, rows.sequence.k.length};
    const int count = lesser(rows_in_line, rows.count - first);
    for (int lane = 0; lane < kPanel; ++lane) {
      const int index = lane % rows_in_line;
      Range keys{0, 0};
      if (index < count) {
        keys = visibility.partners(Side::kQuery, query_at(call, rows, first + index).position);
      }
      // Relative to the line's first key.
      begin[lane] = keys.begin - lane / rows_in_line;
      end[lane] = keys.end - lane / rows_in_line;
    }
    scores = call.scores;
    scores.scale *= entry_of(call.k_scale, rows, rows.kv_head * call.group, 1);
    reach = visibility.reach(Side::kQuery, {query_at(call, rows, first).position,
                                            query_at(call, rows, first + count - 1).position + 1});
  }
};

class Logits {
 public:
  [[gnu::flatten]] Logits(const LaneRules& lanes, Range keys)
      : scores_(lanes.scores),
        lanes_(&lanes),
        partial_(lanes.reach.cover(keys) != rules::Cover::kFull) {}

  // `key` is the first key of the line. Hidden keys give -inf.
  FOVEATE_INLINE Line operator()(Line dots, int key) const {
    return {of_vector(dots.low, key, 0), of_vector(dots.high, key, kLanes)};
  }

  // From the gradient of a logit to that of its dot product.
  FOVEATE_INLINE Floats chain(Floats gradient) const { return gradient * scores_.scale; }

 private:
  [[gnu::flatten]] FOVEATE_INLINE Floats of_vector(Floats dots, int key, int lane) const {
    const Floats logits = scores_.logit(dots);
    if (!partial_) [[likely]] {
      return logits;
    }
    const Ints visible =
        (load<Ints>(lanes_->begin + lane) <= key) & (load<Ints>(lanes_->end + lane) > key);
    return visible ? logits : splat(-kInfinity);
  }

  rules::Scores scores_;
  const LaneRules* lanes_;
  bool partial_;
};

// The smallest range of whole units that holds `range`.
FOVEATE_INLINE Range rounded_out(Range range, int unit) {
  return {range.begin / unit * unit, round_up(range.end, unit)};
}

}  // namespace foveate::cpu::FOVEATE_TARGET
