// The one table of what each tensor of a problem is. Copying, validating and running all read it.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "problem/problem.hpp"

namespace foveate {

// What an axis of a tensor counts. Tensors that share a dimension must agree on its size.
enum class Dimension : std::uint8_t {
  kNone,
  kBatch,
  kBatchQ,  // these three are what a packed tensor lacks
  kBatchK,
  kBatchNew,
  kRowsQ,
  kRowsK,
  kRowsNew,
  kHeads,
  kKvHeads,
  kHeadDim,
  kQueryDim,  // kHeadDim, unless q_rope has the last of those columns
  kRopeDim,
  kValueDim,
  kSequences,     // the batch size, as the length of an index vector
  kOffsets,       // one more than that
  kCacheEntries,  // the batch size too, unless cache_rows is given
  kPages,         // this and the next are what k and v have in a paged cache
  kPageSize,
  kPagesARow,
  kPositions,
  kPairs,
  kWeightRows,
  kWeightColumns,
  kTailRows,
  kTailColumns,
  kStateWords,  // always 2

  // Axes that may be broadcast.
  kBatchOrOne,
  kKvHeadsOrOne,
  kSharedHeads,  // heads, kv_heads or 1
  kQueriesOrOne,
  kKeysOrOne,
};
constexpr std::size_t kDimensions = static_cast<std::size_t>(Dimension::kKeysOrOne) + 1;

using Axes = std::array<Dimension, FOVEATE_MAX_RANK>;

// The dtypes that an operand may have.
enum class Typing : std::uint8_t {
  kFloat32 = FOVEATE_FLOAT32,
  kInt32 = FOVEATE_INT32,
  kInt8 = FOVEATE_INT8,
  kBool = FOVEATE_BOOL,
  kLikeQ = 64,  // past every dtype
  kLikeQOrFloat32,
  kResult,      // like q, but bfloat16 if that is FP8
  kLikeQOrFp8,  // or, in a cache, FP8 beside a q that isn't
  kLikeK,
  kLikeCos,
  kLikeBias,
};

// What one direction does with an operand.
enum class Use : std::uint8_t { kUnused, kReads, kReadsIfGiven, kWrites, kWritesIfGiven };

struct OperandSpec {
  Operand operand;
  const char* name;
  const foveate_tensor* foveate_problem::* field;
  Typing typing;
  Axes axes;
  Use forward;
  Use backward;

