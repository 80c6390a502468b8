// An expression graph: a function of one score and its place, which changes the score, hides it, or
// both. docs/expression-graphs.md defines its text.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "foveate/foveate.h"
#include "rules/graph_arguments.hpp"
#include "rules/graph_bounds.hpp"
#include "rules/score_rule.hpp"

namespace foveate::graph {

// A divisor is a positive int that the host has prepared for dividing by.
enum class Type : std::uint8_t { kBool, kInt, kLong, kFloat, kDivisor };

enum class Op : std::uint8_t {
  kScore,
  kBatch,
  kHead,
  kQuery,
  kKey,
  kTrue,
  kFalse,
  kInt,
  kLong,
  kDivisor,
  kReal,
  kLoad,
  kAdd,
  kSub,
  kMul,
  kNeg,
  kAbs,
  kMin,
  kMax,
  kFloorDiv,
  kMod,
  kShiftLeft,
  kShiftRight,
  kBitAnd,
  kBitOr,
  kBitXor,
  kBitNot,
  kLt,
  kLe,
  kEq,
  kNe,
  kWhere,
  kToBool,
  kToInt,
  kToLong,
  kToFloat,
  kDiv,
  kFloor,
  kExp,
  kExp2,
  kLog,
  kLog2,
  kSqrt,
  kTanh,
  kSigmoid,
  kPow,
  kErf,
  // Only derivatives have these.
  kChain,
  kConstant,
};

// In a graph's text, and in rules::GraphOperations.
std::string_view name_of(Op op);

// Roughly, in a GPU's instructions.
int weight_of(Op op);

constexpr int kNoNode = -1;
// With those of the derivatives.
constexpr int kMostNodes = 4 * FOVEATE_MAX_GRAPH_NODES;

struct Node {
  enum Source : std::uint8_t { kOnScore = 1, kOnQuery = 2, kOnKey = 4 };

  Op op;
  Type type;
  int arity = 0;
  std::array<int, FOVEATE_MAX_RANK> inputs{};  // earlier nodes
  int slot = 0;                                // a tensor's, or a number's first word
  float constant = 0;
  unsigned depends = 0;  // on which Sources

  std::span<const int> used() const { return {inputs.data(), static_cast<std::size_t>(arity)}; }
};

// Appends the node, and returns its number.
int append(std::vector<Node>& nodes, Node node);

// The nodes that some results need, in order.
struct Program {
  std::vector<int> of_rows;    // those that are the same for all keys
  std::vector<int> of_scores;  // the rest
};

struct TensorUse {
  foveate_dtype dtype = 0;  // 0 if no node reads it
  int rank = 0;
  bool learned = false;
};

struct NumberUse {
  int word = -1;  // its first in GraphArguments::words; -1 if no node reads it
  Type type = Type::kInt;
};

// A node that reads a learned tensor, and the logit's derivative with respect to it.
struct LearnedLoad {
  int load;
  int derivative;
  Program program;  // for the derivative and the load's indices
};

// A part of the logit or the mask that many scores have in common.
struct Term {
  int node;
  rules::Along along;
  Program program;
};

// A logit that only adds these two to the score, in any order, or takes them from it.
struct Addends {
  struct Addend {
    int node = kNoNode;
    bool negated = false;
  };

  Addend by_query;  // depends on the query alone
  Addend other;     // lacks the query, and may be absent
};

// For the bounds of a mask in a block.
struct BoundsProgram {
  struct Step {
    int node;
    rules::BoundsRule rule;
    int part = -1;  // if it is one, whose bounds are measured
  };

  std::vector<Term> parts;  // the largest that depend on the query alone or the key alone
  std::vector<Step> steps;  // in order, ending with the mask
};

struct Graph {
  int number = 0;    // from 1, in the order in which the process met its graphs
  std::string text;  // without white space
  std::vector<Node> nodes;

  int logit = kNoNode;       // none if the score stays as it is
  int derivative = kNoNode;  // with respect to the score; none if that is 1
  int keep = kNoNode;        // none without a mask
  Program for_logit;         // and its derivative
  Program for_keep;
  BoundsProgram for_bounds;
  std::vector<LearnedLoad> learned;

  // As many as the highest slot needs.
  std::vector<TensorUse> tensors;
  std::vector<NumberUse> integers;
  std::vector<NumberUse> reals;

  std::string source;         // defines kernels::Generated
  std::string bounds_source;  // with a mask; follows that, and defines kernels::GeneratedBounds
  rules::RuleSpec rule{};

  bool has_mask() const { return keep != kNoNode; }
  bool learns() const;
  bool mask_reads(Op index) const;
  // Whether the mask is the same for all heads, and costs more to find than to read.
  bool shares_mask() const;
};

// Checks the text, and throws a Failure that names its first flaw. A graph lasts as long as the
// process, and equal texts give the same one.
const Graph& graph_of(std::string_view text);
const Graph& graph_numbered(int number);

// The steps by which one is made.
Graph parse(std::string_view text);
void differentiate(Graph& graph);
std::vector<Term> terms_of(const Graph& graph);
std::optional<Addends> addends_of(const Graph& graph);
// Whether a node depends on the query and the key only through their difference.
bool follows_distance(const Graph& graph, int node);
BoundsProgram bounds_program_of(const Graph& graph);
std::string source_of(const Graph& graph);
std::string bounds_source_of(const Graph& graph);
// It leaves out what only `terms` need.
Program program_for(const Graph& graph, std::span<const int> results,
                    std::span<const Term> terms = {});

}  // namespace foveate::graph
