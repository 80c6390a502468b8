// The arguments of the small kernels that run before and after attention, and what they share
// with it.
#pragma once

#include "kernels/common/tensors.hpp"
#include "rules/broadcast_view.hpp"
#include "rules/combine.hpp"
#include "schedule/score_tiles.hpp"

namespace foveate::kernels {

constexpr int kSmallKernelThreads = 256;
constexpr int kSmallKernelSharedBytes = 160;  // for CtaTeam

struct PrepareParams {
  schedule::Schedule schedules[2];  // one a CTA
};

// A row's weights are exp((x - top) * unit - log_sum), for the x that the kernels' softmax takes.
struct SavedStates {
  Strided<float> top;
  i64 to_log_sum;
};

// All but the first may be null.
struct Results {
  Strided<u16> out;  // an fp32 element passes as two
  Strided<float> lse;
  rules::BroadcastView sinks;
  Strided<char> residuals;
  SavedStates states;
  Strided<float> max_scores;
};

// What the later kernels make the weights again from.
struct Normalizers {
  Strided<const float> first;  // the states' tops, or else the LSE
  i64 to_log_sum;              // 0 for the LSE
  bool has_states;
  float unit;  // ScoreParams::unit_of
};

// The results of work items that have only a part of their keys, by WorkItem::split_result.
struct SplitResults {
  int* count;
  schedule::WorkItem* items;
  rules::SoftmaxState* states;
  float* values;  // not divided by the state's sum
  int rows;       // kept of each tile; no sequence owns more
  int columns;    // a multiple of 16

  FOVEATE_SHARED rules::SoftmaxState& state(int index, int row) const {
    return states[i64{index} * rows + row];
  }
  FOVEATE_SHARED float* row_of(int index, int row) const {
    return values + (i64{index} * rows + row) * columns;
  }
};

struct CombineParams {
  SplitResults split_results;
  Results results;
  int pack;
  int value_dim;
  float unit;  // ScoreParams::unit_of
};

// What the query-gradient kernel leaves in the workspace, as (batch, heads, rows).
struct RowStatistics {
  Strided<float> delta;  // rowsum(dO * O) - dLSE; 0 for padding
  i64 apart;             // A Shift's value and pivot follow, each this much further on.
};

// What the tangent pass takes beside q, k, v and their tangents. Only the first, the normalizers
// and dout are always there.
struct TangentOperands {
  Strided<const u16> out;  // an fp32 element passes as two
  Strided<const char> residuals;
  Normalizers normalizers;
  rules::BroadcastView sinks;
  rules::BroadcastView dsinks;
  rules::BroadcastView dbias;
  Strided<u16> dout;
  Strided<float> dlse;
};

struct BiasPartsParams {
  const float* parts;  // contiguous, with that shape
  schedule::ResultShape shape;
  rules::BroadcastView result;
  bool fp32;
};

struct SinkGradientParams {
  Normalizers normalizers;
  Strided<float> delta;
  rules::BroadcastView sinks;
  rules::BroadcastView dsinks;
  int batch;
  int rows;
};

}  // namespace foveate::kernels