  constexpr Use use(foveate_direction direction) const {
    if (direction != FOVEATE_TANGENT) return direction == FOVEATE_FORWARD ? forward : backward;
    // The tangent pass has backward's derivatives, and they go the other way.
    if (operand == Operand::kDout) return Use::kWrites;
    if (operand == Operand::kDlse) return Use::kWritesIfGiven;
    if (backward == Use::kWrites) return Use::kReads;
    return backward == Use::kWritesIfGiven ? Use::kReadsIfGiven : backward;
  }
  constexpr bool written(foveate_direction direction, OperandSet present) const {
    if (operand == Operand::kK || operand == Operand::kV) return present.has(Operand::kKNew);
    return use(direction) == Use::kWrites || use(direction) == Use::kWritesIfGiven;
  }
};

// In the order of `Operand`.
inline constexpr std::array<OperandSpec, kOperands> kOperandSpecs = [] {
  using enum Operand;
  using enum Dimension;
  using enum Typing;
  using enum Use;
  using P = foveate_problem;
  constexpr Axes queries{kBatchQ, kRowsQ, kHeads, kQueryDim};
  constexpr Axes last_columns{kBatchQ, kRowsQ, kHeads, kRopeDim};
  constexpr Axes keys{kBatchK, kRowsK, kKvHeads, kHeadDim};
  constexpr Axes values{kBatchK, kRowsK, kKvHeads, kValueDim};
  constexpr Axes new_keys{kBatchNew, kRowsNew, kKvHeads, kHeadDim};
  constexpr Axes new_values{kBatchNew, kRowsNew, kKvHeads, kValueDim};
  constexpr Axes results{kBatchQ, kRowsQ, kHeads, kValueDim};
  constexpr Axes statistics{kBatchQ, kHeads, kRowsQ};
  constexpr Axes states{kBatchQ, kHeads, kRowsQ, kStateWords};
  constexpr Axes table{kCacheEntries, kPagesARow};
  constexpr Axes scales{kBatchOrOne, kKvHeadsOrOne};
  constexpr Axes angles{kPositions, kPairs};
  constexpr Axes slopes{kBatchOrOne, kHeads};
  constexpr Axes scores{kBatchOrOne, kSharedHeads, kQueriesOrOne, kKeysOrOne};
  constexpr Axes weights{kBatch, kHeads, kWeightRows, kWeightColumns};
  constexpr Axes key_scores{kBatchK, kKvHeads, kRowsK};
  constexpr Axes key_mask{kBatchOrOne, kKeysOrOne};
  constexpr Axes tail{kBatchOrOne, kTailRows, kTailColumns};
  constexpr Axes heads{kHeads};
  constexpr Axes offsets{kOffsets};
  constexpr Axes lengths{kSequences};
  return std::array<OperandSpec, kOperands>{{
      {kQ, "q", &P::q, kLikeQ, queries, kReads, kReads},
      {kK, "k", &P::k, kLikeQOrFp8, keys, kReads, kReads},
      {kV, "v", &P::v, kLikeK, values, kReadsIfGiven, kReads},
      {kOut, "out", &P::out, kResult, results, kWrites, kReads},
      {kLse, "lse", &P::lse, kFloat32, statistics, kWritesIfGiven, kReads},
      {kDout, "dout", &P::dout, kLikeQ, results, kUnused, kReads},
      {kDlse, "dlse", &P::dlse, kFloat32, statistics, kUnused, kReadsIfGiven},
      {kDq, "dq", &P::dq, kLikeQ, queries, kUnused, kWrites},
      {kDk, "dk", &P::dk, kLikeQ, keys, kUnused, kWrites},
      {kDv, "dv", &P::dv, kLikeQ, values, kUnused, kWrites},
      {kCuSeqlensQ, "cu_seqlens_q", &P::cu_seqlens_q, kInt32, offsets, kReadsIfGiven,
       kReadsIfGiven},
      {kCuSeqlensK, "cu_seqlens_k", &P::cu_seqlens_k, kInt32, offsets, kReadsIfGiven,
       kReadsIfGiven},
      {kSeqlensQ, "seqlens_q", &P::seqlens_q, kInt32, lengths, kReadsIfGiven, kReadsIfGiven},
      {kSeqlensK, "seqlens_k", &P::seqlens_k, kInt32, lengths, kReadsIfGiven, kReadsIfGiven},
      {kCacheSeqlens, "cache_seqlens", &P::cache_seqlens, kInt32, lengths, kReadsIfGiven, kUnused},
      {kCacheRows, "cache_rows", &P::cache_rows, kInt32, lengths, kReadsIfGiven, kUnused},
      {kLeftpad, "leftpad", &P::leftpad, kInt32, lengths, kReadsIfGiven, kUnused},
      {kPageTable, "page_table", &P::page_table, kInt32, table, kReadsIfGiven, kUnused},
      {kQScale, "q_scale", &P::q_scale, kFloat32, scales, kReadsIfGiven, kUnused},
      {kKScale, "k_scale", &P::k_scale, kFloat32, scales, kReadsIfGiven, kUnused},
      {kVScale, "v_scale", &P::v_scale, kFloat32, scales, kReadsIfGiven, kUnused},
      {kKNew, "k_new", &P::k_new, kResult, new_keys, kReadsIfGiven, kUnused},
      {kVNew, "v_new", &P::v_new, kResult, new_values, kReadsIfGiven, kUnused},
      {kCuSeqlensNew, "cu_seqlens_new", &P::cu_seqlens_new, kInt32, offsets, kReadsIfGiven,
       kUnused},
      {kRotaryCos, "rotary_cos", &P::rotary_cos, kLikeQOrFloat32, angles, kReadsIfGiven, kUnused},
      {kRotarySin, "rotary_sin", &P::rotary_sin, kLikeCos, angles, kReadsIfGiven, kUnused},
      {kRotaryPositions, "rotary_positions", &P::rotary_positions, kInt32, lengths, kReadsIfGiven,
       kUnused},
      {kAlibiSlopes, "alibi_slopes", &P::alibi_slopes, kFloat32, slopes, kReadsIfGiven,
       kReadsIfGiven},
      {kBias, "bias", &P::bias, kLikeQOrFloat32, scores, kReadsIfGiven, kReadsIfGiven},
      {kMask, "mask", &P::mask, kBool, scores, kReadsIfGiven, kReadsIfGiven},
      {kSinks, "sinks", &P::sinks, kFloat32, heads, kReadsIfGiven, kReadsIfGiven},
      {kDbias, "dbias", &P::dbias, kLikeBias, scores, kUnused, kWritesIfGiven},
      {kDsinks, "dsinks", &P::dsinks, kFloat32, heads, kUnused, kWritesIfGiven},
      {kWeights, "weights", &P::weights, kLikeQ, weights, kWritesIfGiven, kUnused},
      {kKeyScores, "key_scores", &P::key_scores, kFloat32, key_scores, kReadsIfGiven,
       kReadsIfGiven},
      {kKeyMask, "key_mask", &P::key_mask, kBool, key_mask, kReadsIfGiven, kReadsIfGiven},
      {kDkeyScores, "dkey_scores", &P::dkey_scores, kFloat32, key_scores, kUnused, kWritesIfGiven},
      {kOutResidual, "out_residual", &P::out_residual, kInt8, results, kWritesIfGiven,
       kReadsIfGiven},
      {kSoftmaxState, "softmax_state", &P::softmax_state, kFloat32, states, kWritesIfGiven,
       kReadsIfGiven},
      {kTailMask, "tail_mask", &P::tail_mask, kBool, tail, kReadsIfGiven, kUnused},
      {kQRope, "q_rope", &P::q_rope, kLikeQ, last_columns, kReadsIfGiven, kUnused},
      {kTotalSeqlens, "total_seqlens", &P::total_seqlens, kInt32, lengths, kReadsIfGiven, kUnused},
      {kMaxScores, "max_scores", &P::max_scores, kFloat32, statistics, kWritesIfGiven, kUnused},
  }};
}();

constexpr const OperandSpec& spec_of(Operand operand) {
  return kOperandSpecs[static_cast<std::size_t>(operand)];
}

}  // namespace foveate
