// What the rule that is generated from an expression graph builds on.
#pragma once

#include "kernels/common/graph_params.hpp"
#include "kernels/fragment/graph_terms.cuh"
#include "kernels/fragment/score_rules.cuh"
#include "rules/graph_operations.hpp"

namespace foveate::kernels {

// A graph may round a quotient, a root or a logarithm to find a bucket, so those that have an exact
// result must give it. CUDA's own division and root call a subroutine, which no kernel with a
// running wgmma can afford, so one of Newton's steps mends an approximation.
struct GraphMath : DeviceMath {
  FOVEATE_DEVICE static float rounded_product(float a, float b) {
    return ptx::rounded_product(a, b);
  }
  FOVEATE_DEVICE static float floor(float x) { return floorf(x); }
  FOVEATE_DEVICE static float exp2(float x) { return ptx::exp2(x); }
  FOVEATE_DEVICE static float exp(float x) {
    return kFloat32Inputs ? expf(x) : ptx::exp2(x * rules::kLog2E);
  }
  FOVEATE_DEVICE static float log(float x) { return logf(x); }
  FOVEATE_DEVICE static float log2(float x) { return log2f(x); }
  FOVEATE_DEVICE static float reciprocal(float x) { return ptx::reciprocal(x); }

  FOVEATE_DEVICE static float divide(float a, float b) {
    const float inverse = reciprocal(b);
    const float near = rounded_product(a, inverse);
    return mended(near, fmaf(fmaf(-b, near, a), inverse, near));
  }

  FOVEATE_DEVICE static float sqrt(float x) {
    const float near = ptx::exp2(0.5F * ptx::log2(x));
    return mended(near, fmaf(fmaf(-near, near, x), 0.5F * reciprocal(near), near));
  }

 private:
  // The step fails only at 0 and infinity, which need none.
  FOVEATE_DEVICE static float mended(float near, float better) {
    return fabsf(better) < infinity() ? better : near;
  }
};

using Operations = rules::GraphOperations<GraphMath>;

// The `index`-th of a logit's terms.
template <class Term>
FOVEATE_DEVICE auto term_at(const rules::GraphArguments& given, rules::Place at, const u32* found,
                            int index) {
  using Value = decltype(Term::value(given, at, 0));
  return found == nullptr ? Term::value(given, at, 0) : from_word<Value>(found[index]);
}

// `Rule` adds Terms and LearnedLoads, and logit() or keeps() or both.
template <class Rule, bool kDerivative, bool kGuarded>
struct GraphRule : rules::ScoreRule {  // NOLINT(*-crtp-*): a rule is an aggregate
  static constexpr rules::RuleTraits kTraits{
      .derivative = kDerivative, .guarded = kGuarded, .anywhere = true};

  template <class Math>
  FOVEATE_DEVICE static rules::Dual<float> apply(float score, const rules::Site<float>& at) {
    return Rule::logit(*at.graph, {at.row.sequence, at.row.head, at.query(), at.key()}, score,
                       at.inputs);
  }
};

}  // namespace foveate::kernels
