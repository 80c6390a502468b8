// The arguments of the Hopper kernels.
#pragma once

#include "kernels/common/params.hpp"
#include "kernels/common/variant.hpp"
#include "rules/mask_summary.hpp"
#include "rules/pages.hpp"
#include "schedule/squares.hpp"

namespace foveate::hopper {

using kernels::RowStatistics;
using kernels::Strided;

// The copy engine's view of a tensor, for boxes of R rows. Its axes are the column, the row in the
// box (of size R), and the low and high digits of an offset in bytes. A box that starts R - n rows
// into its axis, at an offset as many rows before the data, covers n rows and then runs off the
// axis. So loads are zero, and stores stop, at the end of a sequence wherever in the tensor it is.
// Such an offset may be negative, and wraps around. The map's own address must be the tensor's:
// the engine touches it for boxes that lie outside.
struct alignas(64) TensorMap {
  static constexpr u64 kLowUnit = 16;
  static constexpr u64 kDigits = u64{1} << 30U;

  u64 opaque[16];
  i64 batch_bytes;
  i64 head_bytes;
  i64 row_bytes;
};

// What every kernel takes.
struct CommonParams {
  schedule::Schedule schedule;
  int group_size;  // query heads to a KV head
  kernels::ScoreParams scores;
  rules::Plane mask_flags;  // of a staged mask's summary
  rules::Plane mask_words;
  TensorMap bias;  // if staged
};

struct BoxedInputs {
  TensorMap q;
  TensorMap k;
  TensorMap v;
};

// Strides are in bytes.
struct GatheredInputs {
  Strided<const char> q;
  Strided<const char> k;
  Strided<const char> v;
  rules::Pages pages;
};

struct ForwardParams {
  CommonParams common;
  GatheredInputs gathered;
  kernels::Results results;
  kernels::Partials partials;
  rules::Plane value_scale;
  BoxedInputs boxed;
  TensorMap out;
};

struct QueryGradientParams {
  CommonParams common;
  BoxedInputs inputs;
  TensorMap dout_map;
  TensorMap out_map;
  Strided<const u16> out;
  Strided<const u16> dout;
  Strided<const float> lse;
  Strided<const float> dlse;  // may be null
  Strided<u16> dq;
  RowStatistics statistics;
};

struct KeyGradientParams {
  CommonParams common;
  BoxedInputs inputs;
  TensorMap dout;
  Strided<u16> dk;
  Strided<u16> dv;
  RowStatistics statistics;
};

struct SquaresParams {
  CommonParams common;
  BoxedInputs inputs;
  TensorMap dout;
  Strided<const float> lse;
  Strided<float> delta;
  rules::Plane result;
  schedule::ResultShape shape;
  bool wide_stores;  // the result's rows are contiguous, and aligned to 16 bytes
};

}  // namespace foveate::hopper
