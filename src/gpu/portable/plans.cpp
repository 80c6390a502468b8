// Launches the portable kernels.
#include "gpu/portable/plans.hpp"

#include "gpu/runtime/target.hpp"
#include "gpu/steps/backward.hpp"
#include "gpu/steps/forward.hpp"
#include "gpu/steps/tangent.hpp"
#include "kernels/portable/params.hpp"

namespace foveate::portable {
namespace {

using enum Operand;
using gpu::Operands;

// AMD counts a grid's threads in 32 bits. A CTA that finds more items than CTAs takes several.
constexpr int kMostCtas = 1 << 22;

Config config_for(const gpu::GpuPlan& plan, Pass pass, const SizeClass& size) {
  if (const auto config = configure(plan.problem, pass, size, plan.device)) return *config;
  fail(FOVEATE_UNSUPPORTED, "no tile fits in ", gpu::shared_limit(plan.device), " shared bytes");
}

gpu::ListedKernel kernel_of(const Config& config, const std::string& target) {
  return {spec_of(config, target), {config.shape.threads(), config.shared_bytes()}};
}

CommonParams common_params(const Operands& operands, const schedule::Schedule& schedule) {
  const auto column_bytes = [&](Operand operand) {
    const Layout& layout = operands.problem.layouts[operand];
    return layout.dim * gpu::element_bytes(layout);
  };
  return operands.common<CommonParams>(
      schedule, operands.bytes(kQ), operands.bytes(kK), operands.bytes(kV), operands.bytes(kDout),
      pages_of(operands.problem, operands.buffers), column_bytes(kK), column_bytes(kV));
}

// A kernel that takes tiles from the scheduler.
struct TileKernel {
  TileKernel(gpu::GpuPlan& plan, Pass pass, const SizeClass& size)
      : config(config_for(plan, pass, size)), kernel(*plan.list(kernel_of(config, plan.target))) {}

  gpu::PlannedSchedule plan_schedule(gpu::GpuPlan& plan) const {
    const Problem& problem = plan.problem;
    const Shape& shape = config.shape;
    const schedule::TileShape tile{config.side(), shape.rows(), shape.columns,
                                   config.packs_and_splits, config.packs_and_splits};
    if (config.stream_k) {
      return gpu::PlannedSchedule::in_stream_k(problem, gpu::tiling_for(problem, plan.device, tile),
                                               shape.resident * plan.device.multiprocessors);
    }
    // A CTA overlaps nothing with its next tile, so it would gain nothing by staying.
    const bool leaves = problem.schedule == FOVEATE_SCHEDULE_AUTO && !config.packs_and_splits;
    return {plan, tile, leaves ? FOVEATE_SCHEDULE_SINGLE_TILE : problem.schedule, shape.resident};
  }

  template <class Params>
  void launch(const Operands& operands, const gpu::PlannedSchedule& schedule, const Params& params,
              gpu::Launches& launches) const {
    launches.add(kernel, std::min<unsigned>(schedule.ctas(), kMostCtas), params,
                 config.pass == Pass::kPrePost ? nullptr : operands.graph);
  }

  Config config;
  const gpu::Kernel& kernel;
};

gpu::ScoreOutput::Grid grid_of(const Config& config, const gpu::DeviceInfo& device) {
  const Shape& shape = config.shape;
  return {shape.rows(), shape.columns, shape.resident * device.multiprocessors, kMostCtas};
}

class ScoreOutput final : public gpu::ScoreOutput {
 public:
  ScoreOutput(gpu::GpuPlan& plan, const Config& config)
      : gpu::ScoreOutput(plan, kernel_of(config, plan.target), grid_of(config, plan.device)) {}

 private:
  void launch_tiles(const Operands& operands, const Arguments& arguments,
                    gpu::Launches& launches) const override {
    const ScoreOutputParams params{common_params(operands, arguments.schedule),
                                   arguments.normalizers,
                                   arguments.delta,
                                   {arguments.result, shape_, arguments.in_parts}};
    launches.add(kernel_, ctas_, &params);
  }
};

class ForwardPlan final : public gpu::ForwardPlan {
 public:
  ForwardPlan(const Problem& posed, const gpu::DeviceInfo& info, const SizeClass& size)
      : gpu::ForwardPlan(posed, info, gpu::plain_target(info)), main_(*this, Pass::kForward, size) {
    if (problem.has(kWeights)) {
      add_weights(std::make_unique<ScoreOutput>(*this, config_for(*this, Pass::kWeights, size)));
    }
    schedule_ = main_.plan_schedule(*this);
    add_first_steps(main_.config.variant, needs_audit());
    add_combine(problem.value_dim);
  }

