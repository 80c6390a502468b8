// The arithmetic that the kernels do for themselves.
#define FOVEATE_TARGET under_test
#define FOVEATE_LANES 4
#define FOVEATE_REGISTERS 16

#include <gtest/gtest.h>

#include <cmath>

#include "cpu/formats.hpp"
#include "cpu/targets/portable.hpp"

#include "cpu/kernels/product_fp32.hpp"

#include "cpu/kernels/rows.hpp"

namespace foveate::cpu::under_test {
namespace {

// Every value, the tie between it and the next, and the floats on either side of that tie.
template <class Type>
void check_conversions(foveate_dtype dtype) {
  const test::Format format(dtype);
  const auto value_of = [&](u32 bits) { return format.value_of(bits); };
  for (u32 bits = 0; bits <= 0xffff; ++bits) {
    const float value = Type::widen(Shorts{} + static_cast<u16>(bits))[0];
    if (std::isnan(value_of(bits))) {
      ASSERT_TRUE(std::isnan(value) && std::isnan(value_of(Type::narrow(splat(value))[0]))) << bits;
      continue;
    }
    ASSERT_EQ(value, value_of(bits)) << bits;
    if (std::isinf(value)) {
      ASSERT_EQ(Type::narrow(splat(value))[0], bits);
      continue;
    }
    const double step =
        std::isinf(value_of(bits + 1)) ? value - value_of(bits - 1) : value_of(bits + 1) - value;
    const auto tie = static_cast<float>(value + step / 2);
    const Shorts rounded =
        Type::narrow(Floats{value, std::nextafter(tie, 0.0F), tie, as<float>(as<u32>(tie) + 1)});
    ASSERT_TRUE(rounded[0] == bits && rounded[1] == bits && rounded[2] == bits + bits % 2 &&
                rounded[3] == bits + 1)
        << bits;
  }
  EXPECT_TRUE(std::isnan(value_of(Type::narrow(splat(as<float>(0x7fffffffU)))[0])));
  EXPECT_TRUE(std::isnan(value_of(Type::narrow(splat(as<float>(0x7f800001U)))[0])));
}

TEST(CpuVector, Float16ConvertsExactlyAndRoundsToEven) {
  check_conversions<Float16>(FOVEATE_FLOAT16);
}

TEST(CpuVector, Bfloat16ConvertsExactlyAndRoundsToEven) {
  check_conversions<Bfloat16>(FOVEATE_BFLOAT16);
}

TEST(CpuVector, Float8WidensExactly) {
  for (u32 bits = 0; bits <= 0xff; ++bits) {
    const float value = Float8::widen(Bytes{} + static_cast<signed char>(bits))[0];
    const double expected = test::Format(FOVEATE_FLOAT8_E4M3).value_of(bits);
    EXPECT_TRUE(std::isnan(expected) ? std::isnan(value) : value == expected) << bits;
  }
}

TEST(CpuVector, TheHyperbolicTangentIsAccurateAtEverySize) {
  for (int step = -60000; step < 8000; ++step) {
    const float size = std::exp2(static_cast<float>(step) * 1e-3F);
    for (const float x : {size, -size}) {
      ASSERT_NEAR(hyperbolic_tangent(splat(x))[0] / std::tanh(double{x}), 1, 3e-7) << x;
    }
  }
  const Floats special = hyperbolic_tangent(Floats{0, kInfinity, -kInfinity, std::nanf("")});
  EXPECT_TRUE(special[0] == 0 && special[1] == 1 && special[2] == -1 && std::isnan(special[3]));
}

// Without a fused multiply-add, x * log2(e) is rounded, which costs as much as rounding x did.
TEST(CpuVector, TheExponentialIsAccurate) {
  for (int step = -68000; step < 2000; ++step) {
    const float x = static_cast<float>(step) * 1e-3F;
    ASSERT_NEAR(exponential(splat(x))[0] / std::exp(double{x}), 1, 2.4e-7 + 8e-8 * std::abs(x))
        << x;
  }
}

TEST(CpuVector, TheExponentialKeepsItsSpecialValues) {
  const Floats result = exponential(Floats{0, -kInfinity, -3e38F, as<float>(0x7fffffffU)});
  EXPECT_EQ(result[0], 1);
  EXPECT_EQ(result[1], 0);
  EXPECT_EQ(result[2], 0);
  EXPECT_TRUE(std::isnan(result[3]));
}

}  // namespace
}  // namespace foveate::cpu::under_test
