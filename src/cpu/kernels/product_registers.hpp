// The matrix product in vector registers: a block of rows by one line stays in them while the left
// operand is broadcast word by word. The including file supplies `product_step`.
#pragma once

#include "cpu/kernels/product.hpp"

namespace foveate::cpu::FOVEATE_TARGET {

constexpr int kUnit = 4;
constexpr bool kLeftByRows = false;
constexpr int kBlockRows = FOVEATE_REGISTERS == 32 ? 8 : 6;

struct ProductScope {};

// Sums start from 0 and join the result at the end, so a long sum is a sum of short ones.
template <Update kUpdate, int kRows>
FOVEATE_INLINE void multiply_block(const Product& product, int first_row, const float* factors) {
  fetch(product.ahead);
  const i64 row_stride = product.left.row_stride;
  const float* left = product.left.data + first_row * row_stride;
  const float* right = product.right.data;
  Floats low[kRows] = {};
  Floats high[kRows] = {};
  const int words = product.depth / kPerWord;
  if (words <= 0) __builtin_unreachable();  // or the sums would be kept in memory for that case
  for (int word = 0; word < words; ++word) {
    const Line line = load_line(right);
    FOVEATE_UNROLL
    for (int i = 0; i < kRows; ++i) {
      const Floats factor = splat(left[i * row_stride]);
      low[i] = product_step(factor, line.low, low[i]);
      high[i] = product_step(factor, line.high, high[i]);
    }
    left += product.left.depth_stride;
    right += product.right.stride;
  }
  FOVEATE_UNROLL
  for (int i = 0; i < kRows; ++i) {
    float* result = product.result.row(first_row + i);
    if constexpr (kUpdate == Update::kAccumulate) {
      low[i] = multiply_add(load(result), load(factors), low[i]);
      high[i] = multiply_add(load(result + kLanes), load(factors + kLanes), high[i]);
    }
    store_line(result, {low[i], high[i]});
  }
}

template <Update kUpdate>
[[gnu::noinline]] void multiply_run(const Product& given, const float* factors) {
  const Product product = given;  // a copy that no store can alias
  // Whole blocks, as long as they leave a multiple of kUnit.
  constexpr int kRun = kBlockRows % kUnit == 0 ? kBlockRows : 2 * kBlockRows;
  const int blocked = product.rows / kRun * kRun;
  int row = 0;
  for (; row < blocked; row += kBlockRows)
    multiply_block<kUpdate, kBlockRows>(product, row, factors);
  for (; row < product.rows; row += kUnit) multiply_block<kUpdate, kUnit>(product, row, factors);
}

// A running sum's error grows with its length, so a deep product is a sum of shallow ones.
template <Update kUpdate>
void multiply(Product product, const float* factors = nullptr) {
  constexpr int kMostWords = 128;  // up to here, one run is accurate enough, and a little faster
  constexpr int kRunWords = 64;
  if (product.depth <= kMostWords * kPerWord) return multiply_run<kUpdate>(product, factors);
  float ones[kPanel];
  fill(ones, kPanel, 1);
  int rest = product.depth;
  product.depth = kRunWords * kPerWord;
  multiply_run<kUpdate>(product, factors);
  while ((rest -= product.depth) > 0) {
    product.left.data += kRunWords * product.left.depth_stride;
    product.right = product.right.from(kRunWords, 0);
    product.depth = lesser(product.depth, rest);
    multiply_run<Update::kAccumulate>(product, ones);
  }
}

inline i64 multiply_in_registers(int rounds) {
  constexpr int kSums = 2 * kBlockRows;
  const volatile float unknown = 0;
  const Floats factor = splat(unknown);
  Floats sums[kSums];
  FOVEATE_UNROLL
  for (Floats& sum : sums) sum = splat(unknown);
  for (int round = 0; round < rounds; ++round) {
    FOVEATE_UNROLL
    for (Floats& sum : sums) sum = product_step(sum, factor, sum);
  }
  FOVEATE_UNROLL
  for (const Floats& sum : sums) keep(sum);
  return i64{rounds} * kSums * kLanes * kPerWord;
}

}  // namespace foveate::cpu::FOVEATE_TARGET
