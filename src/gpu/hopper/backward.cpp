// Launches kernels/hopper/backward/key_gradient.cuh, and what dQ needs beside it: the
// query-gradient kernel, or, if it is fused, the preprocess and the postprocess. If it
// splits query groups, dK and dV have those too.
#include "gpu/steps/backward.hpp"

#include "gpu/hopper/group_split.hpp"
#include "gpu/hopper/operands.hpp"
#include "gpu/hopper/plans.hpp"

namespace foveate::hopper {
namespace {

using enum Operand;

// Empty unless the key tiles are to do most of the work of those two.
schedule::Overlap overlap_for(const Problem& problem, const KeyGradientConfig& config,
                              const gpu::PlannedSchedule& key_tiles) {
  const int tiles = ceil_div(problem.rows_k, config.rows());
  if (config.split || problem.ragged() || problem.rows_q == 0 || tiles < 2 ||
      !key_tiles.draws_tickets())
    return {};
  // A wave ahead and two behind: the nearer, the more of the sums stay in L2.
  const int wave = ceil_div(static_cast<int>(key_tiles.ctas()), tiles);
  const int units = problem.sequences * problem.kv_heads;
  // Short sequences at dim 128 keep memory busy as it is, and gain nothing.
  const int keys = problem.mean_sequence().typical_partners(Side::kQuery);
  if (units < 3 * (wave + 1) || (problem.head_dim > kPanelColumns && keys < 1536)) return {};
  const int slabs = gpu::checked_items(slabs_a_head(problem), problem.group_size());
  return {.units = units,
          .tiles = tiles,
          .kv_heads = problem.kv_heads,
          .members = problem.group_size(),
          .share_slabs = round_up(ceil_div(slabs, tiles), config.shape.consumer_warps()),
          .lead = wave + 1,
          .lag = 2 * wave + 1};
}

class BackwardPlan final : public gpu::BackwardPlan {
 public:
  BackwardPlan(const Problem& posed, const gpu::DeviceInfo& info, const SizeClass& size)
      : gpu::BackwardPlan(posed, info, kTarget),
        keys_(key_gradient_config(problem, size)),
        queries_(query_gradient_config(problem, size)),
        parts_(keys_.split ? size.group_parts : 1) {
    by_keys_ = {*this, {Side::kKey, keys_.rows(), keys_.shape.columns}, policy(), 1, parts_};
    // L2 holds few whole groups, whose longest items would then start too late.
    if (problem.group_size() > 1 && (problem.ragged() || !problem.band.hides_nothing()))
      by_keys_.end_on(2 * device.multiprocessors, problem);
    reserve_statistics();
    if (keys_.split) plan_key_sums();
    if (keys_.fused) {
      plan_pre_post();
    } else {
      by_queries_ = {*this, {Side::kQuery, queries_.rows(), queries_.shape.columns}, policy()};
      before_ = list(kernel_of(queries_));
    }
    add_steps(keys_.variant);
    if (problem.has(kDbias))
      bias_gradient_ = plan_score_output(*this, score_output_config(problem, size));
    if (keys_.variant.bias == Access::kStaged) require_alignment(kBias);
  }

  std::string summary() const override {
    return "hopper backward: " + schedules_summary(keys_.fused, overlaps() ? ", overlapped" : "");
  }

 private:
  bool overlaps() const { return overlap_.units > 0; }
  // Two CTAs would draw different tickets.
  foveate_schedule policy() const {
    return keys_.halved ? FOVEATE_SCHEDULE_SINGLE_TILE : problem.schedule;
  }

  void plan_pre_post() {
    by_queries_ = {*this, PrePostConfig::kTile, FOVEATE_SCHEDULE_SINGLE_TILE};
    overlap_ = overlap_for(problem, keys_, by_keys_);
    if (overlaps()) by_keys_.keep_order(overlap_.lead, problem.rows_q);
    sums_ = reserve<float>(sum_floats(problem));
    counts_ = reserve<u32>(i64{overlap_.units} * (2 + overlap_.tiles));
    for (const bool post : {false, true}) {
      const PrePostConfig config{keys_.variant.element, problem.head_dim, problem.value_dim, post};
      (post ? after_ : before_) = list({spec_of(config), {PrePostConfig::kThreads}});
    }
  }

  void plan_key_sums() {
    const i64 keys = i64{problem.batch_entries()} * problem.kv_heads * problem.rows_k;
    const int copies = copies_for(keys_, parts_);
    dk_sums_ = reserve<float>(keys * KeySums::floats_in_rest(problem.head_dim, copies));
    dv_sums_ = reserve<float>(keys * KeySums::floats_in_rest(problem.value_dim, copies));
    const auto kernel = [&](bool post) {
      const KeyPrePostConfig config{keys_.variant.element, problem.head_dim, problem.value_dim,
                                    keys_.rows(), post};
      return list({spec_of(config), {config.threads()}});
    };
    if (keys_.fused) clear_keys_ = kernel(false);
    round_keys_ = kernel(true);
  }