  std::string summary() const override {
    return concat("portable forward for ", target, " (",
                  main_.config.packs_and_splits ? "packed heads, " : "", schedule_.summary(), ")");
  }

 private:
  void attend(const Operands& operands, const gpu::ForwardArguments& arguments,
              gpu::Launches& launches) const override {
    ForwardParams params{common_params(operands, arguments.schedule),
                         arguments.results,
                         arguments.split_results,
                         operands.broadcast(kVScale),
                         {operands.bytes(kQRope), problem.layouts[kQ].sizes[3]}};
    params.common.q = gpu::in_bytes(arguments.q_layout, arguments.q);
    main_.launch(operands, schedule_, params, launches);
  }

  TileKernel main_;
};

QueryGradientParams query_params(const Operands& operands, const schedule::Schedule& schedule,
                                 const kernels::Normalizers& normalizers,
                                 const kernels::RowStatistics& statistics) {
  return {common_params(operands, schedule),
          operands.bytes(kOut),
          operands.bytes(kOutResidual),
          normalizers,
          operands.direct<const float>(kDlse),
          operands.halfwords(kDq),
          statistics,
          {}};
}

// One kernel makes all the gradients. With a bias's, it runs in the place of that one's kernel.
class ShortBackwardPlan final : public gpu::BackwardPlan {
 public:
  ShortBackwardPlan(const Problem& posed, const gpu::DeviceInfo& info, const SizeClass& size)
      : gpu::BackwardPlan(posed, info, gpu::plain_target(info)) {
    const Config config = config_for(*this, Pass::kShortBackward, size);
    const Shape& shape = config.shape;
    by_queries_ = {
        *this, {Side::kQuery, shape.rows(), shape.columns}, FOVEATE_SCHEDULE_SINGLE_TILE};
    reserve_statistics();
    add_steps(config.variant);
    if (problem.has(kDbias)) {
      bias_gradient_ = std::make_unique<WithBias>(*this, config);
    } else {
      kernel_ = list(kernel_of(config, target));
    }
  }

  std::string summary() const override {
    return concat("portable backward for ", target, ": short (", by_queries_.summary(), ")",
                  bias_summary());
  }

 private:
  static ShortBackwardParams params_of(const Operands& operands, const schedule::Schedule& schedule,
                                       const kernels::Normalizers& normalizers,
                                       const Strided<float>& delta, const ScoreResult& dbias) {
    const i64 rows = delta.batch_stride * operands.problem.batch_entries();
    return {query_params(operands, schedule, normalizers, {delta, rows}), operands.halfwords(kDk),
            operands.halfwords(kDv), dbias};
  }

  class WithBias final : public gpu::ScoreOutput {
   public:
    WithBias(gpu::GpuPlan& plan, const Config& config)
        : gpu::ScoreOutput(plan, kernel_of(config, plan.target), grid_of(config, plan.device)) {}

   private:
    void launch_tiles(const Operands& operands, const Arguments& arguments,
                      gpu::Launches& launches) const override {
      const ShortBackwardParams params =
          params_of(operands, arguments.schedule, arguments.normalizers, arguments.delta,
                    {arguments.result, shape_, arguments.in_parts});
      launches.add(kernel_, ctas_, &params);
    }
  };

  void differentiate(const Operands& operands, const Arguments& arguments,
                     gpu::Launches& launches) const override {
    if (kernel_ == nullptr) return;
    const schedule::ResultShape each{problem.sequences, problem.heads, problem.rows_q,
                                     problem.rows_k};
    const ShortBackwardParams params =
        params_of(operands, arguments.by_queries, arguments.normalizers, arguments.statistics.delta,
                  {{}, each, false});
    launches.add(*kernel_, std::min<unsigned>(by_queries_.ctas(), kMostCtas), &params);
  }

