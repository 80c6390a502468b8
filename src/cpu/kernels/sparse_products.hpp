// The products of cpu/sparse_products.hpp, in blocks that fit the target's registers.
#pragma once

#include "cpu/kernels/vector_types.hpp"
#include "cpu/sparse_products.hpp"

namespace foveate::cpu::FOVEATE_TARGET {

constexpr int kBlockRows = kLanes == 16 ? 4 : 2;
constexpr int kBlockColumns = 4;

FOVEATE_INLINE float sum_of_lanes(Floats x) {
  using Quarter = float __attribute__((vector_size(16)));
  Quarter sum{};
  FOVEATE_UNROLL
  for (i64 first = 0; first < kLanes; first += 4) {
    sum += load<Quarter>(reinterpret_cast<const float*>(&x) + first);
  }
  return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

// A block at the edge repeats the last column.
template <int kRows>
FOVEATE_INLINE void find_block_of_dots(const SparseDots& job, int row, int column) {
  const int last = job.columns - 1 - column;
  Floats sums[kRows][kBlockColumns] = {};
  for (int at = 0; at < job.depth; at += kLanes) {
    FOVEATE_UNROLL
    for (int j = 0; j < kBlockColumns; ++j) {
      const Floats right = load(job.right[column + (j < last ? j : last)] + at);
      FOVEATE_UNROLL
      for (int i = 0; i < kRows; ++i) sums[i][j] += load(job.left[row + i] + at) * right;
    }
  }
  FOVEATE_UNROLL
  for (int i = 0; i < kRows; ++i) {
    FOVEATE_UNROLL
    for (int j = 0; j < kBlockColumns; ++j) {
      if (j <= last) job.result[row + i][column + j] = sum_of_lanes(sums[i][j]);
    }
  }
}

inline void find_dots(const SparseDots& job) {
  for (int column = 0; column < job.columns; column += kBlockColumns) {
    int row = 0;
    for (; row + kBlockRows <= job.rows; row += kBlockRows) {
      find_block_of_dots<kBlockRows>(job, row, column);
    }
    for (; row < job.rows; ++row) find_block_of_dots<1>(job, row, column);
  }
}

template <int kRows, int kVectors>
FOVEATE_INLINE void add_block_of_sums(const SparseSums& job, int row, int column) {
  const i64 row_step = job.transposed ? 1 : job.weights.pitch;
  const i64 depth_step = job.transposed ? job.weights.pitch : 1;
  Floats sums[kRows][kVectors] = {};
  for (int at = 0; at < job.depth; ++at) {
    FOVEATE_UNROLL
    for (int i = 0; i < kRows; ++i) {
      const float weight = job.weights.data[(row + i) * row_step + at * depth_step];
      FOVEATE_UNROLL
      for (i64 j = 0; j < kVectors; ++j)
        sums[i][j] += weight * load(job.right[at] + column + j * kLanes);
    }
  }
  FOVEATE_UNROLL
  for (int i = 0; i < kRows; ++i) {
    FOVEATE_UNROLL
    for (i64 j = 0; j < kVectors; ++j) {
      float* to = job.result[row + i] + column + j * kLanes;
      store(to, load(to) + sums[i][j]);
    }
  }
}

template <int kVectors>
FOVEATE_INLINE void add_columns_of_sums(const SparseSums& job, int column) {
  int row = 0;
  for (; row + kBlockRows <= job.rows; row += kBlockRows) {
    add_block_of_sums<kBlockRows, kVectors>(job, row, column);
  }
  for (; row < job.rows; ++row) add_block_of_sums<1, kVectors>(job, row, column);
}

inline void add_sums(const SparseSums& job) {
  int column = 0;
  for (; column + kBlockColumns * kLanes <= job.width; column += kBlockColumns * kLanes) {
    add_columns_of_sums<kBlockColumns>(job, column);
  }
  for (; column < job.width; column += kLanes) add_columns_of_sums<1>(job, column);
}

}  // namespace foveate::cpu::FOVEATE_TARGET
