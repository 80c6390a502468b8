// What a problem may ask of a back end beyond plain attention.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "problem/error.hpp"
#include "problem/problem.hpp"

namespace foveate {

enum class Feature : std::uint8_t {
  kCache,  // with cache_rows and leftpad
  kPaging,
  kFp8,           // in a cache
  kValuesInKeys,  // a cache without v
  kAppend,
  kRotary,
  kSplits,  // more than one, forced
  kBatchInvariance,
  kSoftcap,
  kAlibi,
  kBias,
  kBiasGradient,
  kMask,
  kSinks,  // with their gradient
  kDropout,
  kWeights,
  kDynamicMask,
  kFp8Inputs,
  kTailMask,
  kQRope,
  kKeyShards,
  kMaxScores,
  kTangent,
  kFlex,
};

// A back end names its last feature, so that none is given a new one unasked.
using Features = EnumSet<Feature>;

// Names the features that the problem uses and that aren't offered. Empty if there are none.
inline std::string missing_features(const Problem& problem, Features offered) {
  std::vector<const char*> names;
  const auto need = [&](Feature feature, const char* name, bool used) {
    if (used && !offered.has(feature)) names.push_back(name);
  };
  need(Feature::kCache, "a KV cache", problem.cached());
  need(Feature::kPaging, "page_table", problem.has(Operand::kPageTable));
  need(Feature::kFp8, "an FP8 cache", problem.fp8_cache());
  need(Feature::kValuesInKeys, "a cache without v", problem.cached() && !problem.has(Operand::kV));
  need(Feature::kAppend, "k_new", problem.has(Operand::kKNew));
  need(Feature::kRotary, "rotary embedding", problem.rotary_dim != 0);
  need(Feature::kSplits, "splits", problem.splits > 1);
  need(Feature::kBatchInvariance, "batch_invariant", problem.batch_invariant);
  need(Feature::kSoftcap, "softcap", problem.scores.softcap != 0);
  need(Feature::kAlibi, "alibi_slopes", problem.has(Operand::kAlibiSlopes));
  need(Feature::kBias, "bias", problem.has(Operand::kBias));
  need(Feature::kBiasGradient, "dbias", problem.has(Operand::kDbias));
  need(Feature::kMask, "mask", problem.has(Operand::kMask));
  need(Feature::kSinks, "sinks", problem.has(Operand::kSinks));
  need(Feature::kDropout, "dropout", problem.dropped_steps != 0);
  need(Feature::kWeights, "weights", problem.has(Operand::kWeights));
  need(Feature::kDynamicMask, "key_scores", problem.has(Operand::kKeyScores));
  need(Feature::kFp8Inputs, "FP8 inputs", problem.fp8_inputs());
  need(Feature::kTailMask, "tail_mask", problem.has(Operand::kTailMask));
  need(Feature::kQRope, "q_rope", problem.has(Operand::kQRope));
  need(Feature::kKeyShards, "total_seqlens", problem.has(Operand::kTotalSeqlens));
  need(Feature::kMaxScores, "max_scores", problem.has(Operand::kMaxScores));
  need(Feature::kTangent, "the tangent pass", problem.direction == FOVEATE_TANGENT);
  need(Feature::kFlex, "flex", problem.flex.graph != nullptr);
  return joined(names);
}

}  // namespace foveate
