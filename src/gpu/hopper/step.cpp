// Launches a step on a cache: the forward kernel for its long requests and shared prefixes, the
// decoding kernel beside it for the short ones, and a small kernel that finishes both.
#include <algorithm>

#include "gpu/hopper/operands.hpp"
#include "gpu/hopper/plans.hpp"

namespace foveate::hopper {
namespace {

// A multiprocessor decodes a key in the time that this many rows of a tile take to meet one.
constexpr float kRowsADecode = 90;

class StepPlan final : public ForwardPlan {
 public:
  StepPlan(const Problem& posed, const gpu::DeviceInfo& info, const ForwardConfig& tiles,
           const std::optional<DecodeConfig>& decodes, bool expects_long)
      : ForwardPlan(posed, info), tiles_(tiles), tile_kernel_(*list(kernel_of(tiles))) {
    const bool finds_prefixes = decodes && problem.scheduled && gpu::may_share_prefixes(problem);
    // To the schedule, a pair is one CTA on one multiprocessor.
    gpu::DeviceInfo scheduled = device;
    scheduled.multiprocessors = std::max(device.multiprocessors / tiles.ctas_a_tile(), 1);
    const int most_results = (finds_prefixes ? 6 : 3) * scheduled.multiprocessors;
    schedule_ =
        gpu::PlannedSchedule::in_step(problem, scheduled, tiles.tile(), most_results, expects_long);
    // The planner's own choice of that policy depends on the capacity, and the recipe mustn't.
    const bool cta_for_each = problem.schedule == FOVEATE_SCHEDULE_SINGLE_TILE;
    schedule::StepRecipe recipe{.tiles = schedule_.tiling(),
                                .decodes = {},
                                .ctas = scheduled.multiprocessors,
                                .forced_splits = schedule_.forced_splits(),
                                .most_results = most_results,
                                .finds_prefixes = finds_prefixes ? 1 : 0,
                                .has_cta_for_each = cta_for_each ? 1 : 0,
                                .spare_ctas = 0,
                                .decode_pace = 0};
    const int tile_rows =
        problem.rows_q * recipe.tiles.pack * (finds_prefixes ? problem.batch_entries() : 1);
    tile_parts_ = {*this, schedule_.most_split_results(), std::min(recipe.tiles.rows, tile_rows),
                   tiles.v_tile_dim()};
    tile_items_ = reserve<schedule::WorkItem>(schedule_.most_split_results());
    if (decodes) add_decodes(*decodes, recipe);
    step_ = std::make_unique<gpu::StepSchedule>(*this, recipe, shares_);
    if (problem.scheduled && schedule_.draws_tickets()) {
      tickets_ = reserve<schedule::Table>(1);
      require_tables();
    }
    add_first_steps(tiles.variant, false);
  }

  std::string summary() const override {
    return concat(
        "hopper step (", load_name(tiles_), schedule_.summary(),
        shares_ > 0 ? concat("; decoding, ", decode_rows_, " rows, ", shares_, " stream-K") : "",
        ")");
  }

  int splits() const override { return std::max(schedule_.most_splits(), shares_); }

  void fill_step_schedule(const Buffers& buffers) const override {
    const gpu::DeviceScope scope(problem.device_index);
    gpu::check_index_data_if_asked(problem, buffers);
    gpu::Launches launches(buffers.stream);
    step_->make(step_->bind(batch_of(problem, buffers), buffers), launches);
  }

 private:
  void add_decodes(const DecodeConfig& config, schedule::StepRecipe& recipe) {
    decode_kernel_ = list(kernel_of(config));
    recipe.decodes = decode_tiling(problem, config);
    decode_rows_ = config.rows();
    shares_ = std::max(decode_ctas(problem, device, config) / problem.kv_heads, 1);
    const int parts = gpu::checked_items(i64{shares_} + problem.sequences + 2, problem.kv_heads);
    decode_parts_ = {*this, parts, config.rows(), problem.value_dim};
    recipe.spare_ctas = device.multiprocessors * 3 / 10;
    recipe.decode_pace = kRowsADecode / static_cast<float>(recipe.tiles.rows);
  }

  void check(const Buffers& buffers, const Buffers& on_host) const override {
    step_->check(buffers, on_host);
  }

  void attend(const Operands& operands, const gpu::ForwardArguments& arguments,
              gpu::Launches& launches) const override {
    // There is no row. The last launch would read the schedule with no kernel to vouch for it.
    if (schedule_.ctas() == 0) return;
    const Buffers& buffers = operands.buffers;
    const kernels::FinishStepParams last{
        step_->bind(arguments.schedule.batch, buffers),
        tile_parts_.bind(buffers, nullptr, tile_items_.in(buffers)),
        decode_parts_.bind(buffers),
        arguments.results,
        problem.value_dim,
        unit(),
        kernels::FinishStepParams::kSlices * tiles_.ctas_a_tile(),
        tiles_.latent ? 1 : 0};
    const schedule::Step& step = last.of.step;
    ForwardParams of_tiles = forward_params(operands, arguments, tiles_);
    of_tiles.split_results = last.tile_parts;
    of_tiles.step = step;
    of_tiles.common.schedule.table = tickets_ ? tickets_->in(buffers) : step.table;
    if (!problem.scheduled) step_->make(last.of, launches);
    if (tickets_)
      prepare({{.tiling = {},
                .batch = {},
                .policy = {},
                .splitting = {},
                .table = tickets_->in(buffers)}},
              launches);
    launches.add(tile_kernel_, schedule_.ctas() * tiles_.ctas_a_tile(), &of_tiles);
    if (decode_kernel_ != nullptr) {
      DecodeParams of_decodes =
          decode_params(operands, arguments, last.of.recipe.decodes, shares_, last.decode_parts);
      of_decodes.step = step;
      launches.add(*decode_kernel_, shares_ * problem.kv_heads, &of_decodes);
    }
    step_->finish(last, schedule_.most_split_results(), launches);
  }

  ForwardConfig tiles_;
  const gpu::Kernel& tile_kernel_;
  const gpu::Kernel* decode_kernel_ = nullptr;
  int decode_rows_ = 0;
  int shares_ = 0;
  gpu::ReservedParts tile_parts_;
  gpu::Reserved<schedule::WorkItem> tile_items_;
  gpu::ReservedParts decode_parts_;
  std::unique_ptr<gpu::StepSchedule> step_;
  std::optional<gpu::Reserved<schedule::Table>> tickets_;  // as the caller's schedule is only read
};

}  // namespace

std::unique_ptr<Plan> plan_step(const Problem& problem, const gpu::DeviceInfo& device,
                                const ForwardConfig& tiles,
                                const std::optional<DecodeConfig>& decodes, bool expects_long) {
  return std::make_unique<StepPlan>(problem, device, tiles, decodes, expects_long);
}

}  // namespace foveate::hopper
