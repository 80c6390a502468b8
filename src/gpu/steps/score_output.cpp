#include "gpu/steps/score_output.hpp"

#include <algorithm>

namespace foveate::gpu {
namespace {

i64 elements_of(const schedule::ResultShape& shape) {
  return i64{shape.heads} * shape.queries * shape.keys;
}

// A bias that many sequences share may have too few tiles to fill the GPU.
int best_parts(const Problem& problem, const schedule::ResultShape& shape, i64 tiles,
               int resident) {
  // In the time that a CTA takes for one tile of one sequence.
  constexpr i64 kStore = 2;
  constexpr i64 kLaunch = 3;
  if (tiles == 0) return 1;
  // The parts take no more memory than K in fp32.
  const i64 room =
      i64{problem.batch_entries()} * problem.rows_k * problem.kv_heads * problem.head_dim;
  const i64 most =
      std::min({i64{problem.sequences}, i64{4} * resident / tiles, room / elements_of(shape)});
  const auto time = [&](i64 parts) {
    return ceil_div<i64>(tiles * parts, resident) *
               (ceil_div<i64>(problem.sequences, parts) + kStore) +
           (parts > 1 ? kLaunch : 0);
  };
  i64 best = 1;
  for (i64 parts = 2; parts <= most; ++parts) best = time(parts) < time(best) ? parts : best;
  return static_cast<int>(best);
}

}  // namespace

ScoreOutput::ScoreOutput(GpuPlan& plan, ListedKernel kernel, const Grid& grid)
    : kernel_(*plan.list(std::move(kernel))),
      result_(plan.problem.has(Operand::kWeights) ? Operand::kWeights : Operand::kDbias),
      tiling_{plan.problem.band, Side::kQuery, grid.rows, grid.columns, plan.problem.heads, 1, 0} {
  const auto [batch, queries, heads, keys] = plan.problem.layouts[result_].sizes;
  shape_ = {batch, heads, queries, keys};
  const i64 tiles = schedule::ResultShape{1, 1, queries, keys}.tiles(tiling_);
  if (result_ == Operand::kDbias && batch == 1) {
    shape_.batch = best_parts(plan.problem, shape_, tiles * heads, grid.resident);
  }
  if (shape_.batch != batch) {
    sum_ = plan.list(Small::kSumBiasParts);
    parts_ = plan.reserve<float>(shape_.batch * elements_of(shape_));
  }
  ctas_ = std::min(checked_items(tiles, i64{shape_.batch} * heads), grid.most_ctas);
}

void ScoreOutput::launch(const Operands& operands, const schedule::Schedule& schedule,
                         const kernels::Normalizers& normalizers,
                         const kernels::Strided<float>& delta, Launches& launches) const {
  Arguments arguments{schedule, normalizers, delta, operands.broadcast(result_), sum_ != nullptr};
  arguments.schedule.tiling = tiling_;
  if (sum_ == nullptr) return launch_tiles(operands, arguments, launches);

  const kernels::BiasPartsParams sum{parts_.in(operands.buffers), shape_, arguments.result,
                                     operands.problem.layouts[result_].dtype == FOVEATE_FLOAT32};
  rules::BroadcastView& parts = arguments.result;
  parts.data = parts_.in(operands.buffers);
  parts.batch_stride = elements_of(shape_);
  parts.head_stride = i64{shape_.queries} * shape_.keys;
  parts.query_stride = shape_.keys;
  parts.key_stride = 1;
  launch_tiles(operands, arguments, launches);
  const i64 ctas = ceil_div<i64>(elements_of(shape_), kernels::kSmallKernelThreads);
  launches.add(*sum_, static_cast<unsigned>(ctas), &sum);
}

}  // namespace foveate::gpu
