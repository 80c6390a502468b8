// Adds to a graph the nodes of its logit's derivatives, with respect to the score and to each load
// of a learned tensor. They go forward, so a branch that `where` leaves out never spoils one.
#include <numbers>

#include "problem/error.hpp"
#include "problem/graph.hpp"

namespace foveate::graph {
namespace {

// Derivatives that need no node.
constexpr int kZero = -2;
constexpr int kOne = -3;

class Differentiator {
 public:
  explicit Differentiator(Graph& graph) : nodes_(graph.nodes), logit_(graph.logit) {}

  // Of the logit, with respect to the nodes for which `moves` holds.
  template <class Moves>
  int derivative(const Moves& moves, const Program& program) {
    found_.assign(logit_ + 1, kZero);
    for (const std::vector<int>* part : {&program.of_rows, &program.of_scores}) {
      for (const int index : *part) found_[index] = moves(index) ? kOne : of_node(index);
    }
    return found_[logit_];
  }

  int as_node(int value) {
    if (value >= 0) return value;
    int& made = value == kOne ? one_ : zero_;
    if (made == kNoNode) made = constant(value == kOne ? 1 : 0);
    return made;
  }

 private:
  int of_node(int result) {
    const Node node = nodes_[result];
    if (node.type != Type::kFloat || node.arity == 0 || node.op == Op::kLoad) return kZero;
    if (node.op == Op::kWhere) {
      return choice(node.inputs[0], found_[node.inputs[1]], found_[node.inputs[2]]);
    }
    const int a = node.inputs[0];
    const int da = found_[a];
    const int db = node.arity == 2 ? found_[node.inputs[1]] : kZero;
    if (da == kZero && db == kZero) return kZero;
    return node.arity == 1 ? of_function(node.op, result, a, da)
                           : of_pair(node.op, result, a, node.inputs[1], da, db);
  }

  // The result is y = op(a).
  int of_function(Op op, int y, int a, int da) {
    using enum Op;
    constexpr float kLn2 = std::numbers::ln2_v<float>;
    switch (op) {
      case kNeg:
        return negative(da);
      case kAbs:
        return choice(less(a, kZero), negative(da), choice(less(kZero, a), da, kZero));
      case kExp:
        return chain(da, y);
      case kExp2:
        return chain(da, product(y, constant(kLn2)));
      case kLog:
        return chain(da, make(kDiv, kOne, a));
      case kLog2:
        return chain(da, make(kDiv, constant(1 / kLn2), a));
      case kSqrt:
        return chain(da, make(kDiv, constant(0.5F), y));
      case kTanh:
        return product(da, make(kSub, kOne, product(y, y)));
      case kSigmoid:
        return product(da, product(y, make(kSub, kOne, y)));
      case kErf:
        return product(da, product(constant(2 * std::numbers::inv_sqrtpi_v<float>),
                                   make(kExp, negative(product(a, a)))));
      case kToFloat:
        return da;
      default:
        return kZero;  // kFloor
    }
  }

  int of_pair(Op op, int y, int a, int b, int da, int db) {
    using enum Op;
    switch (op) {
      case kAdd:
        return sum(da, db);
      case kSub:
        return sum(da, negative(db));
      case kMul:
        return sum(product(da, b), product(db, a));
      case kDiv:
        return make(kDiv, sum(da, negative(product(db, y))), b);
      case kPow:
        return of_power(y, a, b, da, db);
      default: {  // kMin and kMax, whose inputs share a tie
        if (da == db) return da;
        const int tied = product(sum(da, db), constant(0.5F));
        return choice(less(a, b), op == kMin ? da : db,
                      choice(less(b, a), op == kMin ? db : da, tied));
      }
    }
  }

  int of_power(int y, int a, int b, int da, int db) {
    const auto unless_zero = [&](int x, int slope) {
      return choice(compare(Op::kEq, x, kZero), kZero, slope);
    };
    const int by_base =
        da == kZero
            ? kZero
            : chain(da, unless_zero(b, product(b, make(Op::kPow, a, make(Op::kSub, b, kOne)))));
    const int by_exponent =
        db == kZero ? kZero : chain(db, unless_zero(a, product(y, make(Op::kLog, a))));
    return sum(by_base, by_exponent);
  }

  int sum(int a, int b) { return a == kZero ? b : b == kZero ? a : make(Op::kAdd, a, b); }
  int negative(int a) { return a == kZero ? kZero : make(Op::kNeg, a); }
  int chain(int da, int slope) { return da == kOne ? slope : make(Op::kChain, da, slope); }
  int less(int a, int b) { return compare(Op::kLt, a, b); }

  int product(int a, int b) {
    if (a == kZero || b == kZero) return kZero;
    return a == kOne ? b : b == kOne ? a : make(Op::kMul, a, b);
  }

  int choice(int condition, int a, int b) { return a == b ? a : make(Op::kWhere, condition, a, b); }

  int compare(Op op, int a, int b) {
    return append(nodes_, {op, Type::kBool, 2, {as_node(a), as_node(b)}});
  }

  int constant(float value) {
    return append(nodes_, {.op = Op::kConstant, .type = Type::kFloat, .constant = value});
  }

  template <class... Inputs>
  int make(Op op, Inputs... inputs) {
    return append(nodes_, {op, Type::kFloat, sizeof...(inputs), {as_node(inputs)...}});
  }

  std::vector<Node>& nodes_;
  int logit_;
  std::vector<int> found_;
  int zero_ = kNoNode;
  int one_ = kNoNode;
};

}  // namespace

void differentiate(Graph& graph) {
  if (graph.logit == kNoNode) return;
  const Program program = program_for(graph, std::array{graph.logit});
  Differentiator builder(graph);
  const int by_score =
      builder.derivative([&](int index) { return graph.nodes[index].op == Op::kScore; }, program);
  if (by_score != kOne) graph.derivative = builder.as_node(by_score);

  for (int load = 0; load <= graph.logit; ++load) {
    const Node node = graph.nodes[load];
    if (node.op != Op::kLoad || !graph.tensors[node.slot].learned) continue;
    const int by_load = builder.derivative([load](int index) { return index == load; }, program);
    if (by_load == kZero) continue;
    if (graph.learned.size() == FOVEATE_MAX_GRAPH_LEARNED_LOADS) {
      fail(FOVEATE_UNSUPPORTED, "graph reads learned tensors in more than ",
           int{FOVEATE_MAX_GRAPH_LEARNED_LOADS}, " places");
    }
    std::vector<int> results{builder.as_node(by_load)};
    results.insert(results.end(), node.used().begin(), node.used().end());
    graph.learned.push_back({load, results[0], program_for(graph, results)});
  }
}

}  // namespace foveate::graph
