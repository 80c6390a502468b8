// What a rule for single scores is. Kernels apply whichever rules they are given, in order, to the
// scaled dot products. They ask a rule's traits, and never its name.
#pragma once

#include "rules/broadcast_view.hpp"

namespace foveate::rules {

constexpr int kMostRules = 4;

struct RuleTraits {
  bool derivative = false;  // it has one other than 1, of either sign
  // It reads memory for each score, or may lack a finite derivative where the key is hidden. It is
  // then applied only within the band, and backward ignores its derivative wherever the weight is
  // hidden. That takes narrower blocks.
  bool guarded = false;
  // It is outer * f(inner * score), and apply() is f with the derivative of the whole. Kernels fold
  // the two factors into the scale and the exponential.
  bool scaled = false;
  // It changes only the last len_q keys, so a kernel may leave it out before them. Such a rule is
  // neither scaled nor has a derivative.
  bool tail = false;
  // Though guarded, it is safe outside the band, and so needs no branch for each score.
  bool anywhere = false;
  bool learns = false;  // backward adds to the gradients of tensors that it reads
};

struct GraphArguments;

// What a rule is given at run time.
struct Capture {
  BroadcastView tensor;
  float inner = 1;
  float outer = 1;
};

// A query or a key, which a kernel holds while the other side passes.
struct RowIndex {
  int sequence;  // Sequence::index
  int head;      // of the queries
  Side side;
  int position;
  int len_q = 0;  // the sequence's two lengths, which only enter() is told
  int len_k = 0;
};

// What a rule finds once for a row.
template <class Value>
struct RowValues {
  Value number{};
  const void* address = nullptr;
};

// What a kernel gives a graph beside the score.
struct GraphInputs {
  const u32* terms = nullptr;  // their bits here, if it has found them
  float dot = 0;               // the score is these two's product, rounded
  float scale = 0;
};

// Where a score lies. With vectors for values, only `values.number` and `distance` are known.
template <class Value>
struct Site {
  const Capture& capture;
  RowValues<Value> values;
  Value distance;  // Visibility::distance
  RowIndex row;
  int column;
  const GraphArguments* graph = nullptr;  // in a kernel that has an expression graph
  GraphInputs inputs{};

  FOVEATE_SHARED int query() const { return row.side == Side::kQuery ? row.position : column; }
  FOVEATE_SHARED int key() const { return row.side == Side::kQuery ? column : row.position; }
};

template <class Value>
struct Dual {
  Value value;
  Value derivative;  // read only if the traits say that there is one
};

// A rule derives from this, replaces what it must, and adds
//
//   template <class Math, class Value>
//   static Dual<Value> apply(Value score, const Site<Value>& at);
//
// `Value` is a float, or a vector of them. `Math` has the back end's tanh(), abs(), fma() and
// infinity(). A mask is a rule that gives -infinity().
struct ScoreRule {
  static constexpr RuleTraits kTraits{};

  FOVEATE_SHARED static RowValues<float> enter(const Capture&, const RowIndex&) { return {}; }
};

template <class... Rules>
struct Chain {
  static constexpr int kCount = sizeof...(Rules);

  // Calls visit(rule, index) for each.
  template <class Visit>
  FOVEATE_SHARED static constexpr void each(Visit visit) {
    [[maybe_unused]] int index = 0;
    (visit(Rules{}, index++), ...);
  }
};

// A rule as the host knows it: text for a GPU's compiler, and functions for the CPU.
struct RuleSpec {
  const char* type;
  const char* source;  // defines `type`
  RuleTraits traits;
  int vectorized;  // its place in VectorizedRules, or -1
  RowValues<float> (*enter)(const Capture& capture, const RowIndex& row);
  Dual<float> (*apply)(float score, const Site<float>& at);
};

}  // namespace foveate::rules
