// Reads a graph's text, and checks its types and its size.
#include <algorithm>
#include <bit>

#include "problem/description.hpp"
#include "problem/error.hpp"
#include "problem/graph.hpp"

namespace foveate::graph {
namespace {

// Sets of the types that an operation's inputs may share.
constexpr unsigned only(Type type) { return 1U << static_cast<unsigned>(type); }
constexpr unsigned kReals = only(Type::kFloat);
constexpr unsigned kWholes = only(Type::kInt) | only(Type::kLong);
constexpr unsigned kNumbers = kWholes | kReals;
constexpr unsigned kBitSets = kWholes | only(Type::kBool);
constexpr unsigned kValues = kNumbers | kBitSets;

constexpr std::array kTypeNames{"bool", "int", "long", "float", "divisor"};
constexpr auto kLikeInputs = static_cast<Type>(kTypeNames.size());

struct Signature {
  Op op;
  std::string_view name;
  Type result;
  int arity = 0;
  unsigned inputs = 0;
};

// In the order of Op.
constexpr auto kSignatures = std::to_array<Signature>({
    {Op::kScore, "score", Type::kFloat},
    {Op::kBatch, "batch", Type::kInt},
    {Op::kHead, "head", Type::kInt},
    {Op::kQuery, "query", Type::kInt},
    {Op::kKey, "key", Type::kInt},
    {Op::kTrue, "true", Type::kBool},
    {Op::kFalse, "false", Type::kBool},
    {Op::kInt, "int", Type::kInt},
    {Op::kLong, "long", Type::kLong},
    {Op::kDivisor, "divisor", Type::kDivisor},
    {Op::kReal, "real", Type::kFloat},
    {Op::kLoad, "", kLikeInputs},
    {Op::kAdd, "add", kLikeInputs, 2, kNumbers},
    {Op::kSub, "sub", kLikeInputs, 2, kNumbers},
    {Op::kMul, "mul", kLikeInputs, 2, kNumbers},
    {Op::kNeg, "neg", kLikeInputs, 1, kNumbers},
    {Op::kAbs, "abs", kLikeInputs, 1, kNumbers},
    {Op::kMin, "min", kLikeInputs, 2, kNumbers},
    {Op::kMax, "max", kLikeInputs, 2, kNumbers},
    {Op::kFloorDiv, "floor_div", kLikeInputs, 2, kWholes},
    {Op::kMod, "mod", kLikeInputs, 2, kWholes},
    {Op::kShiftLeft, "shift_left", kLikeInputs, 2, kWholes},
    {Op::kShiftRight, "shift_right", kLikeInputs, 2, kWholes},
    {Op::kBitAnd, "bit_and", kLikeInputs, 2, kBitSets},
    {Op::kBitOr, "bit_or", kLikeInputs, 2, kBitSets},
    {Op::kBitXor, "bit_xor", kLikeInputs, 2, kBitSets},
    {Op::kBitNot, "bit_not", kLikeInputs, 1, kBitSets},
    {Op::kLt, "lt", Type::kBool, 2, kValues},
    {Op::kLe, "le", Type::kBool, 2, kValues},
    {Op::kEq, "eq", Type::kBool, 2, kValues},
    {Op::kNe, "ne", Type::kBool, 2, kValues},
    {Op::kWhere, "where", kLikeInputs, 3, kValues},
    {Op::kToBool, "to_bool", Type::kBool, 1, kValues},
    {Op::kToInt, "to_int", Type::kInt, 1, kValues},
    {Op::kToLong, "to_long", Type::kLong, 1, kValues},
    {Op::kToFloat, "to_float", Type::kFloat, 1, kValues},
    {Op::kDiv, "div", kLikeInputs, 2, kReals},
    {Op::kFloor, "floor", kLikeInputs, 1, kReals},
    {Op::kExp, "exp", kLikeInputs, 1, kReals},
    {Op::kExp2, "exp2", kLikeInputs, 1, kReals},
    {Op::kLog, "log", kLikeInputs, 1, kReals},
    {Op::kLog2, "log2", kLikeInputs, 1, kReals},
    {Op::kSqrt, "sqrt", kLikeInputs, 1, kReals},
    {Op::kTanh, "tanh", kLikeInputs, 1, kReals},
    {Op::kSigmoid, "sigmoid", kLikeInputs, 1, kReals},
    {Op::kPow, "pow", kLikeInputs, 2, kReals},
    {Op::kErf, "erf", kLikeInputs, 1, kReals},
});

constexpr bool is_placed(const Signature& signature) {
  return &signature == &kSignatures.at(static_cast<std::size_t>(signature.op));
}
static_assert(std::ranges::all_of(kSignatures, is_placed));

struct Load {
  std::string_view name;
  foveate_dtype dtype;
  Type result;
};

constexpr auto kLoads = std::to_array<Load>({
    {"load_float32", FOVEATE_FLOAT32, Type::kFloat},
    {"load_float16", FOVEATE_FLOAT16, Type::kFloat},
    {"load_bfloat16", FOVEATE_BFLOAT16, Type::kFloat},
    {"load_bool", FOVEATE_BOOL, Type::kBool},
    {"load_int8", FOVEATE_INT8, Type::kInt},
    {"load_int32", FOVEATE_INT32, Type::kInt},
    {"load_int64", FOVEATE_INT64, Type::kLong},
});

const char* type_name(Type type) { return kTypeNames.at(static_cast<std::size_t>(type)); }

// name, name.slot, name(inputs) or name.slot(inputs)
struct Statement {
  std::string_view name;
  int slot = -1;
  std::vector<int> inputs;
};

class Parser {
 public:
  explicit Parser(std::string_view text) {
    if (text.size() > FOVEATE_MAX_GRAPH_BYTES) {
      fail(FOVEATE_UNSUPPORTED, "graph is longer than ", int{FOVEATE_MAX_GRAPH_BYTES}, " bytes");
    }
    for (const char letter : text) {
      if (std::string_view(" \t\r\n").find(letter) == std::string_view::npos) graph_.text += letter;
    }
    if (graph_.text.ends_with(';')) graph_.text.pop_back();
  }

