#include "gpu/steps/planned_schedule.hpp"

#include <algorithm>
#include <limits>

#include "schedule/stream_k.hpp"

namespace foveate::gpu {
namespace {

using schedule::Policy;
using schedule::TileShape;

// How many query heads share the rows of a tile that packs them.
int pack_of(const Problem& problem) {
  // Dropout draws for a thread's two rows at once, which must then be of one head.
  const bool packs =
      problem.dropped_steps == 0 && i64{problem.rows_q} * problem.group_size() <= kMaxRows;
  return packs ? problem.group_size() : 1;
}

i64 all_sequences(const Problem& problem) {
  return i64{problem.sequences} + (problem.packed ? 2 : 0);
}

// Exact for a dense batch. In a packed one, any sequence may end in a partial tile.
int most_items(const Problem& problem, const schedule::Tiling& tiling) {
  const i64 rows =
      i64{tiling.pack} * (tiling.side == Side::kQuery ? problem.rows_q : problem.rows_k);
  const i64 tiles = problem.packed ? std::min(rows, rows / tiling.rows + all_sequences(problem))
                                   : ceil_div<i64>(rows, tiling.rows) * problem.sequences;
  return checked_items(tiles, tiling.heads);
}

struct NamedPolicy {
  Policy policy;
  foveate_schedule forced_by;
  const char* name;
};

constexpr auto kPolicies = std::to_array<NamedPolicy>({
    {Policy::kSingleTile, FOVEATE_SCHEDULE_SINGLE_TILE, "single tile"},
    {Policy::kStaticPersistent, FOVEATE_SCHEDULE_STATIC_PERSISTENT, "static persistent"},
    {Policy::kDynamicPersistent, FOVEATE_SCHEDULE_DYNAMIC_PERSISTENT, "dynamic persistent"},
});

// Whether waves that go to and fro share out the items of a dense batch well enough.
bool is_balanced_by_waves(const Problem& problem, const schedule::Tiling& tiling, i64 waves) {
  if (problem.ragged() || problem.has(Operand::kMask) || problem.flex.has_lists()) return false;
  if (problem.band.hides_nothing() && waves <= 8) return true;
  if (tiling.side != Side::kQuery || problem.direction != FOVEATE_FORWARD) return false;
  // An item this short is over before the next one's ticket has come.
  constexpr int kFewColumns = 320;
  if (problem.mean_sequence().typical_partners(Side::kQuery) <= kFewColumns) return true;
  const i64 columns = i64{problem.sequences} * problem.kv_heads * problem.rows_k;
  const bool longest_first = columns <= tiling.cached_columns;
  return !problem.band.hides_nothing() && longest_first && waves <= 16;
}

// Drawing tickets costs a launch, and gains about 2% even on equal items, as multiprocessors differ
// in their distance from memory.
Policy policy_for(const Problem& problem, const schedule::Tiling& tiling, foveate_schedule asked,
                  i64 items, int wave) {
  const auto* forced = std::ranges::find(kPolicies, asked, &NamedPolicy::forced_by);
  if (forced != kPolicies.end()) return forced->policy;
  if (items <= wave) return Policy::kSingleTile;
  return is_balanced_by_waves(problem, tiling, ceil_div<i64>(items, wave))
             ? Policy::kStaticPersistent
             : Policy::kDynamicPersistent;
}

}  // namespace

schedule::Tiling tiling_for(const Problem& problem, const DeviceInfo& device,
                            const TileShape& shape) {
  const bool queries = shape.side == Side::kQuery;
  const int pack = shape.pack_gqa ? pack_of(problem) : 1;
  // L2 is two halves that each keep their own copy, and the held tiles and results pass through.
  const i64 budget = device.l2_bytes / 3;
  // A key tile streams the queries of its whole group.
  const i64 column_bytes =
      i64{2} * (problem.head_dim + problem.value_dim) * (queries ? 1 : problem.group_size());
  return {.band = problem.band,
          .side = shape.side,
          .rows = shape.rows,
          .columns = shape.columns,
          .heads = queries ? problem.heads / pack / shape.siblings : problem.kv_heads,
          .sharing_heads = queries ? problem.group_size() / pack / shape.siblings : 1,
          .cached_columns = static_cast<int>(budget / column_bytes),
          .pack = pack};
}

i64 most_packed_rows(const Problem& problem) {
  // Without a hint, one sequence of a packed batch may have nearly all the tokens.
  const int tokens = problem.max_seqlen_q > 0
                         ? std::min(problem.max_seqlen_q, problem.rows_q)
                         : problem.rows_q - (problem.packed ? problem.sequences - 1 : 0);
  return i64{tokens} * pack_of(problem);
}

bool allows_stream_k(const Problem& problem, int rows, int columns) {
  const bool free =
      problem.schedule == FOVEATE_SCHEDULE_AUTO && problem.splits == 0 && !problem.batch_invariant;
  const i64 queries = i64{problem.rows_q} * problem.group_size();
  const i64 tiles = all_sequences(problem) + (problem.packed ? queries / rows : 0);
  return free && !problem.key_intervals && queries > 0 && queries <= kMaxRows &&
         problem.sequences > 0 && tiles * (problem.rows_k / columns + 1) <= kMaxRows;
}

bool suits_stream_k(const Problem& problem, int rows, int columns) {
  return !problem.packed && most_packed_rows(problem) <= rows &&
         allows_stream_k(problem, rows, columns);
}

int checked_items(i64 count, i64 times) {
  constexpr i64 kLimit = std::numeric_limits<int>::max() / 2;
  if (times > 0 && count > kLimit / times) {
    fail(FOVEATE_UNSUPPORTED, "the problem has ", count, " x ", times,
         " tiles; one call on a GPU takes at most ", kLimit);
  }
  return static_cast<int>(count * times);
}

PlannedSchedule::PlannedSchedule(GpuPlan& plan, const TileShape& shape, foveate_schedule asked,
                                 int resident, int group_parts)
    : tiling_(tiling_for(plan.problem, plan.device, shape)), group_parts_(group_parts) {
  const Problem& problem = plan.problem;
  whole_group_ctas_ = most_items(problem, tiling_);
  tiling_.heads *= group_parts;
  tiling_.cached_columns *= group_parts;
  const int wave = resident * plan.device.multiprocessors;
  const int unsplit = most_items(problem, tiling_);
  if (shape.split_kv && unsplit > 0) plan_splits(problem, wave, unsplit);
  const int items = splitting_.forced > 1 ? most_split_results_ : unsplit + most_split_results_;
  const bool listed = problem.ragged() || most_splits_ > 1;
  // A small batch fills about one wave, so it needs neither sorting nor tickets.
  const bool lists_itself = shape.split_kv && !problem.packed && asked == FOVEATE_SCHEDULE_AUTO &&
                            problem.sequences <= schedule::SmallTable::kMostSequences &&
                            unsplit <= wave;
  policy_ =
      lists_itself ? Policy::kStaticPersistent : policy_for(problem, tiling_, asked, items, wave);
  ctas_ = policy_ == Policy::kSingleTile ? items : std::min(items, wave);
  // Other kernels ask a packed batch's table whether its offsets are in order.
  if (problem.packed || (items > 0 && !lists_itself && (listed || draws_tickets()))) {
    table_ = plan.reserve<char>(schedule::Table::bytes(listed ? all_sequences(problem) : 0));
    plan.require_tables();
  }
}

PlannedSchedule PlannedSchedule::in_stream_k(const Problem& problem, const schedule::Tiling& tiling,
                                             int wave) {
  PlannedSchedule planned;
  planned.tiling_ = tiling;
  const int groups = std::max(wave / tiling.heads, 1);
  const schedule::StreamKSchedule stream_k{tiling, {}, groups};
  planned.ctas_ = stream_k.ctas();
  planned.most_splits_ = std::clamp(ceil_div(problem.rows_k, tiling.columns), 1, groups);
  planned.most_split_results_ = planned.most_splits_ > 1 ? stream_k.split_results() : 0;
  return planned;
}

PlannedSchedule PlannedSchedule::in_step(const Problem& problem, const DeviceInfo& device,
                                         const TileShape& shape, int most_results, bool tickets) {
  PlannedSchedule planned;
  planned.tiling_ = tiling_for(problem, device, shape);
  const int unsplit = most_items(problem, planned.tiling_);
  if (problem.splits > 0 || problem.batch_invariant) {
    planned.plan_splits(problem, device.multiprocessors, unsplit);
  } else {
    planned.splitting_.forced = 0;
    const int keys = round_up(problem.rows_k, shape.columns);
    planned.most_splits_ = std::clamp(keys / schedule::Splitting::kFewestKeys, 1, most_results);
    planned.most_split_results_ =
        static_cast<int>(std::min<i64>(most_results, i64{unsplit} * planned.most_splits_));
  }
  const int items = unsplit + planned.most_split_results_;
  const bool chosen = problem.schedule != FOVEATE_SCHEDULE_AUTO;
  // Beside a schedule, tickets take a launch to clear, which a few waves don't repay.
  constexpr int kFewWaves = 2;
  const bool few = problem.scheduled && unsplit <= kFewWaves * device.multiprocessors;
  planned.policy_ =
      chosen || (tickets && !few)
          ? policy_for(problem, planned.tiling_, problem.schedule, items, device.multiprocessors)
          : Policy::kStaticPersistent;
  planned.ctas_ =
      planned.policy_ == Policy::kSingleTile ? items : std::min(items, device.multiprocessors);
  return planned;
}

// The capacity only tightens bounds here: the device would never choose more parts.
void PlannedSchedule::plan_splits(const Problem& problem, int wave, i64 unsplit_items) {
  using schedule::Splitting;
  const int blocks = ceil_div(problem.rows_k, tiling_.columns);
  if (problem.splits > 0 || problem.batch_invariant) {
    most_splits_ = std::max(std::min(problem.splits, blocks), 1);
    splitting_.forced = most_splits_;
    if (most_splits_ > 1) most_split_results_ = checked_items(unsplit_items, most_splits_);
    return;
  }
  // This is training on many short sequences, which shouldn't pay in memory for a rare long one.
  const bool serves = problem.cached() || problem.has(Operand::kPageTable);
  if (!serves && unsplit_items > i64{16} * wave) return;
  const Splitting balanced{0, wave};
  most_splits_ = std::clamp(blocks * tiling_.columns / Splitting::kFewestKeys, 1,
                            ceil_div(Splitting::kWaves * wave, tiling_.heads) + 1);
  if (most_splits_ > 1) {
    splitting_ = balanced;
    most_split_results_ = static_cast<int>(
        std::min<i64>(balanced.most_balanced_results(), unsplit_items * most_splits_));
  }
}

void PlannedSchedule::end_on(int tiles, const Problem& problem) {
  const i64 keys = i64{tiles} * tiling_.rows;
  const i64 queries = std::min<i64>(keys * problem.rows_q / std::max(problem.rows_k, 1), kMaxRows);
  tiling_.cached_columns = std::max(tiling_.cached_columns, static_cast<int>(queries));
}

void PlannedSchedule::keep_order(int distance, int columns) {
  // Only the heads that L2 serves together are interleaved.
  tiling_.cached_columns =
      static_cast<int>(std::min(i64{tiling_.cached_columns}, i64{distance} * columns));
  in_order_ = true;
}

schedule::Schedule PlannedSchedule::bind(const rules::Batch& batch, const Buffers& buffers) const {
  auto* table = table_ ? reinterpret_cast<schedule::Table*>(table_->in(buffers)) : nullptr;
  return {tiling_, batch, policy_.value_or(Policy{}), splitting_, table, in_order_};
}

schedule::Schedule PlannedSchedule::bind_whole_groups(const rules::Batch& batch,
                                                      const Buffers& buffers) const {
  // A table counts no heads, so it serves both.
  schedule::Schedule whole = bind(batch, buffers);
  whole.tiling.heads /= group_parts_;
  whole.policy = Policy::kSingleTile;
  return whole;
}

std::string PlannedSchedule::summary() const {
  const char* name =
      policy_ ? std::ranges::find(kPolicies, *policy_, &NamedPolicy::policy)->name : "stream-K";
  const char* splits = splitting_.forced == 0 ? ", balanced over at most " : ", at most ";
  return concat(tiling_.rows, "x", tiling_.columns, ", ", name, ", ", ctas_, " blocks",
                most_splits_ > 1 ? concat(splits, most_splits_, " splits") : "",
                group_parts_ > 1 ? concat(", groups in ", group_parts_, " parts") : "");
}

}  // namespace foveate::gpu
