// Launches the forward pass of sparse attention: prepare > compact > attention > combine > mass.
#include "gpu/sparse/latent.hpp"
#include "gpu/sparse/plans.hpp"
#include "gpu/steps/matrices.hpp"

namespace foveate::sparse {
namespace {

class ForwardPlan final : public Plan {
 public:
  ForwardPlan(const SparseProblem& problem, const gpu::DeviceInfo& device) : Plan(problem, device) {
    if (suits_latent_kernel(problem, device)) {
      parts_.results.rows = CompactLists::kTileRows;
      parts_.unit = latent_unit(problem);
      compact_ = list(Small::kCompact);
      attend_ = list(latent_kernel(problem));
    } else {
      const Config config = configure(problem, Pass::kForward, device);
      parts_.results.rows = config.shape.rows;
      attend_ = list(config);
    }
    const i64 tiles = count_tiles(parts_.results.rows);
    parts_.count = count_parts(tiles);
    parts_.results.columns = padded(operands_.value_dim);
    items_ = tiles * parts_.count;
    if (compact_ != nullptr) {
      addresses_ = room_.reserve<u64>({operands_.all_queries(), operands_.groups, slots()});
      work_items_ = room_.reserve<schedule::WorkItem>({items_});
    }
    if (parts_.count > 1) {
      combine_ = list(Small::kCombine);
      states_ = room_.reserve<rules::SoftmaxState>({items_, parts_.results.rows});
      values_ = room_.reserve<float>({items_, parts_.results.rows, parts_.results.columns});
    }
    if (problem.has_mass) mass_ = list(configure(problem, Pass::kMass, device));
  }

 private:
  int slots() const { return operands_.lists.keep * operands_.lists.block; }

  // A decoding step has too few tiles to fill the GPU.
  int count_parts(i64 tiles) const {
    constexpr int kFewestSlots = 128;
    const Problem& dense = problem_.dense;
    if (!dense.cached() || tiles == 0 || tiles > kMaxRows / Parts::kMost) return 1;
    const i64 wanted = dense.splits > 0
                           ? dense.splits
                           : lesser<i64>(device_.multiprocessors / tiles, slots() / kFewestSlots);
    return static_cast<int>(clamped<i64>(wanted, 1, Parts::kMost));
  }

  void launch(Params params, const Launches& launches) const override {
    params.results.out = halfwords(Operand::kOut);
    params.results.lse =
        gpu::strided<float>(problem_.dense.layouts[Operand::kLse], operands_.lse.data);
    params.results.sinks = operands_.sinks;
    params.parts = parts_;
    params.parts.results.states = launches.at(states_);
    params.parts.results.values = launches.at(values_);
    params.compact = {launches.at(addresses_), slots(), launches.at(work_items_)};

    prepare(params, launches);
    if (compact_ != nullptr) {
      launches.add(*compact_, operands_.all_queries() * operands_.groups, &params);
      const HopperParams latent = latent_params(problem_, params, items_);
      launches.add(*attend_, lesser<i64>(items_, device_.multiprocessors), &latent,
                   gpu::Start::kOverlapPrevious);
    } else {
      launches.add(*attend_, items_, &params);
    }
    if (combine_ != nullptr) {
      launches.add(*combine_, ctas_for_warps(operands_.all_queries() * operands_.heads), &params);
    }
    if (mass_ != nullptr)
      launches.add(*mass_, operands_.all_queries() * operands_.lists.count, &params);
  }

  const gpu::Kernel* compact_ = nullptr;  // only before the Hopper kernel
  const gpu::Kernel* attend_ = nullptr;
  const gpu::Kernel* combine_ = nullptr;
  const gpu::Kernel* mass_ = nullptr;
  Parts parts_;
  i64 items_ = 0;
  SparseWorkspace::Piece<u64> addresses_;
  SparseWorkspace::Piece<schedule::WorkItem> work_items_;
  SparseWorkspace::Piece<rules::SoftmaxState> states_;
  SparseWorkspace::Piece<float> values_;
};

}  // namespace

std::unique_ptr<Plan> plan_forward(const SparseProblem& problem, const gpu::DeviceInfo& device) {
  return std::make_unique<ForwardPlan>(problem, device);
}

}  // namespace foveate::sparse
