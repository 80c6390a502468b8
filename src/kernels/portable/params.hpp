// The arguments of the portable kernels.
#pragma once

#include "kernels/common/params.hpp"
#include "kernels/common/variant.hpp"
#include "rules/mask_summary.hpp"
#include "rules/pages.hpp"
#include "schedule/score_tiles.hpp"

namespace foveate::portable {

using kernels::Strided;

// Inputs have their strides in bytes. Results have them in 16 bits, of which an fp32 takes two.
using Input = Strided<const char>;
using Result = Strided<u16>;

// A matrix's columns from `start` on, where they lie apart from the others.
struct LastColumns {
  Input input;
  int start;
};

// What every kernel takes.
struct CommonParams {
  schedule::Schedule schedule;
  int group_size;  // query heads to a KV head
  kernels::ScoreParams scores;
  rules::BroadcastView mask_flags;  // of a mask's summary
  rules::BroadcastView mask_words;
  Input q;
  Input k;
  Input v;
  Input dout;
  rules::Pages pages;
  i64 key_step;  // the bytes from one column of an unaligned cache to the next
  i64 value_step;
};

struct ForwardParams {
  CommonParams common;
  kernels::Results results;
  kernels::SplitResults split_results;
  rules::BroadcastView value_scale;
  LastColumns q_rope;
};

struct QueryGradientParams {
  CommonParams common;
  Input out;
  Input residuals;  // may be null
  kernels::Normalizers normalizers;
  Strided<const float> dlse;  // may be null
  Result dq;
  kernels::RowStatistics statistics;
  Strided<float> sums;  // of dQ, when fused
  bool post = false;    // this is the postprocess
};

struct KeyGradientParams {
  CommonParams common;
  Result dk;
  Result dv;
  kernels::RowStatistics statistics;
  Strided<float> sums;
};

struct TangentParams {
  CommonParams common;
  CommonParams tangents;  // the same, but for q, k and v
  kernels::TangentOperands operands;
};

// The weights, or the bias's gradient.
struct ScoreResult {
  rules::BroadcastView view;  // null if it isn't wanted
  schedule::ResultShape shape;
  bool in_parts;  // then it is fp32
};

struct ScoreOutputParams {
  CommonParams common;
  kernels::Normalizers normalizers;
  Strided<float> delta;
  ScoreResult result;
};

struct ShortBackwardParams {
  QueryGradientParams of_queries;
  Result dk;
  Result dv;
  ScoreResult dbias;
};

}  // namespace foveate::portable
