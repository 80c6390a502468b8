// Spells a graph as a rule for the GPU's compiler. Nothing of the caller's text gets there: only
// the library's own names, and the numbers of nodes and slots.
#include <algorithm>
#include <bit>
#include <optional>

#include "problem/error.hpp"
#include "problem/graph.hpp"

namespace foveate::graph {
namespace {

std::string variable(int node) { return concat("v", node); }
std::string term_name(const Term& term) { return concat("Term", term.node); }

std::string load_of(const Graph& graph, const Node& node) {
  const auto read = [&](const char* stored) {
    return concat("given.tensors[", node.slot, "].read<", stored, ">(",
                  joined(node.used(), ", ", variable), ")");
  };
  switch (graph.tensors[node.slot].dtype) {
    case FOVEATE_FLOAT32:
      return read("float");
    case FOVEATE_FLOAT16:
      return "DeviceMath::widen<Element::kFloat16>(" + read("u16") + ")";
    case FOVEATE_BFLOAT16:
      return "DeviceMath::widen<Element::kBFloat16>(" + read("u16") + ")";
    case FOVEATE_BOOL:
      return read("unsigned char") + " != 0";
    case FOVEATE_INT8:
      return read("signed char");
    case FOVEATE_INT32:
      return read("int");
    default:
      return read("i64");
  }
}

std::string expression_of(const Graph& graph, const Node& node) {
  using enum Op;
  switch (node.op) {
    case kScore:
    case kTrue:
    case kFalse:
      return std::string(name_of(node.op));
    case kBatch:
    case kHead:
    case kQuery:
    case kKey:
      return concat("at.", name_of(node.op));
    case kInt:
    case kLong:
    case kDivisor:
      return concat("given.", name_of(node.op), "_at(", node.slot, ")");
    case kReal:
      return concat("__uint_as_float(given.words[", node.slot, "])");
    case kConstant:
      return concat("__uint_as_float(", std::to_string(std::bit_cast<u32>(node.constant)), "U)");
    case kLoad:
      return load_of(graph, node);
    default: {
      const bool quick = node.op == kDiv && (node.depends & Node::kOnScore) != 0;
      return concat("Operations::", quick ? "quick_div" : name_of(node.op), "(",
                    joined(node.used(), ", ", variable), ")");
    }
  }
}

// A sum or difference with the score takes its scale for nothing.
std::optional<std::string> fused_sum_of(const Graph& graph, const Node& node, bool wanted) {
  if (!wanted || (node.op != Op::kAdd && node.op != Op::kSub)) return std::nullopt;
  const char* sign = node.op == Op::kSub ? "-" : "";
  const int a = node.inputs[0];
  const int b = node.inputs[1];
  if (graph.nodes[a].op == Op::kScore)
    return concat("fmaf(inputs.dot, inputs.scale, ", sign, variable(b), ")");
  if (graph.nodes[b].op == Op::kScore)
    return concat("fmaf(", sign, "inputs.dot, inputs.scale, ", variable(a), ")");
  return std::nullopt;
}

const char* type_of(const Node& node) {
  constexpr std::array kTypes{"bool", "int", "i64", "float", "rules::Divisor"};
  return kTypes.at(static_cast<std::size_t>(node.type));
}

std::string statements_of(const Graph& graph, const Program& program,
                          std::span<const Term> terms = {}, bool fuses = false) {
  std::string text;
  for (const std::vector<int>* part : {&program.of_rows, &program.of_scores}) {
    for (const int index : *part) {
      const Node& node = graph.nodes[index];
      const auto term = std::ranges::find(terms, index, &Term::node);
      const std::string value =
          term == terms.end()
              ? fused_sum_of(graph, node, fuses).value_or(expression_of(graph, node))
              : concat("term_at<", term_name(*term), ">(given, at, inputs.terms, ",
                       term - terms.begin(), ")");
      text += concat("    [[maybe_unused]] const ", type_of(node), " ", variable(index), " = ",
                     value, ";\n");
    }
  }
  return text;
}

// `head` is its result's type and its name.
std::string function_of(const Graph& graph, const std::string& head, const Program& program,
                        const std::string& result, std::span<const Term> terms = {},
                        bool fuses = false) {
  return concat("  FOVEATE_DEVICE static ", head,
                "(const rules::GraphArguments& given, rules::Place at, float score, "
                "const rules::GraphInputs& inputs = {}) {\n",
                statements_of(graph, program, terms, fuses), "    return ", result, ";\n  }\n");
}

std::string term_of(const Graph& graph, const Term& term) {
  return concat("struct ", term_name(term), " {\n  static constexpr rules::Along kAlong{",
                static_cast<int>(term.along), "};\n",
                function_of(graph, concat(type_of(graph.nodes[term.node]), " value"), term.program,
                            variable(term.node)),
                "};\n");
}

std::string learned_load_of(const Graph& graph, const LearnedLoad& learned) {
  const Node& load = graph.nodes[learned.load];
  const std::string share =
      concat("{given.tensors[", load.slot, "].element(", joined(load.used(), ", ", variable), "), ",
             variable(learned.derivative), "}");
  return concat("struct Load", learned.load, " {\n  static constexpr int kTensor = ", load.slot,
                ";\n  static constexpr bool kByKeyAlone = ", std::boolalpha,
                load.depends == Node::kOnKey,
                ";\n  static constexpr bool kByDistance = ", follows_distance(graph, learned.load),
                ";\n", function_of(graph, "rules::Share share", learned.program, share), "};\n");
}

std::string addend_of(const Graph& graph, const char* name, Addends::Addend addend) {
  const std::string value = addend.node == kNoNode ? "0" : variable(addend.node);
  return function_of(graph, concat("float ", name), program_for(graph, std::array{addend.node}),
                     addend.negated ? "-" + value : value);
}

std::string bounds_variable(int node) { return concat("b", node); }

std::string bounds_of(const Graph& graph, const BoundsProgram::Step& step) {
  const Node& node = graph.nodes[step.node];
  const bool by_query = node.depends == Node::kOnQuery;
  if (step.part >= 0) return concat("parts[", step.part, by_query ? "][down]" : "][across]");
  if (node.op == Op::kQuery || node.op == Op::kKey)
    return concat("rules::Bounds::of(block.", by_query ? "queries)" : "keys)");
  return concat("rules::bounds_of(rules::BoundsRule{", static_cast<int>(step.rule), "}, ",
                variable(step.node), node.arity > 0 ? ", " : "",
                joined(node.used(), ", ", bounds_variable), ")");
}

}  // namespace

std::string bounds_source_of(const Graph& graph) {
  const auto& [parts, steps] = graph.for_bounds;
  std::string text =
      "#include \"rules/block_classification.hpp\"\n"
      "namespace foveate::kernels {\nstruct GeneratedBounds {\n";
  for (const Term& part : parts) text += term_of(graph, part);
  text +=
      concat("  using Parts = rules::Chain<", joined(parts, ", ", term_name),
             ">;\n  FOVEATE_DEVICE static rules::Bounds keeps("
             "const rules::GraphArguments& given, const auto& block, const auto& parts, "
             "int down, int across) {\n    [[maybe_unused]] const rules::Place at = block.first;\n",
             statements_of(graph, graph.for_keep));
  for (const BoundsProgram::Step& step : steps) {
    text += concat("    const rules::Bounds ", bounds_variable(step.node), " = ",
                   bounds_of(graph, step), ";\n");
  }
  return concat(text, "    return ", bounds_variable(graph.keep), ";\n  }\n};\n}\n");
}

std::string source_of(const Graph& graph) {
  std::string text =
      "#define FOVEATE_GRAPH\n#include \"kernels/fragment/graph_rule.cuh\"\n"
      "namespace foveate::kernels {\n";
  for (const LearnedLoad& learned : graph.learned) text += learned_load_of(graph, learned);
  const std::vector<Term> terms = terms_of(graph);
  for (const Term& term : terms) text += term_of(graph, term);
  const auto load_name = [](const LearnedLoad& learned) { return concat("Load", learned.load); };
  const rules::RuleTraits& traits = graph.rule.traits;
  text += concat("struct Generated : GraphRule<Generated, ", std::boolalpha, traits.derivative,
                 ", ", traits.guarded, "> {\n  using LearnedLoads = rules::Chain<",
                 joined(graph.learned, ", ", load_name), ">;\n  using Terms = rules::Chain<",
                 joined(terms, ", ", term_name),
                 ">;\n  static constexpr bool kSharesMask = ", graph.shares_mask(), ";\n");
  if (graph.logit != kNoNode) {
    const std::string result = concat("{", variable(graph.logit), ", ",
                                      traits.derivative ? variable(graph.derivative) : "1", "}");
    text += function_of(graph, "rules::Dual<float> logit",
                        program_for(graph, std::array{graph.logit, graph.derivative}, terms),
                        result, terms, true);
  }
  if (const std::optional<Addends> addends = addends_of(graph)) {
    text += addend_of(graph, "query_addend", addends->by_query);
    text += addend_of(graph, "key_addend", addends->other);
  }
  if (graph.has_mask()) {
    text += function_of(graph, "bool keeps", graph.for_keep, variable(graph.keep));
  }
  return text + "};\n}\n";
}

}  // namespace foveate::graph
