// The tensors and options of sparse attention or of an indexer, as every back end takes them.
#pragma once

#include "rules/built_in.hpp"
#include "rules/rank.hpp"
#include "rules/sparse_lists.hpp"
#include "rules/view.hpp"

namespace foveate::rules {

// Of an fp32 tensor.
FOVEATE_SHARED float& float_at(const View& view, int batch, int row, int head, int column = 0) {
  return reinterpret_cast<float*>(view.data)[batch * view.batch_stride + row * view.row_stride +
                                             head * view.head_stride + column * view.dim_stride];
}

// A key as DeepSeek-V3.2's caches hold it: the values in e4m3, an fp32 factor for each 128 of them,
// and the other columns in bfloat16.
struct ScaledRow {
  static constexpr int kSharing = 128;

  int head_dim;
  int value_dim;

  FOVEATE_SHARED constexpr int factor_byte(int column) const {
    return value_dim + column / kSharing * 4;
  }
  FOVEATE_SHARED constexpr int wide_byte(int column) const {
    return factor_byte(value_dim) + 2 * (column - value_dim);
  }
  FOVEATE_SHARED constexpr int bytes() const { return wide_byte(head_dim); }
};

// How an indexer orders a query's entries. The higher is kept, and of equal ones the earlier.
struct Ranking {
  int always_first = 0;
  int always_last = 0;

  // `score` is the bits of an fp32. A NaN comes before every number, so that it shows.
  FOVEATE_SHARED static constexpr u32 order_of(u32 score) {
    return lesser(static_cast<u32>(rank_of(score, 0, false) >> 32U), ~1U);
  }
  FOVEATE_SHARED constexpr u32 order_of(u32 score, int entry, int entries) const {
    return forces(entry, entries) ? ~0U : order_of(score);
  }
  FOVEATE_SHARED constexpr bool forces(int entry, int entries) const {
    return entry < always_first || entry >= entries - always_last;
  }

  // The bits of a score that has this order.
  FOVEATE_SHARED static constexpr u32 score_of(u32 order) {
    constexpr u32 kSign = 0x80000000U;
    constexpr u32 kMinusInfinity = 0xff800000U;
    return order == 0 ? kMinusInfinity : order >= kSign ? order - kSign : kSign | (kSign - order);
  }
};

// A group is the heads that share both a list and a KV head.
struct SparseOperands {
  Queries queries;
  Pages pages;
  KeyLists lists;  // for an indexer's backward pass, its peaks
  int batch_entries = 0;
  int heads = 0;
  int kv_heads = 0;
  int groups = 0;
  int head_dim = 0;
  int value_dim = 0;  // 0 for an indexer

  View q;
  View k;
  View dq;
  View dk;

  // Attention's.
  float scale = 1;
  Capture softcap;
  View v;  // k, if the values are its first columns
  View out;
  View lse;
  View mass;
  View dout;
  View dlse;
  View dv;
  BroadcastView k_scale;
  BroadcastView v_scale;
  BroadcastView sinks;
  BroadcastView dsinks;

  // An indexer's.
  Ranking ranking;
  View weights;
  View key_factors;
  View scores;
  KeyLists peaks;
  View dscores;
  View dweights;

  FOVEATE_SHARED constexpr int rows_q() const { return queries.batch.q.rows; }
  FOVEATE_SHARED constexpr int rows_k() const { return queries.batch.k.rows; }
  FOVEATE_SHARED constexpr i64 all_queries() const { return i64{batch_entries} * rows_q(); }
  FOVEATE_SHARED constexpr int members() const { return heads / groups; }
  FOVEATE_SHARED constexpr int kv_head_of(int group) const { return group / (groups / kv_heads); }
  FOVEATE_SHARED constexpr int list_of(int group) const { return group / (groups / lists.count); }

  FOVEATE_SHARED float key_scale(const Query& query, int group) const {
    return k_scale.given() ? *k_scale.at<float>(query.sequence, group * members()) : 1.0F;
  }
  FOVEATE_SHARED float value_scale(const Query& query, int group) const {
    return v_scale.given() ? *v_scale.at<float>(query.sequence, group * members()) : 1.0F;
  }

  // Requires a softcap.
  template <class Math>
  FOVEATE_SHARED Dual<float> capped(float score) const {
    const Dual<float> tangent =
        Softcap::apply<Math>(score * softcap.inner, Site<float>{softcap, {}, 0, {}, 0});
    return {tangent.value * softcap.outer, tangent.derivative};
  }
};

// An indexer's activation, which keeps a NaN.
FOVEATE_SHARED constexpr float rectified(float dot) { return dot < 0 ? 0.0F : dot; }

}  // namespace foveate::rules
