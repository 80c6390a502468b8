// Both passes on every set of kernels, against the reference and the library's promises.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <utility>

#include "cpu/fixture.hpp"

namespace foveate::cpu::test {
namespace {

constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
constexpr std::array kGradients{Operand::kDq, Operand::kDk, Operand::kDv};

// One for decode, one for tiles.
constexpr std::array kBothKernels{Lengths{2, 150}, Lengths{70, 150}};

using CpuKernels = OnEachVariant;

bool all_equal(const std::vector<double>& values, double expected) {
  return std::ranges::count(values, expected) == std::ssize(values);
}

int count_nan(const std::vector<double>& values) {
  return static_cast<int>(std::ranges::count_if(values, [](double x) { return std::isnan(x); }));
}

TEST_P(CpuKernels, RandomProblems) {
  Dice dice(GetParam().dtype);
  for (int i = 0; i < kRandomProblems && !HasFailure(); ++i) check_both(make(dice.spec()));
}

TEST_P(CpuKernels, ManyTilesOfOneHead) {
  for (const rules::Band band : {rules::Band{}, kCausal, rules::Band{100, 30}}) {
    check_both(make({.sequences = {{330, 400}}, .heads = 1, .head_dim = 8, .band = band}));
  }
}

TEST_P(CpuKernels, WideHeads) {
  check_both(
      make({.sequences = {{1, 70}, {20, 70}}, .head_dim = 576, .value_dim = 200, .scale = 0.04F}));
}

TEST_P(CpuKernels, EveryDecodeGroup) {
  for (int group = 1; group <= 9; ++group) {
    check_both(make({.sequences = {{1, 140}}, .heads = 3 * group, .kv_heads = 3, .threads = 1}));
  }
}

TEST_P(CpuKernels, DecodeWithMoreHeadsThanATaskTakes) {
  for (const int group : {1, 3, 8}) {
    const Spec spec{.sequences = {{1, 35}}, .heads = 70 * group, .kv_heads = 70, .threads = 1};
    make(spec).check_forward(kernels());
  }
}

TEST_P(CpuKernels, SplitKeys) {
  for (const rules::Band band : {kCausal, rules::Band{2100, 0}}) {
    check_both(make({.sequences = {{1, 3300}, {3, 40}, {20, 2500, 1, 9}},
                     .packed = true,
                     .heads = 4,
                     .kv_heads = 2,
                     .head_dim = 8,
                     .value_dim = 5,
                     .band = band}));
  }
}

TEST_P(CpuKernels, SplitsGoThroughTheirRoomInWaves) {
  make({.sequences = {{128, 2048}}, .heads = 10, .kv_heads = 5, .head_dim = 1, .value_dim = 1})
      .check_forward(kernels());
  make({.sequences = {{1, 2048}},
        .heads = 70,
        .kv_heads = 70,
        .head_dim = 1,
        .value_dim = 1,
        .threads = 40})
      .check_forward(kernels());
}

TEST_P(CpuKernels, EmptyBatch) {
  check_both(make({.sequences = {}}));
  check_both(make({.sequences = {}, .packed = true, .lead = 3}));
}

TEST_P(CpuKernels, ScaleMayBeZeroOrNegative) {
  for (const float scale : {0.0F, -0.2F}) {
    check_both(make({.sequences = {{2, 50}, {40, 50}}, .band = kCausal, .scale = scale}));
  }
}

TEST_P(CpuKernels, InputsMayBeBroadcast) {
  Case given = make({.sequences = {{20, 30}, {1, 30}}});
  given.broadcast(Operand::kDout);
  given.broadcast(Operand::kV);
  check_both(std::move(given));
}

TEST_P(CpuKernels, LseAndItsGradientAreOptional) {
  Case with = make({.sequences = {{20, 30, 2, 2}}});
  with.set_all(Operand::kDlse, 0);
  run_both(with);

  Case without = make(with.spec());
  without.problem().layouts[Operand::kLse].present = false;
  without.problem().layouts[Operand::kDlse].present = false;
  without.run(kernels(), FOVEATE_FORWARD);
  EXPECT_EQ(without.bytes(Operand::kOut), with.bytes(Operand::kOut));
  EXPECT_EQ(count_nan(without.values(Operand::kLse, 0)), 40);

  without.problem().layouts[Operand::kLse].present = true;
  run_both(without);
  EXPECT_EQ(without.bytes(Operand::kDq), with.bytes(Operand::kDq));
}

TEST_P(CpuKernels, BackwardTakesResultsMergedOverMoreKeys) {
  Case given = make({.sequences = {{2, 50}, {40, 50}}});
  given.run(kernels(), FOVEATE_FORWARD);
  given.each(Operand::kLse,
             [&](Index at) { given.set(Operand::kLse, at, given.get(Operand::kLse, at) + 0.7); });
  given.set_all(Operand::kOut, 0.25);
  given.check_backward(kernels());
}

TEST_P(CpuKernels, RowsWithoutKeysTakeEitherInfinityAndPassNoGradient) {
  for (const double lse : {-kInfinity, kInfinity}) {
    Case given = make({.sequences = {{9, 4}}, .band = kCausal});
    given.check_forward(kernels());
    for (int row = 0; row < 5; ++row) {
      given.set(Operand::kLse, {0, row, 1, 0}, lse);
      given.set(Operand::kDlse, {0, row, 1, 0}, kNan);
      given.set(Operand::kDout, {0, row, 1, 0}, kNan);
    }
    given.check_backward(kernels());
  }
}

// Logits near 1e5 are rounded to 1/128, so any difference between the passes would show.
TEST_P(CpuKernels, AOneHotRowHasWeightExactlyOneInBackward) {
  for (const Lengths lengths : kBothKernels) {
    Case given = make({.sequences = {lengths}, .head_dim = 40, .scale = 1234.5F});
    given.each(Operand::kQ, [&](Index at) {
      const Index key{0, 2 * at.position + at.head, 0, at.column};
      given.set(Operand::kQ, at, given.get(Operand::kK, key));
    });
    given.set_all(Operand::kDlse, 0);
    run_both(given);
    given.each(Operand::kOut, [&](Index at) {
      const Index key{0, 2 * at.position + at.head, 0, at.column};
      ASSERT_EQ(given.get(Operand::kOut, at), given.get(Operand::kV, key));
      ASSERT_EQ(given.get(Operand::kDv, key), given.get(Operand::kDout, at));
    });
    EXPECT_TRUE(all_equal(given.values(Operand::kDq, 0), 0));
    EXPECT_TRUE(all_equal(given.values(Operand::kDk, 0), 0));
  }
}

TEST_P(CpuKernels, WeightsSumToOneWhateverTheScores) {
  for (const float scale : {-3e36F, 1e12F, 3e36F}) {
    Case given = make({.sequences = {{2, 2100}, {20, 150}}, .scale = scale});
    given.set_all(Operand::kV, 1);
    given.run(kernels(), FOVEATE_FORWARD);
    EXPECT_TRUE(all_equal(given.values(Operand::kOut, 0), 1));
    EXPECT_TRUE(all_equal(given.values(Operand::kOut, 1), 1));
  }
}

TEST_P(CpuKernels, AVeryNegativeLogitIsStillAKey) {
  Case given = make({.sequences = {{1, 1}, {20, 1}}, .head_dim = 128, .scale = 0.0883883F});
  given.set_all(Operand::kQ, 64);
  given.set_all(Operand::kK, -64);
  given.check_forward(kernels());
}

TEST_P(CpuKernels, NanShowsInItsOwnSequenceOnly) {
  for (const Lengths lengths : {kBothKernels[0], kBothKernels[1], Lengths{1, 2100}}) {
    for (const Operand operand : {Operand::kQ, Operand::kK, Operand::kV}) {
      Case given = make(
          {.sequences = {{3, 5}, lengths, {9, 7}}, .packed = true, .head_dim = 4, .value_dim = 4});
      given.set(operand, {1, 0, 0, 0}, kNan);
      run_both(given);
      for (const Operand result : {Operand::kOut, Operand::kDq, Operand::kDk}) {
        EXPECT_GT(count_nan(given.values(result, 1)), 0);
        EXPECT_EQ(count_nan(given.values(result, 0)) + count_nan(given.values(result, 2)), 0);
      }
    }
  }
}

TEST_P(CpuKernels, ForwardBitsDependOnTheSequenceAlone) {
  for (const Lengths lengths : {Lengths{1, 2500}, Lengths{30, 2100}, Lengths{200, 300}}) {
    Spec spec{.sequences = {lengths},
              .heads = 4,
              .kv_heads = 2,
              .head_dim = 8,
              .value_dim = 8,
              .band = kCausal,
              .threads = 1};
    Case alone = make(spec);
    alone.run(kernels(), FOVEATE_FORWARD);

    spec.sequences = {{5, 77}, {lengths.q, lengths.k, 3, 5000}};
    spec.packed = true;
    spec.strides = Strides::kScattered;
    spec.threads = 7;
    Case among = make(spec);
    among.run(kernels(), FOVEATE_FORWARD);
    EXPECT_EQ(alone.values(Operand::kOut, 0), among.values(Operand::kOut, 1));
    EXPECT_EQ(alone.values(Operand::kLse, 0), among.values(Operand::kLse, 1));
  }
}

TEST_P(CpuKernels, BackwardBitsDoNotDependOnTheThreads) {
  Spec spec{.sequences = {{300, 300}}, .head_dim = 8, .value_dim = 8, .threads = 1};
  Case one = make(spec);
  run_both(one);
  spec.threads = 6;
  Case many = make(spec);
  run_both(many);
  for (const Operand operand : kGradients) EXPECT_EQ(one.bytes(operand), many.bytes(operand));
}

INSTANTIATE_TEST_SUITE_P(Each, CpuKernels, testing::ValuesIn(variants()),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace foveate::cpu::test
