// The one table of what each tensor of a problem is. Copying, validating and running all read it.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "core/problem.hpp"

namespace foveate {

// What an axis of a tensor counts. Tensors that share a dimension must agree on its size.
enum class Dimension : std::uint8_t {
  kNone,
  kBatch,  // which a packed tensor lacks
  kRowsQ,
  kRowsK,
  kHeads,
  kKvHeads,
  kHeadDim,
  kValueDim,
  kSequences,  // the batch size, in either form
  kOffsets,    // one more than that
};
constexpr std::size_t kDimensions = 10;

enum class Element : std::uint8_t { kLikeQ, kFloat32, kInt32 };

// What one direction does with an operand.
enum class Use : std::uint8_t { kUnused, kReads, kReadsIfGiven, kWrites, kWritesIfGiven };

struct OperandSpec {
  Operand operand;
  const char* name;
  const foveate_tensor* foveate_problem::* field;
  Element element;
  std::array<Dimension, FOVEATE_MAX_RANK> axes;
  Use forward;
  Use backward;

  constexpr Use use(foveate_direction direction) const {
    return direction == FOVEATE_FORWARD ? forward : backward;
  }
  constexpr bool required(foveate_direction direction) const {
    return use(direction) == Use::kReads || use(direction) == Use::kWrites;
  }
  constexpr bool written(foveate_direction direction) const {
    return use(direction) == Use::kWrites || use(direction) == Use::kWritesIfGiven;
  }
};

// In the order of `Operand`.
inline constexpr std::array<OperandSpec, kOperands> kOperandSpecs = [] {
  using enum Operand;
  using enum Dimension;
  using enum Element;
  using enum Use;
  using P = foveate_problem;
  using Axes = std::array<Dimension, FOVEATE_MAX_RANK>;
  constexpr Axes queries{kBatch, kRowsQ, kHeads, kHeadDim};
  constexpr Axes keys{kBatch, kRowsK, kKvHeads, kHeadDim};
  constexpr Axes values{kBatch, kRowsK, kKvHeads, kValueDim};
  constexpr Axes results{kBatch, kRowsQ, kHeads, kValueDim};
  constexpr Axes statistics{kBatch, kHeads, kRowsQ};
  constexpr Axes offsets{kOffsets};
  constexpr Axes lengths{kSequences};
  return std::array<OperandSpec, kOperands>{{
      {kQ, "q", &P::q, kLikeQ, queries, kReads, kReads},
      {kK, "k", &P::k, kLikeQ, keys, kReads, kReads},
      {kV, "v", &P::v, kLikeQ, values, kReads, kReads},
      {kOut, "out", &P::out, kLikeQ, results, kWrites, kReads},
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
  }};
}();

}  // namespace foveate
