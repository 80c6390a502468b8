#include <gtest/gtest.h>

#include <bit>
#include <cmath>
#include <limits>
#include <random>
#include <vector>

#include "rules/graph_arguments.hpp"

namespace foveate::rules {
namespace {

constexpr int kLargestInt = std::numeric_limits<int>::max();

TEST(Divisors, RoundDownOverTheWholeRange) {
  std::mt19937 random(1);
  std::vector<int> divisors{1, 2, 3, 7, 128, 641, 1 << 30, (1 << 30) + 1, kLargestInt};
  for (int i = 0; i < 300; ++i) divisors.push_back(static_cast<int>(random() >> (2 + i % 29)) + 1);
  for (const int by : divisors) {
    const Divisor divisor = Divisor::of(by);
    const int last = kLargestInt / by * by;
    std::vector<int> xs{0, 1, -1, by, by - 1, -by, last, last - 1, kLargestInt, -kLargestInt - 1};
    for (int i = 0; i < 100; ++i) xs.push_back(static_cast<int>(random()));
    for (const int x : xs) {
      const i64 remainder = (i64{x} % by + by) % by;
      ASSERT_EQ(divisor.remainder(x), remainder) << x << " % " << by;
      ASSERT_EQ(divisor.quotient(x), (x - remainder) / by) << x << " / " << by;
    }
  }
}

float exact_total(const std::vector<float>& terms) {
  ExactSum sum{};
  for (const float x : terms) {
    const ExactSum::Term term = ExactSum::term_of(std::bit_cast<u32>(x));
    sum.parts[term.part] += term.value;
  }
  return sum.total(INFINITY);
}

TEST(ExactSums, KeepEveryFloatAsItIs) {
  std::mt19937 random(2);
  for (int i = 0; i < 20000; ++i) {
    const auto x = std::bit_cast<float>(static_cast<u32>(random() >> i % 12));
    if (std::isnan(x)) continue;
    ASSERT_EQ(exact_total({x}), x);
  }
}

TEST(ExactSums, LoseNothingToCancellation) {
  EXPECT_EQ(exact_total({1e30F, 1e-30F, -1e30F}), 1e-30F);
  EXPECT_EQ(exact_total(std::vector(1 << 20, 0.1F)), 0.1F * (1 << 20));
}

TEST(ExactSums, JoinInfinitiesAsFloatsDo) {
  EXPECT_EQ(exact_total({1, INFINITY, INFINITY}), INFINITY);
  EXPECT_EQ(exact_total({-INFINITY, 1}), -INFINITY);
  EXPECT_TRUE(std::isnan(exact_total({INFINITY, -INFINITY})));
  EXPECT_TRUE(std::isnan(exact_total({NAN, 1})));
}

TEST(CapturedTensors, HaveAnElementForEveryIndex) {
  for (const u32 size : {1U, 5U, static_cast<u32>(kLargestInt)}) {
    const i64 end = size;
    for (const i64 index : {i64{0}, end - 1, end, i64{-1}, -end, -end - 1, i64{kLargestInt},
                            i64{1} << 32U, std::numeric_limits<i64>::min()}) {
      const i64 expected = index < -end || index >= end ? end - 1 : (index + end) % end;
      EXPECT_EQ(CapturedTensor::within(index, size), expected) << index;
      if (index != static_cast<int>(index)) continue;
      EXPECT_EQ(CapturedTensor::within(static_cast<int>(index), size), expected) << index;
    }
  }
}

}  // namespace
}  // namespace foveate::rules
