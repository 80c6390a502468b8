// Applies a call's rules for single scores to a tile of dot products, a pass for each rule.
#pragma once

#include "cpu/kernels/lanes.hpp"

namespace foveate::cpu::FOVEATE_TARGET {

struct VectorMath {
  FOVEATE_INLINE static Floats tanh(Floats x) { return hyperbolic_tangent(x); }
  FOVEATE_INLINE static Floats abs(Floats x) { return magnitude(x); }
  FOVEATE_INLINE static Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }
  FOVEATE_INLINE static float infinity() { return kInfinity; }
};

// Calls visit(key, lane, at): the first key of the line, and the vector's first lane and its place.
template <class Visit>
FOVEATE_INLINE void each_vector(const LaneRules& lanes, Range keys, Visit visit) {
  const int keys_in_line = kPanel / lanes.rows;
  for (int key = keys.begin, at = 0; key < keys.end; key += keys_in_line) {
    FOVEATE_UNROLL
    for (int lane = 0; lane < kPanel; lane += kLanes, at += kLanes) visit(key, lane, at);
  }
}

// A rule that is known only by its functions. It sees no key outside the band.
FOVEATE_INLINE rules::Dual<Floats> by_lane(const BoundRule& rule, const LaneRules& lanes, int key,
                                           int first_lane, Floats scores) {
  const int tail_start = lanes.distance[0] - lanes.queries[0].position;
  if (rule.spec->traits.tail && key + kPanel <= tail_start) return {scores, Floats{}};
  rules::Dual<Floats> found{};
  for (int i = 0, lane = first_lane; i < kLanes; ++i, ++lane) {
    if (key < lanes.begin[lane] || key >= lanes.end[lane]) continue;
    const int row = lane % lanes.rows;
    const rules::Dual<float> one =
        rule.spec->apply(scores[i], {rule.capture, lanes.row_values(rule, row),
                                     static_cast<float>(lanes.distance[lane] - key),
                                     lanes.row_index(row), key + lane / lanes.rows});
    found.value[i] = one.value;
    found.derivative[i] = one.derivative;
  }
  return found;
}

// The first rule takes the scale too.
FOVEATE_INLINE void apply_rules(const Call& call, const LaneRules& lanes, Range keys, float* tile,
                                float* derivatives) {
  bool derived = false;
  for (int index = 0; index < call.rules.count; ++index) {
    const BoundRule& rule = call.rules.of[index];
    const float inner = (index == 0 ? lanes.scale : 1) * rule.capture.inner;
    const float outer = rule.capture.outer;
    const auto pass = [&](rules::RuleTraits traits, auto apply) {
      each_vector(lanes, keys, [&](int key, int lane, int at) {
        const rules::Dual<Floats> y = apply(key, lane, load(tile + at) * inner);
        store(tile + at, traits.scaled ? y.value * outer : y.value);
        if (!traits.derivative) return;
        store(derivatives + at, derived ? y.derivative * load(derivatives + at) : y.derivative);
      });
      derived |= traits.derivative;
    };
    rules::VectorizedRules::each([&]<class Rule>(Rule, int place) {
      if (rule.spec->vectorized != place) return;
      pass(Rule::kTraits, [&](int key, int lane, Floats scores) {
        const Floats distance =
            __builtin_convertvector(load<Ints>(lanes.distance + lane) - key, Floats);
        const rules::RowValues<Floats> values{load(lanes.numbers[index] + lane), nullptr};
        return Rule::template apply<VectorMath>(
            scores, rules::Site<Floats>{rule.capture, values, distance, {}, 0});
      });
    });
    if (rule.spec->vectorized >= 0) continue;
    pass(rule.spec->traits,
         [&](int key, int lane, Floats scores) { return by_lane(rule, lanes, key, lane, scores); });
  }
}

}  // namespace foveate::cpu::FOVEATE_TARGET
