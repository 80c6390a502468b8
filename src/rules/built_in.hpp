// The library's own rules for single scores.
#pragma once

#include "base/element.hpp"
#include "rules/key_shard.hpp"
#include "rules/score_rule.hpp"
#include "rules/scores.hpp"

namespace foveate::rules {

// Captures the cap as `outer`, and its reciprocal as `inner`.
struct Softcap : ScoreRule {
  static constexpr RuleTraits kTraits{.derivative = true, .scaled = true};

  template <class Math, class Value>
  FOVEATE_SHARED static Dual<Value> apply(Value score, const Site<Value>&) {
    const Value tangent = Math::tanh(score);
    return {tangent, 1.0F - tangent * tangent};
  }
};

// Captures each head's slope.
struct Alibi : ScoreRule {
  FOVEATE_SHARED static RowValues<float> enter(const Capture& slopes, const RowIndex& row) {
    return {*slopes.tensor.at<float>(row.sequence, row.head)};
  }

  template <class Math, class Value>
  FOVEATE_SHARED static Dual<Value> apply(Value score, const Site<Value>& at) {
    return {Math::fma(-at.values.number, Math::abs(at.distance), score), Value{}};
  }
};

// Causality over a KeyShard, in place of the band's. A row's number is the least distance that it
// sees. A sequence with a key past its total length gets NaN, as it might hide more than the tail.
struct CausalShard : ScoreRule {
  static constexpr RuleTraits kTraits{.tail = true};
  static constexpr float kFaulty = 0x1p40F;  // beyond any distance

  // The shard travels in two strides that a vector of lengths doesn't use.
  FOVEATE_SHARED static constexpr Capture capture(void* totals, i64 step, KeyShard shard) {
    return {{totals, step, 0, shard.offset, shard.stride}};
  }

  FOVEATE_SHARED static RowValues<float> enter(const Capture& capture, const RowIndex& row) {
    const BroadcastView& totals = capture.tensor;
    const KeyShard shard{static_cast<int>(totals.key_stride),
                         static_cast<int>(totals.query_stride)};
    const int total = *totals.at<int>(row.sequence, 0);
    if (!shard.lies_within(row.len_k, total)) return {kFaulty};
    const int later = row.len_q - 1 - row.position;
    return {static_cast<float>(shard.keys_after(later, row.len_k, total) - later)};
  }

  template <class Math, class Value>
  FOVEATE_SHARED static Dual<Value> apply(Value score, const Site<Value>& at) {
    const Value hidden = (at.values.number - kFaulty) * Math::infinity();  // -inf, or NaN
    return {at.distance < at.values.number ? hidden : score, Value{}};
  }
};

// The rules that the CPU applies to whole vectors. Any other takes a call for each score.
using VectorizedRules = Chain<Softcap, Alibi, CausalShard>;

// For a tensor with a T for each score, which a GPU reads in place.
template <class T>
struct ReadsScores : ScoreRule {
  static constexpr RuleTraits kTraits{.guarded = true};

  FOVEATE_SHARED static RowValues<float> enter(const Capture& capture, const RowIndex& row) {
    const BroadcastView& tensor = capture.tensor;
    return {0, tensor.at<T>(row.sequence, row.head) + row.position * tensor.stride(row.side)};
  }

  FOVEATE_SHARED static T element(const Site<float>& at) {
    const i64 stride = at.capture.tensor.stride(opposite(at.row.side));
    return static_cast<const T*>(at.values.address)[at.column * stride];
  }
};

struct Mask : ReadsScores<unsigned char> {
  template <class Math>
  FOVEATE_SHARED static Dual<float> apply(float score, const Site<float>& at) {
    return {element(at) == 0 ? -Math::infinity() : score, {}};
  }
};

// A mask whose columns are the last len_q keys. Earlier ones stay visible.
struct TailMask : ReadsScores<unsigned char> {
  static constexpr RuleTraits kTraits{.guarded = true, .tail = true};

  template <class Math>
  FOVEATE_SHARED static Dual<float> apply(float score, const Site<float>& at) {
    const int column = at.query() - static_cast<int>(at.distance);
    const auto* row = static_cast<const unsigned char*>(at.values.address);
    const bool hidden = column >= 0 && row[column * at.capture.tensor.key_stride] == 0;
    return {hidden ? -Math::infinity() : score, {}};
  }
};

// T holds the bits of a kElement.
template <Element kElement, class T>
struct Bias : ReadsScores<T> {
  template <class Math>
  FOVEATE_SHARED static float add(float score, float bias) {
    return bias <= lowest(kElement) ? -Math::infinity() : score + bias;
  }

  template <class Math>
  FOVEATE_SHARED static Dual<float> apply(float score, const Site<float>& at) {
    return {add<Math>(score, Math::template widen<kElement>(Bias::element(at))), {}};
  }
};

}  // namespace foveate::rules
