// Launches an indexer and its selection: prepare, and then scores > select for each slab of
// queries.
#include "gpu/sparse/plans.hpp"

namespace foveate::sparse {
namespace {

class TopKeysPlan final : public Plan {
 public:
  TopKeysPlan(const SparseProblem& problem, const gpu::DeviceInfo& device)
      : Plan(problem, device),
        config_(configure(problem, Pass::kScores, device)),
        // The selection may write one score past a row's last.
        pitch_(round_up(operands_.rows_k() + 1, 32)) {
    const std::size_t query_bytes = sizeof(float) * pitch_ * operands_.lists.count;
    const auto fitting =
        static_cast<i64>(clamped<std::size_t>(problem.score_bytes / query_bytes, 1, kMaxRows));
    const i64 slabs = greater<i64>(ceil_div(operands_.all_queries(), fitting), 1);
    slab_queries_ = operands_.lists.keep == 0 ? 0 : ceil_div(operands_.all_queries(), slabs);
    scores_ = room_.reserve<u32>({slab_queries_, operands_.lists.count, pitch_});
  }

 private:
  void launch(Params params, const Launches& launches) const override {
    // Enough columns to repay loading a tile of keys, and enough CTAs to even out causal rows.
    constexpr int kColumnsATile = 16384;
    const i64 wanted_ctas = 16LL * device_.multiprocessors;
    const int lists = operands_.lists.count;
    const int key_tiles = greater(ceil_div(operands_.rows_k(), config_.shape.rows), 1);

    prepare(params, launches);
    Slab& slab = params.slab;
    slab = {.orders = launches.at(scores_),
            .pitch = pitch_,
            .queries_a_tile = clamped(kColumnsATile / config_.span, 1, 256)};
    for (; slab_queries_ > 0 && slab.first < operands_.all_queries(); slab.first += slab_queries_) {
      slab.count = static_cast<int>(lesser(slab_queries_, operands_.all_queries() - slab.first));
      const i64 tiles = i64{ceil_div(slab.count, slab.queries_a_tile)} * lists;
      slab.lanes = static_cast<int>(lesser<i64>(ceil_div(wanted_ctas, tiles), key_tiles));
      launches.add(*score_, tiles * slab.lanes, &params);
      launches.add(*select_, i64{slab.count} * lists, &params);
    }
  }

  Config config_;
  const gpu::Kernel* score_ = list(config_);
  const gpu::Kernel* select_ = list(Small::kSelect);
  i64 pitch_;
  i64 slab_queries_ = 0;
  SparseWorkspace::Piece<u32> scores_;
};

}  // namespace

std::unique_ptr<Plan> plan_top_keys(const SparseProblem& problem, const gpu::DeviceInfo& device) {
  return std::make_unique<TopKeysPlan>(problem, device);
}

}  // namespace foveate::sparse
