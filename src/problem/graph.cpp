#include "problem/graph.hpp"

#include <algorithm>
#include <deque>
#include <map>
#include <memory>

#include "problem/error.hpp"
#include "problem/fork.hpp"

namespace foveate::graph {
namespace {

template <class Test>
bool any_in(const Graph& graph, const Program& program, const Test& test) {
  const auto holds = [&](int index) { return test(graph.nodes[index]); };
  return std::ranges::any_of(program.of_rows, holds) ||
         std::ranges::any_of(program.of_scores, holds);
}

// Whether it can be infinite or NaN at a hidden score, though its inputs aren't.
bool may_diverge(const Graph& graph, const Node& node) {
  using enum Op;
  if (node.op == kDiv) return graph.nodes[node.inputs[1]].depends != 0;
  if (node.op == kLoad) return node.type == Type::kFloat && node.depends != 0;
  constexpr std::array kUnbounded{kExp, kExp2, kLog, kLog2, kSqrt, kPow};
  return node.depends != 0 && std::ranges::count(kUnbounded, node.op) != 0;
}

// Whether a GPU's widest blocks would spill more than about 100 bytes, going by ptxas's reports.
bool is_heavy(const Graph& graph) {
  constexpr int kMostLight = 16;
  int weight = 0;
  for (const int index : graph.for_logit.of_scores) weight += weight_of(graph.nodes[index].op);
  return weight > kMostLight;
}

rules::RuleTraits traits_of(const Graph& graph) {
  const bool derivative = graph.derivative != kNoNode;
  const auto diverges = [&](const Node& node) { return may_diverge(graph, node); };
  return {.derivative = derivative,
          .guarded = graph.learns() || is_heavy(graph) ||
                     (derivative && any_in(graph, graph.for_logit, diverges)),
          .anywhere = true,
          .learns = graph.learns()};
}

std::unique_ptr<Graph> made_from(std::string_view text) {
  auto graph = std::make_unique<Graph>(parse(text));
  differentiate(*graph);
  graph->for_logit = program_for(*graph, std::array{graph->logit, graph->derivative});
  graph->for_keep = program_for(*graph, std::array{graph->keep});
  if (graph->has_mask()) {
    graph->for_bounds = bounds_program_of(*graph);
    graph->bounds_source = bounds_source_of(*graph);
  }
  graph->rule = {"Generated", "", traits_of(*graph), -1, rules::ScoreRule::enter, nullptr};
  graph->source = source_of(*graph);
  return graph;
}

// Needs state_mutex().
struct Registry {
  std::deque<std::unique_ptr<Graph>> graphs;
  std::map<std::string, const Graph*, std::less<>> by_text;

  const Graph* find(std::string_view text) const {
    const auto found = by_text.find(text);
    return found == by_text.end() ? nullptr : found->second;
  }
};

Registry& registry() {
  static Once<Registry> all;
  return all.get();
}

}  // namespace

int weight_of(Op op) {
  using enum Op;
  constexpr std::array kCostly{kLoad, kLog, kLog2, kSqrt, kPow, kErf, kFloorDiv, kMod};
  return std::ranges::count(kCostly, op) != 0 ? 4 : 1;
}

int append(std::vector<Node>& nodes, Node node) {
  if (std::ssize(nodes) == kMostNodes) {
    fail(FOVEATE_UNSUPPORTED, "with its derivatives the graph has more than ", kMostNodes,
         " nodes");
  }
  if (node.op == Op::kScore) node.depends = Node::kOnScore;
  if (node.op == Op::kQuery) node.depends = Node::kOnQuery;
  if (node.op == Op::kKey) node.depends = Node::kOnKey;
  for (const int input : node.used()) node.depends |= nodes[input].depends;
  nodes.push_back(node);
  return static_cast<int>(nodes.size()) - 1;
}

bool Graph::learns() const { return std::ranges::any_of(tensors, &TensorUse::learned); }

bool Graph::mask_reads(Op index) const {
  return any_in(*this, for_keep, [&](const Node& node) { return node.op == index; });
}

bool Graph::shares_mask() const {
  constexpr int kMostCheap = 5;
  int weight = 0;
  for (const int index : for_keep.of_scores) weight += weight_of(nodes[index].op);
  return weight > kMostCheap && !mask_reads(Op::kHead);
}

Program program_for(const Graph& graph, std::span<const int> results, std::span<const Term> terms) {
  std::vector<bool> needed(graph.nodes.size());
  for (const int result : results) {
    if (result != kNoNode) needed[result] = true;
  }
  Program program;
  for (int index = static_cast<int>(needed.size()) - 1; index >= 0; --index) {
    if (!needed[index]) continue;
    const Node& node = graph.nodes[index];
    if (std::ranges::count(terms, index, &Term::node) == 0) {
      for (const int input : node.used()) needed[input] = true;
    }
    const bool varies = (node.depends & (Node::kOnScore | Node::kOnKey)) != 0;
    (varies ? program.of_scores : program.of_rows).push_back(index);
  }
  std::ranges::reverse(program.of_rows);
  std::ranges::reverse(program.of_scores);
  return program;
}

const Graph& graph_of(std::string_view text) {
  Registry& all = registry();
  {
    const std::scoped_lock lock(state_mutex());
    if (const Graph* known = all.find(text)) return *known;
  }
  std::unique_ptr<Graph> fresh = made_from(text);
  const std::scoped_lock lock(state_mutex());
  const Graph* graph = all.find(fresh->text);
  if (graph == nullptr) {
    fresh->number = static_cast<int>(all.graphs.size()) + 1;
    graph = all.graphs.emplace_back(std::move(fresh)).get();
    all.by_text.emplace(graph->text, graph);
  }
  all.by_text.emplace(text, graph);
  return *graph;
}

const Graph& graph_numbered(int number) {
  Registry& all = registry();
  const std::scoped_lock lock(state_mutex());
  return *all.graphs.at(number - 1);
}

}  // namespace foveate::graph