  Graph read() && {
    for (std::string_view rest = graph_.text;; rest.remove_prefix(current_.size() + 1), ++count_) {
      current_ = rest.substr(0, rest.find(';'));
      add(split(current_));
      if (current_.size() == rest.size()) break;
    }
    if (graph_.logit == kNoNode && graph_.keep == kNoNode) {
      fail(FOVEATE_INVALID_ARGUMENT, "graph has neither logit nor keep, but it needs one");
    }
    if (graph_.logit != kNoNode && graph_.nodes[graph_.logit].op == Op::kScore) {
      graph_.logit = kNoNode;
    }
    return std::move(graph_);
  }

 private:
  template <class... Parts>
  [[noreturn]] void refuse(const Parts&... parts) const {
    constexpr std::size_t kShown = 60;
    fail(FOVEATE_INVALID_ARGUMENT, "statement ", count_, " of graph is \"",
         current_.substr(0, kShown), "\", but ", parts...);
  }

  Statement split(std::string_view rest) const {
    const auto take = [&](char mark) {
      const bool found = rest.starts_with(mark);
      if (found) rest.remove_prefix(1);
      return found;
    };
    const auto number = [&] {
      const std::string_view digits = rest.substr(0, rest.find_first_not_of("0123456789"));
      if (digits.empty() || digits.size() > 4) refuse("a number of at most 4 digits is missing");
      rest.remove_prefix(digits.size());
      return std::stoi(std::string(digits));
    };
    Statement statement{rest.substr(0, rest.find_first_of(".(")), -1, {}};
    rest.remove_prefix(statement.name.size());
    if (take('.')) statement.slot = number();
    if (take('(')) {
      do {
        statement.inputs.push_back(number());
      } while (take(','));
      if (!take(')')) refuse("its inputs must end with a parenthesis");
    }
    if (!rest.empty()) refuse("it must be of the form name.slot(input, ...)");
    return statement;
  }

  void add(const Statement& statement) {
    const bool is_result =
        statement.name == "logit" || statement.name == "keep" || statement.name == "learn";
    for (const int input : statement.inputs) {
      if (input >= std::ssize(graph_.nodes)) refuse("node ", input, " doesn't come before it");
    }
    if (is_result) return add_result(statement);
    if (std::ssize(graph_.nodes) != count_) refuse("nodes must come before the results");
    if (count_ == FOVEATE_MAX_GRAPH_NODES) {
      fail(FOVEATE_UNSUPPORTED, "graph has more than ", int{FOVEATE_MAX_GRAPH_NODES}, " nodes");
    }
    const auto* const load = std::ranges::find(kLoads, statement.name, &Load::name);
    Node node = load != kLoads.end() ? load_of(statement, *load) : operation_of(statement);
    node.arity = static_cast<int>(statement.inputs.size());
    std::ranges::copy(statement.inputs, node.inputs.begin());
    append(graph_.nodes, node);
  }

  void add_result(const Statement& statement) {
    if (statement.name == "learn") {
      require_arity(statement, 0);
      TensorUse& tensor = tensor_of(statement);
      const auto* const load = std::ranges::find(kLoads, tensor.dtype, &Load::dtype);
      if (load == kLoads.end() || load->result != Type::kFloat) {
        refuse("no node loads floats from that tensor");
      }
      tensor.learned = true;
      return;
    }
    require_slot(statement, 0, "");
    require_arity(statement, 1);
    const bool mask = statement.name == "keep";
    int& result = mask ? graph_.keep : graph_.logit;
    if (result != kNoNode) refuse("the graph has that result already");
    result = statement.inputs[0];
    require_type(result, only(mask ? Type::kBool : Type::kFloat));
    if (mask && (graph_.nodes[result].depends & Node::kOnScore) != 0) {
      refuse("a mask must not depend on the score");
    }
  }