  void differentiate(const Operands& operands, const Arguments& arguments,
                     gpu::Launches& launches) const override {
    const RowOperands rows{.out = operands.direct<const u16>(kOut),
                           .residuals = operands.direct<const char>(kOutResidual),
                           .dout = operands.direct<const u16>(kDout),
                           .normalizers = arguments.normalizers,
                           .dlse = operands.direct<const float>(kDlse),
                           .statistics = arguments.statistics};
    const KeyGradientParams keys = bind_keys(operands, arguments.by_keys, rows);
    const unsigned tiles = by_queries_.ctas();
    if (!keys_.fused) {
      const QueryGradientParams queries = bind_queries(operands, arguments.by_queries, rows);
      // Where each fills the GPU, letting these kernels start early costs up to 10 us.
      const bool fills = tiles >= static_cast<unsigned>(device.multiprocessors);
      if (fills) launches.drain();
      launches.add(*before_, tiles * keys_.ctas_an_item(), queries, operands.graph);
      if (fills) launches.drain();
      return launch_keys(operands, keys, launches);
    }
    const PrePostParams pass{arguments.by_queries, keys.pre_post};
    launches.add(*before_, overlaps() ? overlap_.lead * overlap_.tiles : tiles, &pass);
    launch_keys(operands, keys, launches);
    launches.add(*after_, overlaps() ? overlap_.units * overlap_.tiles : tiles, &pass);
  }

  void launch_keys(const Operands& operands, const KeyGradientParams& keys,
                   gpu::Launches& launches) const {
    const rules::Batch& batch = keys.common.schedule.batch;
    const KeyPrePostParams pass{by_keys_.bind_whole_groups(batch, operands.buffers), keys.split};
    if (clear_keys_ != nullptr) launches.add(*clear_keys_, by_keys_.whole_group_ctas(), &pass);
    launches.add(key_kernel_, by_keys_.ctas() * keys_.ctas_an_item(), keys, operands.graph);
    // The ranks of a packed batch run several calls at once, and the next CTAs would sit waiting on
    // the multiprocessors that the others need. After two kernels, they would crowd on the first
    // that come free.
    if (keys_.fused ? batch.packed() : keys_.split) launches.drain();
    if (round_keys_ != nullptr) launches.add(*round_keys_, by_keys_.whole_group_ctas(), &pass);
  }

  GroupSplit bind_split(const Operands& operands) const {
    const int copies = copies_for(keys_, parts_);
    const kernels::ScoreParams scores = gpu::score_params(problem, operands.buffers);
    const auto sums = [&](Operand result, gpu::Reserved<float> rest, int dim, float factor) {
      const i64 row = KeySums::floats_in_rest(dim, copies);
      const i64 head = row * problem.rows_k;
      return KeySums{operands.direct<u16>(result),
                     {rest.in(operands.buffers), head * problem.kv_heads, head, row},
                     copies,
                     factor};
    };
    return {
        parts_, sums(kDk, dk_sums_, problem.head_dim, scores.scale),
        sums(kDv, dv_sums_, problem.value_dim, keys_.variant.dropout ? scores.survivor_scale : 1)};
  }

  PrePostOperands bind_pre_post(const Operands& operands, const RowOperands& rows) const {
    schedule::Overlap overlap = overlap_;
    overlap.prepared = counts_.in(operands.buffers);
    overlap.summed = overlap.prepared + overlap.units;
    overlap.rounded = overlap.summed + overlap.units;
    return {.rows = rows,
            .sums = {sums_.in(operands.buffers), problem.heads, slabs_a_head(problem),
                     problem.packed ? 1 : 0},
            .dq = operands.direct<u16>(kDq),
            .scale = problem.scores.scale,
            .overlap = overlap};
  }

  QueryGradientParams bind_queries(const Operands& operands, const schedule::Schedule& schedule,
                                   const RowOperands& rows) const {
    const int queries = queries_.rows();
    return {.common = common_params(operands, queries_.variant, schedule, queries),
            .inputs = tma_inputs(operands, queries, queries_.shape.columns),
            .dout_map = map_of(operands, kDout, queries),
            .out_map = map_of(operands, kOut, queries),
            .rows = rows,
            .dq = operands.direct<u16>(kDq)};
  }

  KeyGradientParams bind_keys(const Operands& operands, const schedule::Schedule& schedule,
                              const RowOperands& rows) const {
    const int queries = keys_.shape.columns;
    return {.common = common_params(operands, keys_.variant, schedule, queries),
            .inputs = tma_inputs(operands, queries, keys_.rows()),
            .dout = map_of(operands, kDout, queries),
            .dk = operands.direct<u16>(kDk),
            .dv = operands.direct<u16>(kDv),
            .pre_post =
                keys_.fused ? bind_pre_post(operands, rows) : PrePostOperands{rows, {}, {}, 0, {}},
            .dk_map = keys_.fused ? map_of(operands, kDk, kWarpgroupRows) : TensorMap{},
            .dv_map = keys_.fused ? map_of(operands, kDv, kWarpgroupRows) : TensorMap{},
            .split = keys_.split ? bind_split(operands) : GroupSplit{}};
  }

  KeyGradientConfig keys_;
  QueryGradientConfig queries_;
  int parts_;  // of a query group
  const gpu::Kernel& key_kernel_ = *list(kernel_of(keys_));
  const gpu::Kernel* before_ = nullptr;
  // These four if groups are split.
  const gpu::Kernel* clear_keys_ = nullptr;
  const gpu::Kernel* round_keys_ = nullptr;
  gpu::Reserved<float> dk_sums_;
  gpu::Reserved<float> dv_sums_;
  // The rest if it is fused.
  const gpu::Kernel* after_ = nullptr;
  schedule::Overlap overlap_{};
  gpu::Reserved<float> sums_;
  gpu::Reserved<u32> counts_;
};

}  // namespace

std::unique_ptr<Plan> plan_backward(const Problem& problem, const gpu::DeviceInfo& device,
                                    const SizeClass& size) {
  return std::make_unique<BackwardPlan>(problem, device, size);
}

}  // namespace foveate::hopper
