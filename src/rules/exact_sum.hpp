// A sum of floats whose bits don't depend on the order of its terms. Each term goes, as a whole
// number, to the one of 16 integers that stands for its range of exponents.
#pragma once

#include "base/math.hpp"

namespace foveate::rules {

struct ExactSum {
  static constexpr int kFiniteParts = 16;
  static constexpr u32 kExponents = 256 / kFiniteParts;

  // Below 2^39, so that a part has room for 2^24 of its largest terms.
  struct Term {
    int part;
    i64 value;
  };

  // The last counts positive infinities in its lower half, and negative ones in its upper. NaN
  // counts as both.
  i64 parts[kFiniteParts + 1];

  // Takes the bits of a float.
  FOVEATE_SHARED static constexpr Term term_of(u32 bits) {
    const u32 exponent = bits >> 23U & 255U;
    const u32 fraction = bits & 0x7fffffU;
    const bool negative = bits >> 31U != 0;
    const u64 digits = exponent == 0 ? 2 * fraction : fraction | 0x800000U;
    const auto size = static_cast<i64>(digits << exponent % kExponents);
    if (exponent < 255) return {static_cast<int>(exponent / kExponents), negative ? -size : size};
    return {kFiniteParts, fraction != 0 ? kUpper + 1 : negative ? kUpper : 1};
  }

  FOVEATE_SHARED float total(float infinity) const {
    double sum = 0;
    double unit = 0x1p-150;
    for (int part = 0; part < kFiniteParts; ++part) {
      sum += static_cast<double>(parts[part]) * unit;
      unit *= 1U << kExponents;
    }
    const i64 counts = parts[kFiniteParts];
    return static_cast<float>(sum) + (counts % kUpper != 0 ? infinity : 0) -
           (counts / kUpper != 0 ? infinity : 0);
  }

 private:
  static constexpr i64 kUpper = i64{1} << 32U;
};

}  // namespace foveate::rules
