// Launches a backward pass, of attention or of an indexer's scores:
// prepare > measure > gradients > round > sink gradient.
#include <bit>

#include "gpu/sparse/plans.hpp"
#include "gpu/steps/small_kernels.hpp"

namespace foveate::sparse {
namespace {

class GradientPlan final : public Plan {
 public:
  GradientPlan(const SparseProblem& problem, const gpu::DeviceInfo& device)
      : Plan(problem, device),
        config_(configure(
            problem, problem.pass == SparsePass::kBackward ? Pass::kBackward : Pass::kScoreGradient,
            device)) {
    sums_.rows = i64{operands_.batch_entries} * operands_.rows_k() * operands_.kv_heads;
    sums_.first_of_dv = config_.separate_dv ? padded(operands_.head_dim) : 0;
    sums_.pitch = config_.separate_dv ? sums_.first_of_dv + padded(operands_.value_dim)
                                      : padded(operands_.head_dim);
    sum_words_ = room_.reserve<u32>({sums_.rows, sums_.pitch, config_.fixed_point ? 2 : 1});
    if (config_.fixed_point) {
      sums_.fraction_bits = fraction_bits();
      bounds_ = room_.reserve<u32>({sums_.rows, 2});
    }
    if (operands_.dsinks.given()) {
      sink_gradient_ = list(gpu::small_kernel(gpu::Small::kSinkGradient, problem.dense, target_));
      sink_terms_ = room_.reserve<float>({operands_.all_queries(), operands_.heads});
    }
  }

 private:
  // As many as leave room for every entry of every list to name one key.
  int fraction_bits() const {
    constexpr int kFewest = 24;
    constexpr int kMost = 50;
    const int tiles =
        operands_.groups / operands_.kv_heads * ceil_div(operands_.members(), config_.shape.rows);
    const u64 entries = static_cast<u64>(operands_.rows_q()) * operands_.lists.keep;
    const int bits =
        62 - static_cast<int>(std::bit_width(entries) + std::bit_width<u32>(tiles - 1));
    if (bits < kFewest) {
      fail(FOVEATE_UNSUPPORTED, "a key's gradient may have ", entries, " x ", tiles,
           " terms, but its sum in fixed point takes fewer than 2^", 62 - kFewest);
    }
    return lesser(bits, kMost);
  }

  void launch(Params params, const Launches& launches) const override {
    params.dq = halfwords(Operand::kDq);
    params.sums = sums_;
    params.sums.data = launches.at(sum_words_);
    params.sums.bounds = launches.at(bounds_);
    params.sink_terms = {launches.at(sink_terms_), i64{operands_.heads} * operands_.rows_q(),
                         operands_.rows_q(), 1};

    prepare(params, launches);
    for (const bool measuring : {true, false}) {
      params.sums.measuring = measuring;
      if (measuring && !config_.fixed_point) continue;
      launches.add(*differentiate_, count_tiles(config_.shape.rows), &params);
    }
    launches.add(*round_, ctas_for_warps(sums_.rows), &params);
    if (sink_gradient_ == nullptr) return;
    // The terms are weighted already. With the sink itself for an LSE, the kernel's weights are 1.
    const rules::BroadcastView& sinks = operands_.sinks;
    const kernels::SinkGradientParams of_sinks{
        {{static_cast<const float*>(sinks.data), 0, sinks.head_stride, 0}, 0, false, 1},
        params.sink_terms,
        sinks,
        operands_.dsinks,
        operands_.batch_entries,
        operands_.rows_q()};
    launches.add(*sink_gradient_, operands_.heads, &of_sinks);
  }

  Config config_;
  const gpu::Kernel* differentiate_ = list(config_);
  const gpu::Kernel* round_ = list(Small::kRoundSums);
  const gpu::Kernel* sink_gradient_ = nullptr;
  KeySums sums_;
  SparseWorkspace::Piece<u32> sum_words_;
  SparseWorkspace::Piece<u32> bounds_;
  SparseWorkspace::Piece<float> sink_terms_;
};

}  // namespace

std::unique_ptr<Plan> plan_gradients(const SparseProblem& problem, const gpu::DeviceInfo& device) {
  return std::make_unique<GradientPlan>(problem, device);
}

}  // namespace foveate::sparse
