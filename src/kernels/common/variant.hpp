// What a kernel's arithmetic is specialised for, and the arguments that go with it.
#pragma once

#include "rules/dropout.hpp"
#include "rules/key_intervals.hpp"
#include "rules/score_rule.hpp"
#include "rules/scores.hpp"

namespace foveate::kernels {

// How a kernel comes by a mask or a bias.
enum class Access : int {
  kNone,
  kDirect,  // element by element from global memory, at any strides
  kStaged,  // a block at a time through shared memory
  kListed,  // a mask that is a graph's, within the blocks that its lists name
};

// The last positive factor of the logits can wait, and go into the exponential for free.
enum class Folded : int { kNothing, kScale, kLastRule };

// A problem's rules. Device code has their types, as the chain `kernels::ScoreRules`.
struct RuleList {
  int count = 0;
  bool derivative = false;  // whether any of them has this trait
  bool guarded = false;
  bool learns = false;
  const rules::RuleSpec* specs[rules::kMostRules] = {};  // on the host, as is the next
  const char* graph = nullptr;  // the source of an expression graph, which may be only a mask
};

struct Variant {
  Element element;
  int head_dim;
  int value_dim;
  Folded folded;
  RuleList rules{};
  bool dropout = false;
  Access bias = Access::kNone;
  bool bias_fp32 = false;
  Access mask = Access::kNone;
  bool fp8 = false;                      // K and V are e4m3
  Access key_intervals = Access::kNone;  // the keys are a dynamic mask's packed keys
  bool max_scores = false;               // forward writes each row's largest logit

  FOVEATE_SHARED constexpr int widest() const { return greater(head_dim, value_dim); }
  // Whether the blocks that a tile visits depend on data.
  FOVEATE_SHARED constexpr bool skips() const {
    return mask != Access::kNone || key_intervals != Access::kNone;
  }
  // Whether it reads memory for single scores, which takes registers.
  FOVEATE_SHARED constexpr bool reads_directly() const {
    return rules.guarded || bias == Access::kDirect || mask == Access::kDirect;
  }
  // FP8's scales are known only on the device, and may differ from head to head.
  FOVEATE_SHARED constexpr bool folds_late() const { return fp8 && folded == Folded::kScale; }
  FOVEATE_SHARED constexpr bool plain() const {
    return rules.count == 0 && !dropout && bias == Access::kNone && !skips();
  }
};

struct ScoreParams {
  float scale;
  float last_factor;  // the scale, or the last rule's outer factor
  rules::Dropout dropout;
  float survivor_scale;  // divided on the host
  rules::BroadcastView query_scale;
  rules::BroadcastView key_scale;
  rules::Capture captures[rules::kMostRules];
  rules::Capture bias;
  rules::Capture mask;
  rules::KeyIntervals key_intervals;

  // The factor that is folded. One that is folded late is taken out of a split result's top.
  FOVEATE_SHARED constexpr float unit_of(const Variant& variant) const {
    return variant.folded == Folded::kNothing || variant.folds_late() ? 1.0F : last_factor;
  }
};

}  // namespace foveate::kernels
