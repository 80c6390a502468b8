#include "gpu/planned_schedule.hpp"

#include <algorithm>
#include <limits>

#include "core/error.hpp"
#include "kernels/common/prepare_params.hpp"

namespace foveate::gpu {
namespace {

using schedule::Policy;

schedule::Tiling tiling_for(const Problem& problem, const DeviceInfo& device, Side side, int rows,
                            int columns) {
  const bool queries = side == Side::kQuery;
  // L2 is two halves that each keep their own copy, and the held tiles and results pass through.
  const i64 budget = device.l2_bytes / 3;
  // A key tile streams the queries of its whole group.
  const i64 column_bytes =
      i64{2} * (problem.head_dim + problem.value_dim) * (queries ? 1 : problem.group_size());
  return {.band = problem.band,
          .side = side,
          .rows = rows,
          .columns = columns,
          .heads = queries ? problem.heads : problem.kv_heads,
          .sharing_heads = queries ? problem.group_size() : 1,
          .cached_columns = static_cast<int>(budget / column_bytes)};
}

i64 slots_of(const Problem& problem) { return i64{problem.sequences} + (problem.packed ? 2 : 0); }

// Exact for a dense batch. In a packed one, any slot may end in a partial tile.
i64 most_items(const Problem& problem, const schedule::Tiling& tiling) {
  const i64 rows = tiling.side == Side::kQuery ? problem.rows_q : problem.rows_k;
  const i64 tiles = problem.packed ? std::min(rows, rows / tiling.rows + slots_of(problem))
                                   : ceil_div<i64>(rows, tiling.rows) * problem.sequences;
  constexpr i64 kLimit = std::numeric_limits<int>::max();
  if (tiles > kLimit / tiling.heads) {
    fail(FOVEATE_UNSUPPORTED, "the problem has ", tiles, " tiles in each of ", tiling.heads,
         " heads; one call on a GPU takes at most ", kLimit, " in all");
  }
  return tiles * tiling.heads;
}

Policy policy_for(const Problem& problem, bool one_wave) {
  switch (problem.schedule) {
    case FOVEATE_SCHEDULE_SINGLE_TILE:
      return Policy::kSingleTile;
    case FOVEATE_SCHEDULE_STATIC_PERSISTENT:
      return Policy::kStaticPersistent;
    case FOVEATE_SCHEDULE_DYNAMIC_PERSISTENT:
      return Policy::kDynamicPersistent;
    default:
      if (one_wave) return Policy::kSingleTile;
      const bool equal_items = problem.band.hides_nothing() && !problem.ragged();
      return equal_items ? Policy::kStaticPersistent : Policy::kDynamicPersistent;
  }
}

const char* name_of(Policy policy) {
  if (policy == Policy::kSingleTile) return "single tile";
  return policy == Policy::kStaticPersistent ? "static persistent" : "dynamic persistent";
}

}  // namespace

std::size_t WorkspaceLayout::reserve(std::size_t bytes) {
  const std::size_t offset = round_up<std::size_t>(bytes_, FOVEATE_WORKSPACE_ALIGNMENT);
  bytes_ = offset + bytes;
  return offset;
}

PlannedSchedule::PlannedSchedule(const Problem& problem, const DeviceInfo& device, Side side,
                                 int rows, int columns, WorkspaceLayout& workspace)
    : tiling_(tiling_for(problem, device, side, rows, columns)) {
  const i64 items = most_items(problem, tiling_);
  policy_ = policy_for(problem, items <= device.multiprocessors);
  blocks_ = static_cast<unsigned>(
      policy_ == Policy::kSingleTile ? items : std::min<i64>(items, device.multiprocessors));
  needs_table_ = items > 0 && (problem.ragged() || policy_ == Policy::kDynamicPersistent);
  if (needs_table_) {
    table_offset_ =
        workspace.reserve(schedule::Table::bytes(problem.ragged() ? slots_of(problem) : 0));
  }
}

schedule::Schedule PlannedSchedule::bind(const rules::Batch& batch, void* workspace) const {
  void* table = needs_table_ ? static_cast<char*>(workspace) + table_offset_ : nullptr;
  return {tiling_, batch, policy_, static_cast<schedule::Table*>(table)};
}

std::string PlannedSchedule::summary() const {
  return concat(tiling_.rows, "x", tiling_.columns, ", ", name_of(policy_), ", ", blocks_,
                " blocks");
}

KernelRequest prepare_request(const std::string& target, Kernel& result) {
  return {{"foveate_prepare", "#include \"kernels/common/prepare.cuh\"\n", target},
          kernels::PrepareParams::kThreads,
          0,
          &result};
}

void Launches::prepare(const Kernel& kernel, std::initializer_list<schedule::Schedule> schedules) {
  kernels::PrepareParams params{};
  unsigned tables = 0;
  for (const schedule::Schedule& schedule : schedules) {
    if (schedule.table != nullptr) params.schedules[tables++] = schedule;
  }
  add(kernel, tables, &params);
}

void Launches::add(const Kernel& kernel, unsigned blocks, const void* params) {
  if (blocks == 0) return;
  launch(kernel, blocks, params, stream_, start_);
  start_ = Start::kOverlapPrevious;
}

}  // namespace foveate::gpu
