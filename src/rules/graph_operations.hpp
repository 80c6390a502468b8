// The operations of an expression graph. Each has a result for any input, as hidden scores are
// computed too. Integers wrap around, and the rest follows PyTorch.
#pragma once

#include "base/math.hpp"
#include "rules/divisor.hpp"

namespace foveate::rules {

// `Math` has the back end's abs(), fma(), floor(), exp(), exp2(), log(), log2(), tanh(), sqrt(),
// reciprocal(), divide() and infinity(). A template takes an int or an i64, and a float if no
// overload does.
template <class Math>
struct GraphOperations {
  template <class T>
  using Bits = Either<sizeof(T) == 8, u64, u32>;

  template <class T>
  FOVEATE_SHARED static T add(T a, T b) {
    return static_cast<T>(static_cast<Bits<T>>(a) + static_cast<Bits<T>>(b));
  }
  template <class T>
  FOVEATE_SHARED static T sub(T a, T b) {
    return static_cast<T>(static_cast<Bits<T>>(a) - static_cast<Bits<T>>(b));
  }
  template <class T>
  FOVEATE_SHARED static T mul(T a, T b) {
    return static_cast<T>(static_cast<Bits<T>>(a) * static_cast<Bits<T>>(b));
  }
  template <class T>
  FOVEATE_SHARED static T neg(T a) {
    return sub(T{0}, a);
  }
  template <class T>
  FOVEATE_SHARED static T abs(T a) {
    return a < 0 ? neg(a) : a;
  }
  template <class T>
  FOVEATE_SHARED static T min(T a, T b) {
    return lesser(a, b);
  }
  template <class T>
  FOVEATE_SHARED static T max(T a, T b) {
    return greater(a, b);
  }

  FOVEATE_SHARED static float add(float a, float b) { return a + b; }
  FOVEATE_SHARED static float sub(float a, float b) { return a - b; }
  FOVEATE_SHARED static float mul(float a, float b) { return Math::rounded_product(a, b); }
  FOVEATE_SHARED static float neg(float a) { return -a; }
  FOVEATE_SHARED static float abs(float a) { return Math::abs(a); }
  FOVEATE_SHARED static float min(float a, float b) { return is_nan(b) ? b : lesser(a, b); }
  FOVEATE_SHARED static float max(float a, float b) { return is_nan(b) ? b : greater(a, b); }

  // A divisor of 0 gives 0.
  template <class T>
  FOVEATE_SHARED static T floor_div(T a, T b) {
    if (b == 0 || b == -1) return mul(a, b);
    const T quotient = a / b;
    return quotient * b != a && (a < 0) != (b < 0) ? quotient - 1 : quotient;
  }
  template <class T>
  FOVEATE_SHARED static T mod(T a, T b) {
    return b == 0 ? 0 : sub(a, mul(floor_div(a, b), b));
  }
  FOVEATE_SHARED static int floor_div(int a, const Divisor& b) { return b.quotient(a); }
  FOVEATE_SHARED static int mod(int a, const Divisor& b) { return b.remainder(a); }

  template <class T>
  FOVEATE_SHARED static T shift_left(T a, T b) {
    if (static_cast<Bits<T>>(b) >= 8 * sizeof(T)) return 0;
    return static_cast<T>(static_cast<Bits<T>>(a) << b);
  }
  template <class T>
  FOVEATE_SHARED static T shift_right(T a, T b) {
    return a >> lesser<Bits<T>>(b, 8 * sizeof(T) - 1);
  }

  // These and the comparisons take bools too.
  template <class T>
  FOVEATE_SHARED static T bit_and(T a, T b) {
    return a & b;
  }
  template <class T>
  FOVEATE_SHARED static T bit_or(T a, T b) {
    return a | b;
  }
  template <class T>
  FOVEATE_SHARED static T bit_xor(T a, T b) {
    return a ^ b;
  }
  template <class T>
  FOVEATE_SHARED static T bit_not(T a) {
    return ~a;
  }
  FOVEATE_SHARED static bool bit_not(bool a) { return !a; }

