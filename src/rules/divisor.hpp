// Division by a number that is known only at launch, without a GPU's slow division.
#pragma once

#include "base/math.hpp"

namespace foveate::rules {

// Rounds down, as Python does.
struct Divisor {
  int value;  // positive
  u32 multiplier;
  u32 shift;

  FOVEATE_SHARED static constexpr Divisor of(int value) {
    u32 shift = 0;
    while (u64{1} << shift < static_cast<u64>(value)) ++shift;
    return {value, static_cast<u32>(ceil_div<u64>(u64{1} << (31 + shift), value)), shift};
  }

  // For an `x` that isn't negative.
  FOVEATE_SHARED constexpr int count_in(int x) const {
    const u32 doubled = 2 * static_cast<u32>(x);
    return static_cast<int>(static_cast<u32>(u64{doubled} * multiplier >> 32U) >> shift);
  }

  FOVEATE_SHARED constexpr int quotient(int x) const {
    const int sign = x >> 31;
    return count_in(x ^ sign) ^ sign;
  }

  FOVEATE_SHARED constexpr int remainder(int x) const {
    return static_cast<int>(static_cast<u32>(x) - static_cast<u32>(quotient(x)) * value);
  }
};

}  // namespace foveate::rules
