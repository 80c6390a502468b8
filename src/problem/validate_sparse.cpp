// Validates a foveate_sparse_problem.
#include <cmath>
#include <limits>

#include "problem/sparse_reader.hpp"

namespace foveate {
namespace {

void check_sparse_presence(const foveate_sparse_problem& given, const SparseReader& reader) {
  using enum Use;
  reader.use("indices", given.indices, kReads, kReads);
  reader.use("out", given.out, kWrites, kUnused);
  reader.use("lse", given.lse, kWritesIfGiven, kUnused);
  reader.use("mass", given.mass, kWritesIfGiven, kUnused);
  reader.use("dout", given.dout, kUnused, kReads);
  reader.use("dlse", given.dlse, kUnused, kReadsIfGiven);
  reader.use("dv", given.dv, kUnused, given.v != nullptr ? kWrites : kWritesIfGiven);
  reader.use("dsinks", given.dsinks, kUnused, kWritesIfGiven);
  SparseReader::needs("dsinks", given.dsinks, "sinks", given.sinks);
  SparseReader::needs("leftpad", given.leftpad, "cache_seqlens", given.cache_seqlens);
  SparseReader::check_at_least("splits", given.splits, 0);
  if (given.cache_seqlens == nullptr && (given.splits != 0 || given.scaled_rows != 0)) {
    fail(FOVEATE_INVALID_ARGUMENT, given.splits != 0 ? "splits" : "scaled_rows",
         " is set, but it needs cache_seqlens");
  }
  if (given.scaled_rows != 0) SparseReader::refuse("v", given.v, "scaled rows");
  if (is_fp8(given.k->dtype) && given.scaled_rows == 0) return;
  const char* beside = given.scaled_rows != 0 ? "scaled rows" : "a k that isn't FP8";
  SparseReader::refuse("k_scale", given.k_scale, beside);
  SparseReader::refuse("v_scale", given.v_scale, beside);
}

void read_scale_and_softcap(const foveate_sparse_problem& given, SparseProblem& problem) {
  using Float = std::numeric_limits<float>;
  if (std::abs(given.scale) > Float::max()) {
    fail(FOVEATE_INVALID_ARGUMENT, "scale is ", given.scale, ", but it must be finite in float32");
  }
  const bool normal = given.softcap >= Float::min() && given.softcap <= Float::max();
  if (given.softcap != 0 && !normal) {
    fail(FOVEATE_INVALID_ARGUMENT, "softcap is ", given.softcap,
         ", but it must be positive and within float32's range, or 0 for none");
  }
  Scores& scores = problem.dense.scores;
  scores.scale = static_cast<float>(std::isnan(given.scale) ? 1 / std::sqrt(problem.dense.head_dim)
                                                            : given.scale);
  scores.softcap = static_cast<float>(given.softcap);
  problem.operands.scale = scores.scale;
  if (normal) problem.operands.softcap = {{}, 1 / scores.softcap, scores.softcap};
}

void read_matrices(const foveate_sparse_problem& given, SparseReader& reader,
                   SparseProblem& problem) {
  using enum Operand;
  rules::SparseOperands& operands = problem.operands;
  const foveate_dtype dtype = problem.dense.dtype = describe("q", *given.q).dtype;
  check_floating("q", dtype);
  operands.q = reader.read(kQ, given.q, dtype);
  operands.out = reader.read(kOut, given.out, dtype, true, "q");
  if (problem.scaled_rows) {
    if (dtype == FOVEATE_FLOAT32) {
      fail(FOVEATE_INVALID_DTYPE, "q has dtype float32, but scaled rows need bfloat16 or float16");
    }
    const PerOperand<Layout>& layouts = problem.dense.layouts;
    operands.k = reader.read_scaled_rows(*given.k, {layouts[kQ].sizes[3], layouts[kOut].sizes[3]});
  } else {
    const bool fp8 = given.cache_seqlens != nullptr && is_fp8(given.k->dtype);
    operands.k = reader.read(kK, given.k, fp8 ? given.k->dtype : dtype, false, "q");
  }
  operands.v =
      given.v == nullptr ? operands.k : reader.read(kV, given.v, given.k->dtype, false, "k");
  operands.dout = reader.read(kDout, given.dout, dtype, false, "q");
  operands.dq = reader.read(kDq, given.dq, dtype, true, "q");
  operands.dk = reader.read(kDk, given.dk, dtype, true, "q");
  operands.dv = reader.read(kDv, given.dv, dtype, true, "q");
}

}  // namespace

SparseProblem validate(const foveate_sparse_problem& given) {
  using enum Operand;
  SparseProblem problem;
  Problem& dense = problem.dense;
  rules::SparseOperands& operands = problem.operands;
  SparseReader reader(given, problem);
  check_sparse_presence(given, reader);
  problem.pass = reader.is_forward() ? SparsePass::kForward : SparsePass::kBackward;
  problem.has_mass = given.mass != nullptr;
  problem.scaled_rows = given.scaled_rows != 0;
  dense.splits = given.splits;

  read_matrices(given, reader, problem);
  reader.read_batch(given);
  if (given.v == nullptr && dense.value_dim > dense.head_dim) {
    fail(FOVEATE_INVALID_ARGUMENT, "the values have ", dense.value_dim,
         " columns, but as k's first ones they can have at most ", dense.head_dim);
  }
  reader.read(kLeftpad, given.leftpad, FOVEATE_INT32);
  operands.lse = reader.read(kLse, given.lse, FOVEATE_FLOAT32, true);
  operands.dlse = reader.read(kDlse, given.dlse, FOVEATE_FLOAT32);
  const auto table = [&](Operand operand, const foveate_tensor* tensor) {
    reader.read(operand, tensor, FOVEATE_FLOAT32, operand == kDsinks);
    return broadcast_view_of(dense, problem.buffers, operand);
  };
  operands.sinks = table(kSinks, given.sinks);
  operands.dsinks = table(kDsinks, given.dsinks);
  operands.k_scale = table(kKScale, given.k_scale);
  operands.v_scale = table(kVScale, given.v_scale);

  operands.lists = reader.read_lists("indices", given.indices, false);
  operands.lists.block = reader.read_block(given.block);
  if (i64{operands.lists.keep} * operands.lists.block > kMaxRows) {
    fail(FOVEATE_INVALID_ARGUMENT, "indices has ", operands.lists.keep, " blocks of ", given.block,
         " keys in a list, but a list may name at most ", kMaxRows, " keys");
  }
  operands.mass = reader.read_like_lists("mass", given.mass, true);
  read_scale_and_softcap(given, problem);
  reader.finish();
  return problem;
}

}  // namespace foveate
