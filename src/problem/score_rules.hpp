// Which rules for single scores a problem has. No back end looks further than this list.
#pragma once

#include <algorithm>
#include <cmath>
#include <type_traits>

#include "problem/problem.hpp"
#include "rules/built_in.hpp"

namespace foveate {

// In the order in which they apply. A bias and a mask come after them.
struct ScoreRules {
  int count = 0;
  BoundRule of[rules::kMostRules];
};

struct HostMath {
  static float tanh(float x) { return std::tanh(x); }
  static float abs(float x) { return std::abs(x); }
  static float fma(float a, float b, float c) { return std::fma(a, b, c); }
  static float infinity() { return INFINITY; }
};

template <class Rule>
constexpr rules::RuleSpec spec_of_rule(const char* type, const char* source = "") noexcept {
  int vectorized = -1;
  rules::VectorizedRules::each([&]<class Other>(Other, int index) {
    if (std::is_same_v<Rule, Other>) vectorized = index;
  });
  return {type, source, Rule::kTraits, vectorized, Rule::enter, Rule::template apply<HostMath>};
}

// That of the problem's graph; none unless it changes scores.
BoundRule rule_of(const graph::Graph& graph);

// Without the tensors' addresses, unless `buffers` has them.
inline ScoreRules score_rules_of(const Problem& problem, const Buffers& buffers = {}) {
  static constexpr rules::RuleSpec kSoftcap = spec_of_rule<rules::Softcap>("rules::Softcap");
  static constexpr rules::RuleSpec kAlibi = spec_of_rule<rules::Alibi>("rules::Alibi");
  static constexpr rules::RuleSpec kTailMask = spec_of_rule<rules::TailMask>("rules::TailMask");
  static constexpr rules::RuleSpec kShard = spec_of_rule<rules::CausalShard>("rules::CausalShard");
  const auto capturing = [&](Operand operand, const rules::RuleSpec& spec) {
    if (!problem.has(operand)) return BoundRule{};
    return BoundRule{&spec, {broadcast_view_of(problem, buffers, operand)}};
  };
  const float cap = problem.scores.softcap;
  const auto over_shard = [&] {
    constexpr Operand kTotals = Operand::kTotalSeqlens;
    return BoundRule{
        &kShard, rules::CausalShard::capture(buffers.data[kTotals], problem.layouts[kTotals].row,
                                             problem.shard)};
  };
  const BoundRule all[rules::kMostRules] = {
      cap > 0 ? BoundRule{&kSoftcap, {{}, 1 / cap, cap}} : BoundRule{},
      capturing(Operand::kAlibiSlopes, kAlibi),
      problem.flex.graph != nullptr ? rule_of(*problem.flex.graph) : problem.given_rule,
      problem.causal_shard ? over_shard() : capturing(Operand::kTailMask, kTailMask),
  };
  ScoreRules list;
  for (const BoundRule& rule : all) {
    if (rule.spec != nullptr) list.of[list.count++] = rule;
  }
  return list;
}

// Whether some rule has a derivative other than 1.
inline bool has_derivative(const ScoreRules& rules) {
  return std::any_of(rules.of, rules.of + rules.count,
                     [](const BoundRule& rule) { return rule.spec->traits.derivative; });
}

}  // namespace foveate