  template <class T>
  FOVEATE_SHARED static bool lt(T a, T b) {
    return a < b;
  }
  template <class T>
  FOVEATE_SHARED static bool le(T a, T b) {
    return a <= b;
  }
  template <class T>
  FOVEATE_SHARED static bool eq(T a, T b) {
    return a == b;
  }
  template <class T>
  FOVEATE_SHARED static bool ne(T a, T b) {
    return a != b;
  }
  template <class T>
  FOVEATE_SHARED static T where(bool condition, T a, T b) {
    return condition ? a : b;
  }

  template <class T>
  FOVEATE_SHARED static bool to_bool(T a) {
    return a != T{0};
  }
  template <class T>
  FOVEATE_SHARED static int to_int(T a) {
    return static_cast<int>(a);
  }
  template <class T>
  FOVEATE_SHARED static i64 to_long(T a) {
    return static_cast<i64>(a);
  }
  template <class T>
  FOVEATE_SHARED static float to_float(T a) {
    return static_cast<float>(a);
  }
  FOVEATE_SHARED static int to_int(float a) {
    return is_nan(a) ? 0 : static_cast<int>(clamped(a, -0x1p31F, 0x1.fffffep30F));
  }
  FOVEATE_SHARED static i64 to_long(float a) {
    return is_nan(a) ? 0 : static_cast<i64>(clamped(a, -0x1p63F, 0x1.fffffep62F));
  }

  FOVEATE_SHARED static float div(float a, float b) { return Math::divide(a, b); }
  // For a quotient that nothing rounds or compares, which may then be off in its last bits.
  FOVEATE_SHARED static float quick_div(float a, float b) { return mul(a, Math::reciprocal(b)); }
  FOVEATE_SHARED static float floor(float a) { return Math::floor(a); }
  FOVEATE_SHARED static float exp(float a) { return Math::exp(a); }
  FOVEATE_SHARED static float exp2(float a) { return Math::exp2(a); }
  FOVEATE_SHARED static float log(float a) { return Math::log(a); }
  FOVEATE_SHARED static float log2(float a) { return Math::log2(a); }
  FOVEATE_SHARED static float sqrt(float a) { return Math::sqrt(a); }
  FOVEATE_SHARED static float tanh(float a) { return Math::tanh(a); }
  FOVEATE_SHARED static float sigmoid(float a) { return Math::reciprocal(1 + exp(-a)); }

  // Whole powers up to the 15th are multiplied out, and so exact if they fit a float. Of the higher
  // ones, only those of a power of 2 can.
  FOVEATE_SHARED static float pow(float a, float b) {
    const auto whole = static_cast<int>(b > 0 ? lesser(b, 15.F) : 0);
    float product = 1;
    float square = abs(a);
    for (int bit = 1; bit < 16; bit *= 2, square *= square) {
      product *= (whole & bit) != 0 ? square : 1;
    }
    const float size = b == to_float(whole) || abs(a) == 1 ? product : exp2(b * log2(abs(a)));
    const float odd = b - 2 * floor(b / 2);
    const float sign = odd == 0 ? 1 : odd == 1 ? -1 : 0 * Math::infinity();
    return a < 0 ? sign * size : size;
  }

  // Abramowitz and Stegun's 7.1.26, which is within 1.5e-7.
  FOVEATE_SHARED static float erf(float a) {
    const float t = Math::reciprocal(Math::fma(0.3275911F, abs(a), 1));
    float series = Math::fma(1.061405429F, t, -1.453152027F);
    series = Math::fma(Math::fma(series, t, 1.421413741F), t, -0.284496736F);
    const float size = Math::fma(-t * Math::fma(series, t, 0.254829592F), exp(-a * a), 1);
    return a < 0 ? -size : size;
  }

  // The chain rule's product. An input that doesn't move gives 0, even where the slope is infinite.
  FOVEATE_SHARED static float chain(float derivative, float slope) {
    return derivative == 0 ? 0 : derivative * slope;
  }

 private:
  FOVEATE_SHARED static bool is_nan(float a) { return a != a; }
};

}  // namespace foveate::rules
