#include "gpu/steps/variant.hpp"

#include <array>

#include "problem/graph.hpp"
#include "problem/score_rules.hpp"

namespace foveate::gpu {
namespace {

using kernels::Access;
using kernels::Folded;

float last_factor(const Problem& problem, const ScoreRules& rules) {
  return rules.count == 0 ? problem.scores.scale : rules.of[rules.count - 1].capture.outer;
}

Folded folded_of(const Problem& problem, const ScoreRules& rules) {
  const bool added_to = problem.has(Operand::kBias) || problem.key_intervals;
  if (added_to || !rules::foldable(last_factor(problem, rules))) return Folded::kNothing;
  if (rules.count == 0) return Folded::kScale;
  return rules.of[rules.count - 1].spec->traits.scaled ? Folded::kLastRule : Folded::kNothing;
}

kernels::RuleList list_of(const Problem& problem, const ScoreRules& rules) {
  kernels::RuleList list{.count = rules.count, .derivative = has_derivative(rules)};
  for (int i = 0; i < rules.count; ++i) {
    list.specs[i] = rules.of[i].spec;
    list.guarded |= list.specs[i]->traits.guarded;
    list.learns |= list.specs[i]->traits.learns;
  }
  if (problem.flex.graph != nullptr) list.graph = problem.flex.graph->source.c_str();
  return list;
}

}  // namespace

kernels::Variant variant_of(const Problem& problem, Access bias, Access mask) {
  const ScoreRules rules = score_rules_of(problem);
  return {.element = element_of(problem.dtype),
          .head_dim = problem.head_dim,
          .value_dim = problem.value_dim,
          .folded = folded_of(problem, rules),
          .rules = list_of(problem, rules),
          .dropout = problem.dropped_steps > 0,
          .bias = problem.has(Operand::kBias) ? bias : Access::kNone,
          .bias_fp32 = problem.layouts[Operand::kBias].dtype == FOVEATE_FLOAT32,
          .mask = problem.has(Operand::kMask) ? mask
                  : problem.flex.has_lists()  ? Access::kListed
                                              : Access::kNone,
          .fp8 = problem.fp8_cache() || problem.fp8_inputs(),
          .key_intervals = problem.key_intervals ? mask : Access::kNone,
          .max_scores = problem.has(Operand::kMaxScores)};
}

kernels::ScoreParams score_params(const Problem& problem, const Buffers& buffers) {
  const rules::Dropout dropout{problem.dropped_steps, buffers.dropout_state};
  const ScoreRules rules = score_rules_of(problem, buffers);
  kernels::ScoreParams params{.scale = problem.scores.scale,
                              .last_factor = last_factor(problem, rules),
                              .dropout = dropout,
                              .survivor_scale = dropout.survivor_scale(),
                              .query_scale = broadcast_view_of(problem, buffers, Operand::kQScale),
                              .key_scale = broadcast_view_of(problem, buffers, Operand::kKScale),
                              .captures = {},
                              .bias = {broadcast_view_of(problem, buffers, Operand::kBias)},
                              .mask = {broadcast_view_of(problem, buffers, Operand::kMask)},
                              .key_intervals = buffers.key_intervals != nullptr
                                                   ? *buffers.key_intervals
                                                   : rules::KeyIntervals{}};
  for (int i = 0; i < rules.count; ++i) params.captures[i] = rules.of[i].capture;
  return params;
}

std::string spell(Element element) {
  constexpr std::array kNames{"kFloat16", "kBFloat16", "kFloat32"};
  return std::string("Element::") + kNames.at(static_cast<std::size_t>(element));
}

std::string spell(Access access) {
  constexpr std::array kNames{"kNone", "kDirect", "kStaged", "kListed"};
  return std::string("Access::") + kNames.at(static_cast<std::size_t>(access));
}

std::string spell(Folded folded) {
  constexpr std::array kNames{"kNothing", "kScale", "kLastRule"};
  return std::string("kernels::Folded::") + kNames.at(static_cast<std::size_t>(folded));
}

std::string spell(const kernels::RuleList& rules) {
  return braced(rules.count, rules.derivative, rules.guarded, rules.learns);
}

std::string spell(const kernels::Variant& variant) {
  const auto& [element, head_dim, value_dim, folded, rules, dropout, bias, bias_fp32, mask, fp8,
               key_intervals, max_scores] = variant;
  return braced(element, head_dim, value_dim, folded, rules, dropout, bias, bias_fp32, mask, fp8,
                key_intervals, max_scores);
}

std::string precision_preamble(Element element) {
  return element == Element::kFloat32 ? "#define FOVEATE_FLOAT32\n" : "";
}

std::string rules_preamble(const kernels::Variant& variant) {
  std::string sources =
      variant.rules.graph != nullptr ? variant.rules.graph : "#include \"rules/built_in.hpp\"\n";
  std::string types;
  for (int i = 0; i < variant.rules.count; ++i) {
    sources += variant.rules.specs[i]->source;
    types += std::string(i == 0 ? "" : ", ") + variant.rules.specs[i]->type;
  }
  return precision_preamble(variant.element) + sources +
         "namespace foveate::kernels {\nusing ScoreRules = rules::Chain<" + types + ">;\n}\n";
}

std::string element_preamble(Element element) {
  return precision_preamble(element) + "#include \"base/element.hpp\"\n" +
         "namespace foveate {\nconstexpr auto kElement = " + spell(element) + ";\n}\n";
}

}  // namespace foveate::gpu