  Node load_of(const Statement& statement, const Load& load) {
    const auto rank = static_cast<int>(statement.inputs.size());
    if (rank > FOVEATE_MAX_RANK) refuse("a tensor has at most ", int{FOVEATE_MAX_RANK}, " axes");
    for (const int input : statement.inputs) require_type(input, kWholes);
    TensorUse& tensor = tensor_of(statement);
    if (tensor.dtype != 0 && (tensor.dtype != load.dtype || tensor.rank != rank)) {
      refuse("an earlier node reads that tensor as ", dtype_text(tensor.dtype), " of rank ",
             tensor.rank);
    }
    tensor = {load.dtype, rank};
    return {.op = Op::kLoad, .type = load.result, .slot = statement.slot};
  }

  TensorUse& tensor_of(const Statement& statement) {
    require_slot(statement, FOVEATE_MAX_GRAPH_TENSORS, "tensors");
    if (statement.slot >= std::ssize(graph_.tensors)) graph_.tensors.resize(statement.slot + 1);
    return graph_.tensors[statement.slot];
  }

  Node operation_of(const Statement& statement) {
    const auto* const found = std::ranges::find(kSignatures, statement.name, &Signature::name);
    if (found == kSignatures.end() || found->op == Op::kLoad) refuse("no operation has that name");
    require_arity(statement, found->arity);
    if (found->op >= Op::kInt && found->op <= Op::kReal) {
      return {.op = found->op, .type = found->result, .slot = word_of(statement, found->result)};
    }
    require_slot(statement, 0, "");
    const Type shared = found->arity == 0 ? found->result : shared_type(statement, *found);
    return {found->op, found->result == kLikeInputs ? shared : found->result};
  }

  int word_of(const Statement& statement, Type type) {
    require_slot(statement, FOVEATE_MAX_GRAPH_WORDS, "numbers");
    std::vector<NumberUse>& uses = type == Type::kFloat ? graph_.reals : graph_.integers;
    if (statement.slot >= std::ssize(uses)) uses.resize(statement.slot + 1);
    NumberUse& use = uses[statement.slot];
    if (use.word < 0) {
      use = {words_, type};
      words_ += type == Type::kDivisor ? 3 : type == Type::kLong ? 2 : 1;
    }
    if (use.type != type) refuse("an earlier node reads that integer as ", type_name(use.type));
    if (words_ > FOVEATE_MAX_GRAPH_WORDS) {
      fail(FOVEATE_UNSUPPORTED, "graph reads more than ", int{FOVEATE_MAX_GRAPH_WORDS},
           " numbers, counting a 64-bit integer twice and a divisor three times");
    }
    return use.word;
  }

  Type shared_type(const Statement& statement, const Signature& signature) const {
    std::span<const int> inputs = statement.inputs;
    if (signature.op == Op::kWhere) {
      require_type(inputs[0], only(Type::kBool));
      inputs = inputs.subspan(1);
    }
    require_type(inputs[0], signature.inputs);
    const Type first = graph_.nodes[inputs[0]].type;
    const bool divides =
        first == Type::kInt && (signature.op == Op::kFloorDiv || signature.op == Op::kMod);
    if (inputs.size() > 1) {
      require_type(inputs[1], only(first) | (divides ? only(Type::kDivisor) : 0));
    }
    return first;
  }

  void require_type(int input, unsigned allowed) const {
    const Type type = graph_.nodes[input].type;
    if ((only(type) & allowed) != 0) return;
    std::vector<const char*> names;
    for (; allowed != 0; allowed &= allowed - 1) {
      names.push_back(kTypeNames.at(std::countr_zero(allowed)));
    }
    refuse("node ", input, " has type ", type_name(type), ", and must have ",
           joined(names, " or "));
  }

  void require_arity(const Statement& statement, int arity) const {
    if (std::ssize(statement.inputs) == arity) return;
    refuse("it must have ", arity, arity == 1 ? " input" : " inputs");
  }

  // A `limit` of 0 means that it takes none.
  void require_slot(const Statement& statement, int limit, const char* what) const {
    if (limit == 0 && statement.slot >= 0) refuse("it takes no slot");
    if (limit > 0 && statement.slot < 0) refuse("it needs a slot, as in ", statement.name, ".0");
    if (statement.slot >= limit) {
      fail(FOVEATE_UNSUPPORTED, "graph reads more than ", limit, " ", what);
    }
  }

  Graph graph_;
  std::string_view current_;
  int count_ = 0;  // of the statements before it
  int words_ = 0;  // that its numbers take
};

}  // namespace

std::string_view name_of(Op op) {
  return op == Op::kChain ? "chain" : kSignatures.at(static_cast<std::size_t>(op)).name;
}

Graph parse(std::string_view text) { return Parser(text).read(); }

}  // namespace foveate::graph