  const gpu::Kernel* kernel_ = nullptr;
};

// Unless it is fused, no two CTAs add to the same result, and the bits repeat.
class BackwardPlan final : public gpu::BackwardPlan {
 public:
  BackwardPlan(const Problem& posed, const gpu::DeviceInfo& info, const SizeClass& size)
      : gpu::BackwardPlan(posed, info, gpu::plain_target(info)),
        keys_(*this, Pass::kKeyGradient, size),
        queries_(*this, fused() ? Pass::kPrePost : Pass::kQueryGradient, size) {
    by_keys_ = keys_.plan_schedule(*this);
    by_queries_ = queries_.plan_schedule(*this);
    reserve_statistics();
    sums_ = reserve<float>(fused() ? sums_a_head(problem) * problem.batch_entries() * problem.heads
                                   : 0);
    add_steps(keys_.config.variant);
    if (problem.has(kDbias)) {
      bias_gradient_ =
          std::make_unique<ScoreOutput>(*this, config_for(*this, Pass::kBiasGradient, size));
    }
  }

  std::string summary() const override {
    return concat("portable backward for ", target, ": ", schedules_summary(fused()));
  }

 private:
  bool fused() const { return keys_.config.fused; }

  void differentiate(const Operands& operands, const Arguments& arguments,
                     gpu::Launches& launches) const override {
    const Strided<float> sums{sums_.in(operands.buffers), problem.heads * sums_a_head(problem),
                              sums_a_head(problem), padded(problem.head_dim)};
    QueryGradientParams of_queries =
        query_params(operands, arguments.by_queries, arguments.normalizers, arguments.statistics);
    of_queries.sums = sums;
    const KeyGradientParams of_keys{common_params(operands, arguments.by_keys),
                                    operands.halfwords(kDk), operands.halfwords(kDv),
                                    arguments.statistics, sums};
    queries_.launch(operands, by_queries_, of_queries, launches);
    keys_.launch(operands, by_keys_, of_keys, launches);
    if (!fused()) return;
    // The first pass has used up the schedule's tickets, if it has any.
    if (by_queries_.draws_tickets()) prepare({arguments.by_queries}, launches);
    of_queries.post = true;
    queries_.launch(operands, by_queries_, of_queries, launches);
  }

  TileKernel keys_;
  TileKernel queries_;
  gpu::Reserved<float> sums_;
};

class TangentPlan final : public gpu::TangentPlan {
 public:
  TangentPlan(const Problem& posed, const gpu::DeviceInfo& info, const SizeClass& size)
      : gpu::TangentPlan(posed, info, gpu::plain_target(info)), main_(*this, Pass::kTangent, size) {
    schedule_ = main_.plan_schedule(*this);
    add_steps(main_.config.variant);
  }

  std::string summary() const override {
    return concat("portable tangent for ", target, " (", schedule_.summary(), ")");
  }

 private:
  void differentiate(const Operands& operands, const schedule::Schedule& schedule,
                     const kernels::TangentOperands& own, gpu::Launches& launches) const override {
    const CommonParams common = common_params(operands, schedule);
    TangentParams params{common, common, own};
    params.tangents.q = operands.bytes(kDq);
    params.tangents.k = operands.bytes(kDk);
    params.tangents.v = operands.bytes(kDv);
    main_.launch(operands, schedule_, params, launches);
  }

  TileKernel main_;
};

}  // namespace

std::unique_ptr<Plan> plan_pass(const Problem& problem, const gpu::DeviceInfo& device,
                                const SizeClass& size) {
  for (const Operand operand : gpu::kMatrices) {
    if (!gpu::is_read_apart(problem, operand)) gpu::check_strides(problem, operand);
  }
  gpu::check_rope_start(problem);
  if (problem.direction == FOVEATE_FORWARD)
    return std::make_unique<ForwardPlan>(problem, device, size);
  if (problem.direction == FOVEATE_TANGENT) {
    return std::make_unique<TangentPlan>(problem, device, size);
  }
  if (size.short_rows != 0) return std::make_unique<ShortBackwardPlan>(problem, device, size);
  return std::make_unique<BackwardPlan>(problem, device, size);
}

}  // namespace foveate::portable
