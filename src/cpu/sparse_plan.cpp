#include "cpu/sparse_plan.hpp"

#include "cpu/instruction_sets.hpp"
#include "cpu/sparse_passes.hpp"
#include "problem/sparse_workspace.hpp"

namespace foveate::cpu {
namespace {

// Those of the instruction set that dense attention takes for fp32.
const SparseProducts& sparse_products() {
#ifdef __x86_64__
  const Kernels* dense = &kernels_for(FOVEATE_FLOAT32);
  if (dense == &kAvx512) return kSparseAvx512;
  if (dense == &kAvx2) return kSparseAvx2;
#endif
  return kSparseGeneric;
}

int sparse_threads(const SparseProblem& problem) {
  constexpr double kProductsWorthWaking = 1e6;
  const rules::SparseOperands& operands = problem.operands;
  const int keys = problem.pass == SparsePass::kTopKeys
                       ? operands.rows_k()
                       : operands.lists.keep * operands.lists.block;
  const double products =
      static_cast<double>(operands.all_queries()) * operands.heads * keys * operands.head_dim;
  return threads_for(problem.dense.threads, products, kProductsWorthWaking);
}

class CpuSparsePlan final : public SparsePlan {
 public:
  explicit CpuSparsePlan(const SparseProblem& problem)
      : problem_(problem),
        threads_(sparse_threads(problem)),
        scratch_floats_(static_cast<i64>(SparseScratch::floats_for(problem))),
        scratch_(room_.reserve<float>({threads_, scratch_floats_})) {
    const rules::SparseOperands& operands = problem.operands;
    if (problem.pass == SparsePass::kTopKeys) {
      scores_ = room_.reserve<float>({threads_, operands.rows_k()});
      ranks_ = room_.reserve<u64>({threads_, operands.rows_k()});
    } else if (problem.pass != SparsePass::kForward) {
      const i64 width = i64{round_up(operands.head_dim, kSparseColumns)} +
                        round_up(operands.value_dim, kSparseColumns);
      key_sums_ = room_.reserve<double>(
          {operands.batch_entries, operands.rows_k(), operands.kv_heads, width});
      summaries_ = room_.reserve<HeadSummary>({operands.all_queries(), operands.heads});
    }
  }

  std::size_t workspace_bytes() const override { return room_.bytes(); }

  std::string summary() const override {
    return concat("cpu (", products_.name, "), sparse, on ", threads_, " threads");
  }

  void run(void* workspace, void* /*stream*/) const override {
    check_index_data(problem_.dense, problem_.buffers);
    const rules::SparseOperands& operands = problem_.operands;
    const i64 key_sets = greater<i64>(i64{operands.batch_entries} * operands.kv_heads, 1);
    const auto key_parts =
        static_cast<int>(lesser<i64>(ceil_div<i64>(2LL * threads_, key_sets), threads_));
    run_team(threads_, [&](Worker& worker) {
      SparseScratch scratch(problem_, products_,
                            scratch_.in(workspace) + worker.index() * scratch_floats_);
      if (problem_.pass == SparsePass::kForward) {
        attend_sparsely(scratch, worker);
      } else if (problem_.pass == SparsePass::kTopKeys) {
        const i64 own = i64{worker.index()} * operands.rows_k();
        find_top_keys(scratch, worker, {scores_.in(workspace) + own, ranks_.in(workspace) + own});
      } else {
        differentiate_sparsely(scratch, worker,
                               {key_sums_.in(workspace), summaries_.in(workspace), key_parts});
      }
    });
  }

 private:
  SparseProblem problem_;
  const SparseProducts& products_ = sparse_products();
  int threads_;
  i64 scratch_floats_;
  SparseWorkspace room_;
  SparseWorkspace::Piece<float> scratch_;
  SparseWorkspace::Piece<float> scores_;
  SparseWorkspace::Piece<u64> ranks_;
  SparseWorkspace::Piece<double> key_sums_;
  SparseWorkspace::Piece<HeadSummary> summaries_;
};

}  // namespace

std::unique_ptr<SparsePlan> plan_sparse(const SparseProblem& problem) {
  return std::make_unique<CpuSparsePlan>(problem);
}

}  // namespace foveate::cpu
