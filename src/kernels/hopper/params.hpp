// The arguments of the Hopper kernels.
#pragma once

#include "kernels/common/tensors.hpp"
#include "rules/scores.hpp"
#include "schedule/scheduler.hpp"

namespace foveate::hopper {

using kernels::Strided;

// The copy engine's view of a tensor, for boxes of R rows. Its axes are (column, row in the box,
// box end, head, batch); the second has size R, the second and third both step by one row, and the
// address is R rows before the data. A box at (R - n, first + n) therefore covers the n rows from
// `first` and then runs off its axis. So loads are zero, and stores stop, at the end of a sequence
// wherever in the tensor that is.
struct alignas(64) TensorMap {
  u64 opaque[16];
};

struct ForwardParams {
  TensorMap q;
  TensorMap k;
  TensorMap v;
  TensorMap out_map;
  Strided<u16> out;
  Strided<float> lse;  // may be null
  schedule::Schedule schedule;
  rules::Scores scores;
  int group_size;  // query heads to a KV head
};

// What the query-gradient kernel leaves in the workspace for the key-gradient kernel.
struct RowStatistics {
  Strided<float> shift;
  Strided<float> delta;  // rowsum(dO * O) - dLSE
};

struct QueryGradientParams {
  TensorMap q;
  TensorMap k;
  TensorMap v;
  TensorMap dout_map;
  TensorMap out_map;
  Strided<const u16> out;
  Strided<const u16> dout;
  Strided<const float> lse;
  Strided<const float> dlse;  // may be null
  Strided<u16> dq;
  RowStatistics statistics;
  schedule::Schedule schedule;
  rules::Scores scores;
  int group_size;
};

struct KeyGradientParams {
  TensorMap q;
  TensorMap k;
  TensorMap v;
  TensorMap dout;
  Strided<u16> dk;
  Strided<u16> dv;
  RowStatistics statistics;
  schedule::Schedule schedule;
  rules::Scores scores;
  int group_size;
};

}  // namespace foveate::hopper
