// Plans how a mask's bounds in a block are found.
#include <algorithm>

#include "problem/graph.hpp"
#include "rules/block_classification.hpp"

namespace foveate::graph {
namespace {

using rules::BoundsRule;

BoundsRule rule_for(const Graph& graph, const Node& node) {
  using enum Op;
  if (node.op == kWhere) return BoundsRule::kWhere;
  const Type input = node.arity == 0 ? Type::kFloat : graph.nodes[node.inputs[0]].type;
  if (input == Type::kFloat) return BoundsRule::kNone;
  const auto on_bools = [&](BoundsRule rule) {
    return input == Type::kBool ? rule : BoundsRule::kNone;
  };
  // clang-format off
  switch (node.op) {
    case kAdd:      return BoundsRule::kAdd;
    case kSub:      return BoundsRule::kSub;
    case kMul:      return BoundsRule::kMul;
    case kNeg:      return BoundsRule::kNeg;
    case kAbs:      return BoundsRule::kAbs;
    case kMin:      return BoundsRule::kMin;
    case kMax:      return BoundsRule::kMax;
    case kFloorDiv: return BoundsRule::kFloorDiv;
    case kMod:      return BoundsRule::kMod;
    case kLt:       return BoundsRule::kLt;
    case kLe:       return BoundsRule::kLe;
    case kEq:       return BoundsRule::kEq;
    case kNe:
    case kToBool:   return BoundsRule::kNe;
    case kToInt:
    case kToLong:   return BoundsRule::kSame;
    case kBitAnd:   return on_bools(BoundsRule::kMin);
    case kBitOr:    return on_bools(BoundsRule::kMax);
    case kBitXor:   return on_bools(BoundsRule::kNe);
    case kBitNot:   return on_bools(BoundsRule::kEq);
    default:        return BoundsRule::kNone;
  }
  // clang-format on
}

}  // namespace

BoundsProgram bounds_program_of(const Graph& graph) {
  BoundsProgram program;
  std::vector<bool> needed(graph.nodes.size());
  needed[graph.keep] = true;
  for (int index = graph.keep; index >= 0; --index) {
    if (!needed[index]) continue;
    const Node& node = graph.nodes[index];
    const bool by_query = node.depends == Node::kOnQuery;
    const auto parts = static_cast<int>(program.parts.size());
    if ((by_query || node.depends == Node::kOnKey) && node.arity > 0 &&
        parts < rules::BlockClassification::kMostParts) {
      program.parts.push_back({index, by_query ? rules::Along::kQuery : rules::Along::kKey,
                               program_for(graph, std::array{index})});
      program.steps.push_back({index, BoundsRule::kNone, parts});
      continue;
    }
    program.steps.push_back({index, rule_for(graph, node)});
    for (const int input : node.used()) needed[input] = true;
  }
  std::ranges::reverse(program.steps);
  return program;
}

}  // namespace foveate::graph
