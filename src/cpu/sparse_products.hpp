// The two matrix products of the CPU's sparse passes, which exist for each instruction set.
#pragma once

#include "base/math.hpp"

namespace foveate::cpu {

// The depth of a dot product and the width of a sum are multiples of this.
constexpr int kSparseColumns = 16;

struct FloatRows {
  float* data;
  i64 pitch;

  [[gnu::always_inline]] float* operator[](i64 row) const { return data + row * pitch; }
};

// result[i][j] = left[i] . right[j], with bits that depend on those two rows alone.
struct SparseDots {
  FloatRows result;
  FloatRows left;
  FloatRows right;
  int rows;
  int columns;
  int depth;
};

// result[i] += the sum over j of weights[i][j] * right[j], or of weights[j][i] if `transposed`.
struct SparseSums {
  FloatRows result;
  FloatRows weights;
  FloatRows right;
  int rows;
  int depth;
  int width;
  bool transposed = false;
};

struct SparseProducts {
  const char* name;
  void (*find_dots)(const SparseDots& job);
  void (*add_sums)(const SparseSums& job);
};

extern const SparseProducts kSparseGeneric;
extern const SparseProducts kSparseAvx2;  // these two exist on x86-64 only
extern const SparseProducts kSparseAvx512;

}  // namespace foveate::cpu
