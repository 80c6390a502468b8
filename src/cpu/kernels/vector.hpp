// Arithmetic and shuffles, built on the target's primitives.
#pragma once

#include <utility>

#include "cpu/kernels/vector_types.hpp"

namespace foveate::cpu::FOVEATE_TARGET {

constexpr i64 kCacheLine = 64;
constexpr float kInfinity = __builtin_inff();
constexpr std::make_integer_sequence<int, kLanes> kEachLane;

template <int... kLane>
FOVEATE_INLINE Floats splat(float x, std::integer_sequence<int, kLane...> /*lanes*/) {
  return Floats{(static_cast<void>(kLane), x)...};
}
FOVEATE_INLINE Floats splat(float x) { return splat(x, kEachLane); }

FOVEATE_INLINE Floats magnitude(Floats x) { return as<Floats>(as<Bits>(x) & 0x7fffffffU); }

// e^x as whole * 2^fraction, with the fraction within 1/2 of 0.
struct Exponent {
  Floats whole;  // a power of two
  Floats fraction;
};

FOVEATE_INLINE Exponent split_exponent(Floats x) {
  // Adding this rounds to an integer and leaves it, with the exponent's bias, in the low bits.
  const Floats rounder = splat(0x1.8p23F + 127);
  const Floats log2e = splat(1.4426950408889634F);
  const Floats shifted = multiply_add(x, log2e, rounder);
  return {as<Floats>(as<Bits>(shifted) << 23U), multiply_add(x, log2e, rounder - shifted)};
}

// e^x for x < 88, to about two units of rounding. NaN stays NaN, and e^0 is exactly 1. Results
// under 1e-30 are 0, which keeps subnormals, slow on many machines, out of the products.
FOVEATE_INLINE Floats exponential(Floats x) {
  const auto [whole, fraction] = split_exponent(x);
  // The minimax polynomial for 2^f on [-1/2, 1/2] among those that are 1 at 0.
  Floats power = splat(0.00132647273F);
  power = multiply_add(power, fraction, splat(0.00967151299F));
  power = multiply_add(power, fraction, splat(0.0555073358F));
  power = multiply_add(power, fraction, splat(0.240222424F));
  power = multiply_add(power, fraction, splat(0.693147004F));
  power = multiply_add(power, fraction, splat(1));
  return x < -69.0F ? Floats{} : power * whole;
}

// To a few units of rounding, near 0 too: it is m / (m + 2), with m = e^2x - 1 free of
// cancellation.
FOVEATE_INLINE Floats hyperbolic_tangent(Floats x) {
  constexpr float kSaturated = 10;
  x = x > kSaturated ? splat(kSaturated) : x;
  x = x < -kSaturated ? splat(-kSaturated) : x;
  const auto [whole, fraction] = split_exponent(x + x);
  // The minimax polynomial for (2^f - 1) / f on [-1/2, 1/2].
  Floats ratio = splat(0.000154035079F);
  ratio = multiply_add(ratio, fraction, splat(0.00133907353F));
  ratio = multiply_add(ratio, fraction, splat(0.00961823761F));
  ratio = multiply_add(ratio, fraction, splat(0.0555035733F));
  ratio = multiply_add(ratio, fraction, splat(0.240226492F));
  ratio = multiply_add(ratio, fraction, splat(0.693147182F));
  const Floats less_one = multiply_add(ratio * fraction, whole, whole - 1.0F);
  return less_one / (less_one + 2.0F);
}

FOVEATE_INLINE Line exponential_less(Line x, Line offset) {
  return {exponential(x.low - offset.low), exponential(x.high - offset.high)};
}

// Sees two vectors as the rows of 2 x 2 matrices of kBlock lanes, and transposes those.
template <int kBlock, int... kLane>
FOVEATE_INLINE Line exchange(Floats a, Floats b, std::integer_sequence<int, kLane...> /*lanes*/) {
  return {__builtin_shufflevector(a, b, (kLane & kBlock ? kLanes + kLane - kBlock : kLane)...),
          __builtin_shufflevector(a, b, (kLane & kBlock ? kLanes + kLane : kLane + kBlock)...)};
}

template <int kBlock = kLanes / 2>
FOVEATE_INLINE void transpose_square(Floats* rows) {
  FOVEATE_UNROLL
  for (int i = 0; i < kLanes; ++i) {
    if ((i & kBlock) != 0) continue;
    const Line swapped = exchange<kBlock>(rows[i], rows[i + kBlock], kEachLane);
    rows[i] = swapped.low;
    rows[i + kBlock] = swapped.high;
  }
  if constexpr (kBlock > 1) transpose_square<kBlock / 2>(rows);
}

// Within each four lanes: the sums of a's two pairs, then those of b's.
template <int... kLane>
FOVEATE_INLINE Floats sum_pairs(Floats a, Floats b, std::integer_sequence<int, kLane...> /*all*/) {
  constexpr auto kFirst = [](int lane) {
    return lane / 4 * 4 + lane % 2 * 2 + (lane & 2) * kLanes / 2;
  };
  return __builtin_shufflevector(a, b, kFirst(kLane)...) +
         __builtin_shufflevector(a, b, (kFirst(kLane) + 1)...);
}

// Lane i of the result is the sum of the lanes of vectors[i]. Overwrites the vectors.
template <int kBlock = 1>
FOVEATE_INLINE Floats sum_each(Floats* vectors) {
  if constexpr (kBlock == kLanes) {
    return vectors[0];
  } else {
    FOVEATE_UNROLL
    for (int i = 0; i < kLanes; i += 2 * kBlock) {
      if constexpr (kBlock < 4) {
        vectors[i] = sum_pairs(vectors[i], vectors[i + kBlock], kEachLane);
      } else {
        const Line swapped = exchange<kBlock>(vectors[i], vectors[i + kBlock], kEachLane);
        vectors[i] = swapped.low + swapped.high;
      }
    }
    return sum_each<2 * kBlock>(vectors);
  }
}

// Gives each lane the maximum of the lanes that equal it modulo kPeriod.
template <int kPeriod>
FOVEATE_INLINE Floats maximum_modulo(Floats x) {
  if constexpr (kPeriod >= kLanes) {
    return x;
  } else {
    const Line swapped = exchange<kPeriod>(x, x, kEachLane);
    return maximum_modulo<2 * kPeriod>(maximum(swapped.low, swapped.high));
  }
}

// Words are 32 bits: an fp32 or two bf16. Both are held as float, and only moved as such.
struct Matrix {
  float* data;
  i64 stride;

  float* row(i64 index) const { return data + index * stride; }
  Matrix from(i64 first_row, i64 first_column) const {
    return {row(first_row) + first_column, stride};
  }
};

// `rows` and `columns` are those of the source, and multiples of kLanes.
[[gnu::noinline]] inline void transpose(Matrix from, int rows, int columns, Matrix to) {
  for (int i = 0; i < rows; i += kLanes) {
    for (int j = 0; j < columns; j += kLanes) {
      Floats square[kLanes];
      FOVEATE_UNROLL
      for (int n = 0; n < kLanes; ++n) square[n] = load(from.row(i + n) + j);
      transpose_square(square);
      FOVEATE_UNROLL
      for (int n = 0; n < kLanes; ++n) store(to.row(j + n) + i, square[n]);
    }
  }
}

inline void fill(float* to, i64 count, float value) {
  for (i64 i = 0; i < count; i += kLanes) store(to + i, splat(value));
}

// Makes the compiler compute a value that nothing reads.
template <class Vector>
FOVEATE_INLINE void keep(Vector value) {
  [[maybe_unused]] const volatile Vector kept = value;
}

}  // namespace foveate::cpu::FOVEATE_TARGET
