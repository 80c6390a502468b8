// Masks, biases and score rules, with their gradients, on every set of kernels.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <utility>

#include "cpu/fixture.hpp"

namespace foveate::cpu::test {
namespace {

using CpuRules = OnEachVariant;
using Sizes = std::array<int, 4>;
using enum Operand;

Sizes full_sizes(const Spec& spec) {
  Sizes sizes{static_cast<int>(spec.sequences.size()), 0, spec.heads, 0};
  for (const Lengths& lengths : spec.sequences) {
    sizes[1] = std::max(sizes[1], lengths.q + lengths.spare_q);
    sizes[3] = std::max(sizes[3], lengths.k + lengths.spare_k);
  }
  return sizes;
}

Sizes random_sizes(const Spec& spec, Dice& dice) {
  const Sizes full = full_sizes(spec);
  return {dice.pick({1, full[0]}), dice.pick({1, full[1], full[1]}),
          dice.pick({1, spec.kv_heads, spec.heads}), dice.pick({1, full[3], full[3], full[3]})};
}

// Squares of 64 are empty, full or speckled.
void add_mask(Case& given, Sizes sizes, Dice& dice) {
  const int shift = dice.pick({0, 1, 2});
  given.attach(kMask, {FOVEATE_BOOL, sizes, dice.pick({1, 1, 2})}).fill([&](Index at) {
    const int kind = (at.sequence + at.head / 2 + at.position / 64 + at.column / 64 + shift) % 3;
    return kind == 0 || (kind == 1 && dice.one_in(2));
  });
}

void add_bias(Case& given, foveate_dtype dtype, Sizes sizes, Dice& dice) {
  const double lowest = -Format(dtype).largest();
  given.attach(kBias, {dtype, sizes, dice.pick({1, 1, 3})}).fill([&](Index) {
    if (dice.one_in(9)) return dice.one_in(2) ? lowest : -kInfinity;
    return dice.between(-2, 2);
  });
  given.attach(kDbias, {dtype, sizes, dice.pick({1, 1, 2})});
}

void add_sinks(Case& given, Dice& dice) {
  const Sizes sizes{1, 1, given.spec().heads, 1};
  given.attach(kSinks, {FOVEATE_FLOAT32, sizes, 2}).fill([&](Index) {
    return dice.one_in(5) ? -kInfinity : dice.between(-2, 6);
  });
  given.attach(kDsinks, {FOVEATE_FLOAT32, sizes, 3});
}

void add_random_rules(Case& given, Dice& dice) {
  const Spec& spec = given.spec();
  const Sizes full = full_sizes(spec);
  if (dice.one_in(3)) given.problem().scores.softcap = dice.one_in(2) ? 1.5F : 30;
  if (dice.one_in(3)) given.problem().dropped_steps = dice.pick({6554, 32768});
  if (dice.one_in(3)) {
    given.attach(kAlibiSlopes, {FOVEATE_FLOAT32, {dice.pick({1, full[0]}), 1, spec.heads, 1}})
        .fill([&](Index) { return dice.between(0, 0.05); });
  }
  if (dice.one_in(2)) add_mask(given, random_sizes(spec, dice), dice);
  if (dice.one_in(2)) {
    add_bias(given, dice.pick({spec.dtype, FOVEATE_FLOAT32}), random_sizes(spec, dice), dice);
  }
  if (dice.one_in(3)) add_sinks(given, dice);
  if (dice.one_in(3)) given.attach(kWeights, {spec.dtype, full, dice.pick({1, 2})});
  given.problem().splits = dice.pick({0, 0, 3});
}

TEST_P(CpuRules, RandomProblems) {
  Dice dice(GetParam().dtype);
  for (int i = 0; i < kRandomProblems && !HasFailure(); ++i) {
    SCOPED_TRACE(i);
    Case given = make(dice.spec());
    add_random_rules(given, dice);
    check_both(std::move(given));
  }
}

// The window cuts both ends of the keys, and the slopes make each piece rescale the earlier ones.
TEST_P(CpuRules, DecodeOverSeveralPiecesOfATile) {
  Dice dice(3);
  Case given = make({.sequences = {{2, 803}}, .heads = 4, .kv_heads = 2, .band = {650, 0}});
  given.attach(kAlibiSlopes, {FOVEATE_FLOAT32, {1, 1, 4, 1}}).fill([](Index at) {
    return 0.002 * at.head;
  });
  add_bias(given, FOVEATE_FLOAT32, {1, 2, 4, 803}, dice);
  given.problem().dropped_steps = 6554;
  given.check_forward(kernels());
}

// One thread takes several heads together, and many threads take them one by one.
TEST_P(CpuRules, DecodeBitsDoNotDependOnWhatOtherHeadsSee) {
  const auto with_threads = [](int threads) {
    Dice dice(4);
    Case given = make({.sequences = {{1, 300}}, .heads = 8, .kv_heads = 8, .threads = threads});
    add_mask(given, {1, 1, 8, 300}, dice);
    given.check_forward(kernels());
    return given.bytes(kOut);
  };
  EXPECT_EQ(with_threads(1), with_threads(5));
}

// A group of 3 leaves the heads of one position in two tiles.
TEST_P(CpuRules, SummedGradientsAreRightAndDoNotDependOnTheThreads) {
  for (const Sizes sizes :
       {Sizes{1, 100, 1, 140}, Sizes{1, 100, 6, 140}, Sizes{2, 1, 2, 140}, Sizes{1, 100, 2, 1}}) {
    const auto with_threads = [&](int threads) {
      Dice dice(1);
      Case given = make({.sequences = {{100, 140}, {70, 66}},
                         .heads = 6,
                         .kv_heads = 2,
                         .head_dim = 4,
                         .value_dim = 4,
                         .band = {60, 9},
                         .threads = threads});
      add_bias(given, given.spec().dtype, sizes, dice);
      add_sinks(given, dice);
      run_both(given);
      return given;
    };
    const Case one = with_threads(1);
    Case many = with_threads(6);
    for (const Operand operand : {kDbias, kDsinks}) {
      EXPECT_EQ(one.grid(operand).bytes(), many.grid(operand).bytes());
    }
    many.check_backward(kernels());
  }
}

// NaN in a hidden key may show, so it tells whether the key was read.
TEST_P(CpuRules, KeysInEmptySquaresAreSkipped) {
  const Range hidden{128, 256};
  Case given = make({.sequences = {{1, 300}, {70, 300}}});
  given.attach(kMask, {FOVEATE_BOOL, {1, 1, 1, 300}}).fill([&](Index at) {
    return !hidden.holds(at.column);
  });
  run_both(given);
  const auto results = [&] { return std::array{given.bytes(kOut), given.bytes(kDq)}; };
  const auto before = results();
  given.each(kV, [&](Index at) {
    if (hidden.holds(at.position)) given.set(kV, at, std::nan(""));
  });
  run_both(given);
  EXPECT_EQ(results(), before);
}

TEST_P(CpuRules, APanelBetweenTwoOthersMayBeHidden) {
  Dice dice(2);
  Case given =
      make({.sequences = {{200, 70}}, .heads = 64, .kv_heads = 64, .head_dim = 1, .value_dim = 1});
  given.attach(kMask, {FOVEATE_BOOL, {1, 200, 1, 1}}).fill([](Index at) {
    return at.position / 64 != 1;
  });
  add_bias(given, FOVEATE_FLOAT32, {1, 1, 1, 70}, dice);
  check_both(std::move(given));
}

INSTANTIATE_TEST_SUITE_P(Each, CpuRules, testing::ValuesIn(variants()),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace foveate::cpu::test
