// The one place where dot products become logits and are masked, for every kernel.
//
// The scale and the band are applied inside the kernel's own loop. Any other rule takes a pass over
// the tile before that, so a plain call pays nothing for it.
#pragma once

#include "cpu/kernels/dropout.hpp"
#include "cpu/kernels/lanes.hpp"
#include "cpu/kernels/score_rules.hpp"
#include "cpu/kernels/scratch.hpp"

namespace foveate::cpu::FOVEATE_TARGET {

// What is left to do to a tile of scores. In each function, `key` is the first key of the line.
class Logits {
 public:
  [[gnu::flatten]] Logits(const LaneRules& lanes, Range keys, float scale,
                          const ScoreBits* survivors)
      : scale_(scale),
        lanes_(&lanes),
        survivors_(survivors),
        partial_(lanes.reach.cover(keys) != rules::Cover::kFull) {}

  // Hidden keys give -inf.
  FOVEATE_INLINE Line operator()(Line scores, int key) const {
    return {of_vector(scores.low, key, 0), of_vector(scores.high, key, kLanes)};
  }

  bool drops() const { return survivors_ != nullptr; }

  // Needs drops().
  FOVEATE_INLINE Line kept_or(Line kept, Line dropped, int key) const {
    return {survivors_->select(key, 0, kept.low, dropped.low),
            survivors_->select(key, kLanes, kept.high, dropped.high)};
  }

 private:
  [[gnu::flatten]] FOVEATE_INLINE Floats of_vector(Floats scores, int key, int lane) const {
    const Floats logits = scores * scale_;
    if (!partial_) [[likely]] {
      return logits;
    }
    const Ints visible =
        (load<Ints>(lanes_->begin + lane) <= key) & (load<Ints>(lanes_->end + lane) > key);
    return visible ? logits : splat(-kInfinity);
  }

  float scale_;
  const LaneRules* lanes_;
  const ScoreBits* survivors_;
  bool partial_;
};

class TileRules {
 public:
  explicit TileRules(Scratch& scratch)
      : bias_rows_(scratch.matrix(kPanel, kMostKeys)),
        bias_(scratch.panel(kMostKeys)),
        derivatives_(scratch.panel(kMostKeys)),
        mask_(scratch.take<ScoreBits>(1)),
        survivors_(scratch.take<ScoreBits>(1)) {}

  // Starts on a tile of dot products, which it may overwrite.
  FOVEATE_INLINE Logits start(const Call& call, const LaneRules& lanes, Range keys,
                              float* tile) const {
    if (call.plain) [[likely]] {
      return {lanes, keys, lanes.scale, nullptr};
    }
    return start_with_rules(call, lanes, keys, tile);
  }

  // If the rules have one: their derivative at each score of the latest tile.
  Matrix derivatives() const { return derivatives_; }

 private:
  [[gnu::noinline, gnu::flatten]] Logits start_with_rules(const Call& call, const LaneRules& lanes,
                                                          Range keys, float* tile) const {
    const bool masked =
        call.mask.data != nullptr && lanes.cover(call.mask, keys) != rules::Cover::kFull;
    const bool biased = call.bias.tensor.data != nullptr;
    const bool adjusted = masked || biased || call.rules.count > 0 || call.graph != nullptr;
    if (call.graph != nullptr) {
      apply_graph(call, lanes.for_graph(keys), tile, derivatives_.data);
    } else {
      apply_rules(call, lanes, keys, tile, derivatives_.data);
    }
    if (masked) read_mask(call.mask, lanes, keys);
    if (biased) read_bias(call.bias, lanes, keys);
    if (masked || biased) add_and_hide(call, lanes, keys, masked, tile);
    if (call.dropout.active()) find_survivors(call.dropout, lanes, keys, *survivors_);
    return {lanes, keys, adjusted ? 1 : lanes.scale, call.dropout.active() ? survivors_ : nullptr};
  }

  void read_mask(const rules::MaskSummary& mask, const LaneRules& lanes, Range keys) const {
    static_assert(kMostKeys == rules::MaskSummary::kRun);
    u32 words[kMostKeys / ScoreBits::kWord][kPanel] = {};
    for (int row = 0; row < lanes.count; ++row) {
      const Query query = lanes.queries[row];
      const u32* run = mask.run(mask.plane_of(lanes.sequence, query.head), Side::kQuery,
                                query.position, keys.begin);
      for (auto& word : words) word[row] = *run++;
    }
    keys = rounded_out(keys, ScoreBits::kWord);
    for (int key = keys.begin; key < keys.end; key += ScoreBits::kWord) {
      mask_->set(lanes, key, words[key % kMostKeys / ScoreBits::kWord]);
    }
  }

  // Leaves anything at keys past the sequence's end, which the band hides.
  void read_bias(const ScoreTensor& bias, const LaneRules& lanes, Range keys) const {
    const Tensor part = bias.part(lesser(keys.end, lanes.keys_in_sequence) - keys.begin);
    for (int row = 0; row < lanes.rows; ++row) {
      read_row(part, bias.at(lanes.sequence, lanes.queries[row], keys.begin), bias_rows_.row(row));
    }
    if (lanes.rows == kPanel) {
      return transpose(bias_rows_, kPanel, round_up(keys.size(), kLanes), bias_);
    }
    float* to = bias_.data;
    for (int key = 0; key < keys.size(); ++key) {
      for (int row = 0; row < lanes.rows; ++row) *to++ = bias_rows_.row(row)[key];
    }
  }

  void add_and_hide(const Call& call, const LaneRules& lanes, Range keys, bool masked,
                    float* tile) const {
    const float scale = call.rules.count > 0 ? 1 : lanes.scale;
    const float* bias = call.bias.tensor.data == nullptr ? nullptr : bias_.data;
    const float lowest = rules::lowest(element_of(call.bias.tensor.dtype));
    const ScoreBits* mask = masked ? mask_ : nullptr;
    float* derivatives = call.has_derivative ? derivatives_.data : nullptr;
    const Floats hidden = splat(-kInfinity);
    each_vector(lanes, keys, [&](int key, int lane, int at) {
      Floats logit = load(tile + at) * scale;
      if (bias != nullptr) {
        const Floats added = load(bias + at);
        logit = added <= lowest ? hidden : logit + added;
      }
      if (mask != nullptr) logit = mask->select(key, lane, logit, hidden);
      store(tile + at, logit);
      if (derivatives != nullptr) {
        store(derivatives + at, logit == hidden ? Floats{} : load(derivatives + at));
      }
    });
  }

  Matrix bias_rows_;
  Matrix bias_;
  Matrix derivatives_;
  ScoreBits* mask_;
  ScoreBits* survivors_;
};

}  // namespace foveate::cpu::FOVEATE_TARGET
