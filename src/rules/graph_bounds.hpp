// Interval arithmetic for a graph's nodes. It settles most blocks of a mask without a look at their
// scores.
#pragma once

#include "rules/divisor.hpp"

namespace foveate::rules {

// Holds all of a node's values in a block. A float counts by its bits, so its bounds say only
// whether it varies.
struct Bounds {
  i64 low = 0;
  i64 high = 0;

  template <class T>
  FOVEATE_SHARED static constexpr Bounds only(T value) {
    return {value, value};
  }
  FOVEATE_SHARED static constexpr Bounds only(float value) {
    return only(__builtin_bit_cast(u32, value));
  }
  FOVEATE_SHARED static constexpr Bounds only(Divisor divisor) { return only(divisor.value); }

  template <class T>
  FOVEATE_SHARED static constexpr Bounds any(T) {
    return {-0x7FFFFFFFFFFFFFFF - 1, 0x7FFFFFFFFFFFFFFF};
  }
  FOVEATE_SHARED static constexpr Bounds any(int) { return {-0x7FFFFFFF - 1, 0x7FFFFFFF}; }
  FOVEATE_SHARED static constexpr Bounds any(bool) { return {0, 1}; }

  FOVEATE_SHARED static constexpr Bounds of(Range positions) {
    return {positions.begin, positions.end - 1};
  }
  FOVEATE_SHARED static constexpr Bounds truth(bool always, bool never) {
    return {always ? 1 : 0, never ? 0 : 1};
  }

  FOVEATE_SHARED constexpr bool varies() const { return low != high; }
  FOVEATE_SHARED constexpr bool within(Bounds other) const {
    return low >= other.low && high <= other.high;
  }
  FOVEATE_SHARED constexpr Bounds with(Bounds other) const {
    return {lesser(low, other.low), greater(high, other.high)};
  }
};

// How a node's bounds follow from those of its inputs. An input that it lacks counts as 0.
enum class BoundsRule : int {
  kNone,
  kSame,
  kMin,
  kMax,
  kLt,
  kLe,
  kEq,
  kNe,
  kWhere,
  // These need inputs that fit in an int, so that nothing here overflows.
  kAdd,
  kSub,
  kMul,
  kNeg,
  kAbs,
  kFloorDiv,
  kMod,
};

FOVEATE_SHARED constexpr Bounds bounds_of_division(BoundsRule rule, Bounds a, Bounds b) {
  if (b.varies() || b.low <= 0) return Bounds::any(i64{});
  const auto quotient = [divisor = static_cast<int>(b.low)](i64 wide) {
    const auto x = static_cast<int>(wide);
    return x < 0 ? ~(~x / divisor) : x / divisor;
  };
  const Bounds quotients{quotient(a.low), quotient(a.high)};
  if (rule == BoundsRule::kFloorDiv) return quotients;
  const i64 taken = quotients.low * b.low;
  return quotients.varies() ? Bounds{0, b.low - 1} : Bounds{a.low - taken, a.high - taken};
}

// Of the result before it wraps around.
FOVEATE_SHARED constexpr Bounds bounds_by_rule(BoundsRule rule, Bounds a, Bounds b, Bounds c) {
  if (rule >= BoundsRule::kAdd && !a.with(b).within(Bounds::any(0))) return Bounds::any(i64{});
  const bool equal = !a.with(b).varies();
  const bool apart = a.high < b.low || b.high < a.low;
  // clang-format off
  switch (rule) {
    case BoundsRule::kSame:  return a;
    case BoundsRule::kMin:   return {lesser(a.low, b.low), lesser(a.high, b.high)};
    case BoundsRule::kMax:   return {greater(a.low, b.low), greater(a.high, b.high)};
    case BoundsRule::kLt:    return Bounds::truth(a.high < b.low, b.high <= a.low);
    case BoundsRule::kLe:    return Bounds::truth(a.high <= b.low, b.high < a.low);
    case BoundsRule::kEq:    return Bounds::truth(equal, apart);
    case BoundsRule::kNe:    return Bounds::truth(apart, equal);
    case BoundsRule::kWhere: return a.varies() ? b.with(c) : a.low != 0 ? b : c;
    case BoundsRule::kAdd:   return {a.low + b.low, a.high + b.high};
    case BoundsRule::kSub:   return {a.low - b.high, a.high - b.low};
    case BoundsRule::kNeg:   return {-a.high, -a.low};
    case BoundsRule::kAbs:   return {greater<i64>(greater(a.low, -a.high), 0), greater(-a.low, a.high)};
    case BoundsRule::kMul:
      return Bounds::only(a.low * b.low).with(Bounds::only(a.low * b.high))
          .with(Bounds::only(a.high * b.low)).with(Bounds::only(a.high * b.high));
    case BoundsRule::kFloorDiv:
    case BoundsRule::kMod:   return bounds_of_division(rule, a, b);
    default:                 return Bounds::any(i64{});
  }
  // clang-format on
}

// `sample` is the node's value at any one of the block's scores, and the rest are its inputs.
template <class T>
FOVEATE_SHARED constexpr Bounds bounds_of(BoundsRule rule, T sample, Bounds a = {}, Bounds b = {},
                                          Bounds c = {}, Bounds d = {}) {
  if (!a.varies() && !b.varies() && !c.varies() && !d.varies()) return Bounds::only(sample);
  const Bounds found = bounds_by_rule(rule, a, b, c);
  return found.within(Bounds::any(sample)) ? found : Bounds::any(sample);
}

}  // namespace foveate::rules
