// Finds the parts of a logit that a GPU's warp can share among its cells.
#include <algorithm>
#include <optional>

#include "problem/graph.hpp"

namespace foveate::graph {
namespace {

using rules::Along;

// The multiples of the query and the key in an integer that is a sum of them and of constants.
struct Slopes {
  int query = 0;
  int key = 0;
};

class Finder {
 public:
  explicit Finder(const Graph& graph) : graph_(graph) {
    for (const Node& node : graph.nodes) {
      slopes_.push_back(slopes_of(node));
      along_.push_back(along_of(node, slopes_.back()));
    }
  }

  std::optional<Along> along(int node) const { return along_[node]; }

  // The largest parts that are worth an exchange between lanes.
  std::vector<Term> terms() const {
    constexpr std::size_t kMostTerms = 4;  // as each takes registers
    std::vector<bool> needed(graph_.nodes.size());
    for (const int result : {graph_.logit, graph_.derivative}) {
      if (result != kNoNode) needed[result] = true;
    }
    std::vector<Term> found;
    for (int index = static_cast<int>(needed.size()) - 1; index >= 0; --index) {
      if (!needed[index]) continue;
      const Node& node = graph_.nodes[index];
      const std::optional<Along> along = along_[index];
      if (along && node.type != Type::kLong && found.size() < kMostTerms) {
        Program program = program_for(graph_, std::array{index});
        if (is_costly(program)) {
          found.push_back({index, *along, std::move(program)});
          continue;
        }
      }
      for (const int input : node.used()) needed[input] = true;
    }
    return found;
  }

 private:
  std::optional<Slopes> slopes_of(const Node& node) const {
    constexpr int kSteepest = 1 << 20;
    if (node.depends == 0) return Slopes{};
    if (node.op == Op::kQuery) return Slopes{1, 0};
    if (node.op == Op::kKey) return Slopes{0, 1};
    if (node.arity == 0 || (node.type != Type::kInt && node.type != Type::kLong))
      return std::nullopt;
    const std::optional<Slopes> a = slopes_[node.inputs[0]];
    if (!a || std::abs(a->query) + std::abs(a->key) > kSteepest) return std::nullopt;
    // Any other int may have wrapped around.
    if (node.op == Op::kToLong && graph_.nodes[node.inputs[0]].arity == 0) return a;
    if (node.op == Op::kNeg) return Slopes{-a->query, -a->key};
    if (node.op != Op::kAdd && node.op != Op::kSub) return std::nullopt;
    const std::optional<Slopes> b = slopes_[node.inputs[1]];
    if (!b || std::abs(b->query) + std::abs(b->key) > kSteepest) return std::nullopt;
    const int sign = node.op == Op::kAdd ? 1 : -1;
    return Slopes{a->query + sign * b->query, a->key + sign * b->key};
  }

  std::optional<Along> along_of(const Node& node, const std::optional<Slopes>& slopes) const {
    if (node.depends == Node::kOnQuery) return Along::kQuery;
    if (node.depends == Node::kOnKey) return Along::kKey;
    if (node.depends != (Node::kOnQuery | Node::kOnKey)) return std::nullopt;
    const auto follows = [&](int input) {
      return graph_.nodes[input].depends == 0 || along_[input] == Along::kDistance;
    };
    const bool cancels = slopes && slopes->query == -slopes->key;
    return cancels || std::ranges::all_of(node.used(), follows) ? std::optional(Along::kDistance)
                                                                : std::nullopt;
  }

  bool is_costly(const Program& program) const {
    constexpr int kLeastWeight = 3;
    int weight = 0;
    for (const std::vector<int>* part : {&program.of_rows, &program.of_scores}) {
      for (const int index : *part) {
        const Node& node = graph_.nodes[index];
        if (node.depends != 0 && node.arity > 0) weight += weight_of(node.op);
      }
    }
    return weight >= kLeastWeight;
  }

  const Graph& graph_;
  std::vector<std::optional<Slopes>> slopes_;
  std::vector<std::optional<Along>> along_;
};

}  // namespace

std::vector<Term> terms_of(const Graph& graph) { return Finder(graph).terms(); }

std::optional<Addends> addends_of(const Graph& graph) {
  if (graph.logit == kNoNode || graph.derivative != kNoNode) return std::nullopt;
  Addends found;
  Addends::Addend score;
  for (std::vector<Addends::Addend> open{{graph.logit}}; !open.empty();) {
    const Addends::Addend next = open.back();
    open.pop_back();
    const Node& node = graph.nodes[next.node];
    const bool alone =
        node.depends == 0 || node.depends == Node::kOnKey || node.depends == Node::kOnQuery;
    if (alone || node.op == Op::kScore) {
      Addends::Addend& place = !alone                           ? score
                               : node.depends == Node::kOnQuery ? found.by_query
                                                                : found.other;
      if (place.node != kNoNode) return std::nullopt;
      place = next;
    } else if (node.op == Op::kAdd || node.op == Op::kSub) {
      open.push_back({node.inputs[0], next.negated});
      open.push_back({node.inputs[1], next.negated != (node.op == Op::kSub)});
    } else {
      return std::nullopt;
    }
  }
  const bool whole = score.node != kNoNode && !score.negated && found.by_query.node != kNoNode;
  return whole ? std::optional(found) : std::nullopt;
}

bool follows_distance(const Graph& graph, int node) {
  return Finder(graph).along(node) == Along::kDistance;
}

}  // namespace foveate::graph
