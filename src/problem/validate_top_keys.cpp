// Validates a foveate_top_keys_problem.
#include "problem/sparse_reader.hpp"

namespace foveate {
namespace {

constexpr std::size_t kDefaultScoreBytes = std::size_t{256} << 20U;

void check_indexer_presence(const foveate_top_keys_problem& given, const SparseReader& reader) {
  using enum Use;
  reader.use("indices", given.indices, kWrites, kUnused);
  reader.use("scores", given.scores, kWritesIfGiven, kUnused);
  reader.use("peaks", given.peaks, kWritesIfGiven, kReads);
  reader.use("key_factors", given.key_factors, kReadsIfGiven, kUnused);
  reader.use("dscores", given.dscores, kUnused, kReads);
  reader.use("dweights", given.dweights, kUnused,
             given.weights != nullptr ? kWrites : kWritesIfGiven);
  SparseReader::needs("dweights", given.dweights, "weights", given.weights);
  if (!is_fp8(given.k->dtype)) {
    SparseReader::refuse("key_factors", given.key_factors, "a k that isn't FP8");
  }
  if (given.causal == 0) {
    SparseReader::refuse("total_seqlens", given.total_seqlens, "queries that aren't causal");
  }
}

void read_inputs(const foveate_top_keys_problem& given, SparseReader& reader,
                 SparseProblem& problem) {
  using enum Dimension;
  rules::SparseOperands& operands = problem.operands;
  const foveate_dtype of_q = describe("q", *given.q).dtype;
  const bool fp8_q = reader.is_forward() && is_fp8(of_q);
  const bool fp8_k = reader.is_forward() && !fp8_q && is_fp8(given.k->dtype);
  const foveate_dtype dtype = problem.dense.dtype = fp8_q ? FOVEATE_BFLOAT16 : of_q;
  check_floating("q", dtype);
  operands.q = reader.read(Operand::kQ, given.q, of_q);
  operands.k = reader.read(Operand::kK, given.k, fp8_k ? given.k->dtype : of_q, false, "q");
  operands.dq = reader.read(Operand::kDq, given.dq, dtype, true, "q");
  operands.dk = reader.read(Operand::kDk, given.dk, dtype, true, "q");
  constexpr Axes kEachHead{kBatchQ, kRowsQ, kHeads};
  operands.weights = reader.read_floats("weights", given.weights, kEachHead);
  operands.dweights = reader.read_floats("dweights", given.dweights, kEachHead, true);
  operands.key_factors =
      reader.read_floats("key_factors", given.key_factors, {kBatchK, kRowsK, kKvHeads});
}

void read_selection(const foveate_top_keys_problem& given, SparseReader& reader,
                    SparseProblem& problem) {
  rules::SparseOperands& operands = problem.operands;
  const int block = reader.read_block(given.block);
  if (reader.is_forward()) {
    operands.lists = reader.read_lists("indices", given.indices, true);
    operands.lists.block = block;
    operands.peaks = reader.read_lists("peaks", given.peaks, true);
  } else {
    operands.lists = reader.read_lists("peaks", given.peaks, false);
  }
  operands.scores = reader.read_like_lists("scores", given.scores, true);
  operands.dscores = reader.read_like_lists("dscores", given.dscores, false);
  const int lists = problem.weighted ? operands.kv_heads : operands.heads;
  if (operands.lists.count != lists) {
    fail(FOVEATE_INVALID_ARGUMENT, reader.is_forward() ? "indices" : "peaks", " has ",
         operands.lists.count, " lists a query, but it must have ", lists,
         ", one for each head of ", problem.weighted ? "k" : "q, as there are no weights");
  }

  SparseReader::check_at_least("always_first", given.always_first, 0);
  SparseReader::check_at_least("always_last", given.always_last, 0);
  if (given.always_first > operands.lists.keep - given.always_last) {
    fail(FOVEATE_INVALID_ARGUMENT, "always keeps the first ", given.always_first, " and the last ",
         given.always_last, " entries, but together they must be at most the ", operands.lists.keep,
         " of keep");
  }
  operands.ranking = {static_cast<int>(given.always_first), static_cast<int>(given.always_last)};
}

}  // namespace

SparseProblem validate(const foveate_top_keys_problem& given) {
  SparseProblem problem;
  SparseReader reader(given, problem);
  check_indexer_presence(given, reader);
  problem.pass = reader.is_forward() ? SparsePass::kTopKeys : SparsePass::kScoreGradient;
  problem.weighted = given.weights != nullptr;
  problem.score_bytes = given.score_bytes == 0 ? kDefaultScoreBytes : given.score_bytes;
  read_inputs(given, reader, problem);
  reader.read_batch(given);
  read_selection(given, reader, problem);

  if (given.ratio < 1 || given.ratio > kMaxRows) {
    fail(FOVEATE_INVALID_ARGUMENT, "ratio is ", given.ratio, ", but it must be from 1 to ",
         kMaxRows);
  }
  const rules::View totals =
      reader.read(Operand::kTotalSeqlens, given.total_seqlens, FOVEATE_INT32);
  problem.operands.queries.ratio = static_cast<int>(given.ratio);
  problem.operands.queries.totals = {reinterpret_cast<const int*>(totals.data), totals.row_stride};
  reader.finish();
  return problem;
}

}  // namespace foveate
