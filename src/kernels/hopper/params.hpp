// The arguments of the Hopper kernels.
#pragma once

#include "kernels/common/params.hpp"
#include "kernels/common/variant.hpp"
#include "rules/mask_summary.hpp"
#include "rules/pages.hpp"
#include "schedule/overlap.hpp"
#include "schedule/score_tiles.hpp"
#include "schedule/step.hpp"
#include "schedule/stream_k.hpp"

namespace foveate::hopper {

using kernels::RowStatistics;
using kernels::Strided;

// TMA's view of a tensor, for boxes of R rows. Its axes are the column, the row in the box (of size
// R), and the low and high digits of an offset in bytes. A box that starts R - n rows into its
// axis, at an offset as many rows before the data, covers n rows and then runs off the axis. So
// loads are zero, and stores stop, at the end of a sequence wherever in the tensor it is. Such an
// offset may be negative, and wraps around. The map's own address must be the tensor's: TMA touches
// it for boxes that lie outside.
struct alignas(64) TensorMap {
  static constexpr u64 kLowUnit = 16;
  static constexpr u64 kDigits = u64{1} << 30U;

  u64 opaque[16];
  i64 batch_bytes;
  i64 head_bytes;
  i64 row_bytes;
  // For PagedBlocks.
  int box_rows;
  int boxes_a_block;
  int blocks_a_warp;  // whose boxes its lanes hold
};

// What every kernel takes.
struct CommonParams {
  schedule::Schedule schedule;
  int group_size;  // query heads to a KV head
  kernels::ScoreParams scores;
  rules::BroadcastView mask_flags;  // of a staged mask's summary
  rules::BroadcastView mask_words;
  TensorMap bias;  // if staged
};

struct TmaInputs {
  TensorMap q;
  TensorMap k;
  TensorMap v;
};

// Strides are in bytes.
struct CpAsyncInputs {
  Strided<const char> q;
  Strided<const char> k;
  Strided<const char> v;
  rules::Pages pages;
};

struct ForwardParams {
  CommonParams common;
  CpAsyncInputs cp_async;
  kernels::Results results;
  kernels::SplitResults split_results;
  rules::BroadcastView value_scale;
  TmaInputs tma;
  TensorMap out;
  schedule::Step step;         // if given, it has the table
  Strided<const char> q_rope;  // the columns that follow `q_bytes`, wherever they lie
  int q_bytes;
};

struct DecodeParams {
  bool combines;  // this is the second launch
  schedule::StreamKSchedule stream_k;
  CpAsyncInputs inputs;
  kernels::SplitResults split_results;  // without a count or items
  kernels::Results results;
  rules::BroadcastView value_scale;
  kernels::ScoreParams scores;
  schedule::Step step;
};

// What the row statistics come from, and where they go.
struct RowOperands {
  Strided<const u16> out;
  Strided<const char> residuals;  // may be null
  Strided<const u16> dout;
  kernels::Normalizers normalizers;
  Strided<const float> dlse;  // may be null
  RowStatistics statistics;
};

// dQ in fp32, while key tiles add to it. A slab is 16 queries, in the order of a warp's registers:
// four floats of each lane for each 8 columns.
struct QuerySums {
  static constexpr int kSlabRows = schedule::Overlap::kSlabRows;

  float* data;
  int heads;
  int slabs_a_head;
  int spacing;  // 1 if the batch is packed, where each sequence may end in a partial slab

  FOVEATE_SHARED static constexpr int columns(int head_dim) { return round_up(head_dim, 8); }

  FOVEATE_SHARED int slab(const rules::Sequence& sequence, int head, int token) const {
    return (sequence.batch * heads + head) * slabs_a_head + sequence.q.start / kSlabRows +
           spacing * sequence.index + token / kSlabRows;
  }

  template <int kHeadDim>
  FOVEATE_SHARED float* at(int slab, int column = 0) const {
    return data + (i64{slab} * columns(kHeadDim) + column) * kSlabRows;
  }
};

// dK or dV in fp32, while the parts of a query group make it. A key has `copies` sums, one after
// the other. They are in runs of 16 columns: four floats of each lane of a quad. The first runs lie
// in the result's own row, as many as fit there, and the others in the workspace.
struct KeySums {
  static constexpr int kRun = 16;

  Strided<u16> result;
  Strided<float> rest;
  int copies;
  float factor;  // of each part

  FOVEATE_SHARED static constexpr int floats(int dim) { return round_up(dim, kRun); }
  FOVEATE_SHARED static constexpr int floats_in_result(int dim) { return dim / 2 / kRun * kRun; }
  FOVEATE_SHARED static constexpr i64 floats_in_rest(int dim, int copies) {
    return i64{copies} * floats(dim) - floats_in_result(dim);
  }
};

struct GroupSplit {
  int parts;
  KeySums dk;
  KeySums dv;
};

// Those of the pre- and postprocess. Unless the key-gradient kernel is fused, only `rows` is used.
struct PrePostOperands {
  RowOperands rows;
  QuerySums sums;
  Strided<u16> dq;
  float scale;
  schedule::Overlap overlap;
};

struct QueryGradientParams {
  CommonParams common;
  TmaInputs inputs;
  TensorMap dout_map;
  TensorMap out_map;
  RowOperands rows;
  Strided<u16> dq;
};

struct PrePostParams {
  schedule::Schedule schedule;
  PrePostOperands pre_post;
};

struct KeyGradientParams {
  CommonParams common;
  TmaInputs inputs;
  TensorMap dout;
  Strided<u16> dk;
  Strided<u16> dv;
  PrePostOperands pre_post;
  TensorMap dk_map;  // these two if fused
  TensorMap dv_map;
  GroupSplit split;
};

struct KeyPrePostParams {
  schedule::Schedule schedule;
  GroupSplit split;
};

struct ScoreOutputParams {
  CommonParams common;
  TmaInputs inputs;
  TensorMap dout;
  kernels::Normalizers normalizers;
  Strided<float> delta;
  rules::BroadcastView result;
  schedule::ResultShape shape;
  bool wide_stores;  // the result's rows are contiguous, and aligned to 16 bytes
  bool in_parts;     // then the result is fp32
};

struct TangentParams {
  CommonParams common;
  TmaInputs inputs;
  TmaInputs tangents;
  kernels::TangentOperands operands;
};

}  // namespace foveate::hopper
