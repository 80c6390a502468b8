// Launches a backward pass, of attention or of an indexer's scores:
// prepare > measure > gradients > key gradient > round > sink gradient.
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
    plan_handover();
    differentiate_ = list(config_);
    if (operands_.dsinks.given()) {
      sink_gradient_ = list(gpu::small_kernel(gpu::Small::kSinkGradient, problem.dense, target_));
      sink_terms_ = room_.reserve<float>({operands_.all_queries(), operands_.heads});
    }
  }

 private:
  // It pays where several tiles would each scatter to the same keys.
  void plan_handover() {
    constexpr i64 kMostBytes = 320 << 20;
    const int members = operands_.members();
    if (config_.pass != Pass::kBackward || !config_.wgmma || config_.fixed_point ||
        config_.separate_dv || config_.head_dim % 64 != 0 || config_.value_dim % 64 != 0 ||
        members <= config_.shape.rows || members > KeyFactorSlab::kMostHeads) {
      return;
    }
    const Config of_keys = key_gradient_after(config_, members);
    const i64 slots = round_up<i64>(i64{operands_.lists.keep} * operands_.lists.block, 64);
    const i64 fitting = kMostBytes / greater<i64>(4 * slots * of_keys.shape.rows, 1);
    // In whole waves of both kernels, if there is room.
    const i64 wave = i64{of_keys.resident()} * device_.multiprocessors;
    if (2 * fitting < wave) return;
    const i64 groups = fitting < wave ? fitting : fitting / wave * wave;
    factors_ = {.groups = static_cast<int>(lesser(groups, all_groups())),
                .slots = static_cast<int>(slots),
                .heads = of_keys.shape.rows};
    factor_words_ = room_.reserve<u32>({factors_.groups, slots, factors_.heads});
    product_words_ =
        room_.reserve<u32>({backward_ctas(factors_.groups), slots, config_.shape.rows, 2});
    config_.hands_over = true;
    key_gradient_ = list(of_keys);
  }

  i64 all_groups() const { return operands_.all_queries() * operands_.groups; }

  // Each has room of its own for products.
  i64 backward_ctas(int groups) const {
    return lesser<i64>(i64{groups} * (factors_.heads / config_.shape.rows),
                       device_.multiprocessors);
  }

  void launch_by_slabs(Params params, const Launches& launches) const {
    KeyFactorSlab& slab = params.factors;
    slab = factors_;
    slab.words = launches.at(factor_words_);
    slab.products = launches.at(product_words_);
    for (; slab.first < all_groups(); slab.first += slab.groups) {
      slab.groups = static_cast<int>(lesser<i64>(slab.groups, all_groups() - slab.first));
      launches.add(*differentiate_, backward_ctas(slab.groups), &params);
      launches.add(*key_gradient_, i64{slab.groups} * ceil_div(config_.head_dim, kPieceColumns),
                   &params);
    }
  }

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
      if (config_.hands_over || (measuring && !config_.fixed_point)) continue;
      launches.add(*differentiate_, count_tiles(config_.shape.rows), &params);
    }
    if (config_.hands_over) launch_by_slabs(params, launches);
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
  const gpu::Kernel* differentiate_ = nullptr;
  const gpu::Kernel* key_gradient_ = nullptr;
  const gpu::Kernel* round_ = list(Small::kRoundSums);
  const gpu::Kernel* sink_gradient_ = nullptr;
  KeySums sums_;
  KeyFactorSlab factors_;
  SparseWorkspace::Piece<u32> factor_words_;
  SparseWorkspace::Piece<u32> product_words_;
  SparseWorkspace::Piece<u32> sum_words_;
  SparseWorkspace::Piece<u32> bounds_;
  SparseWorkspace::Piece<float> sink_terms_;
};

}  // namespace

std::unique_ptr<Plan> plan_gradients(const SparseProblem& problem, const gpu::DeviceInfo& device) {
  return std::make_unique<GradientPlan>(problem, device);
}

}  // namespace foveate::sparse
