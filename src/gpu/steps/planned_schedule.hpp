// The host's side of scheduling: a kernel's policy and grid.
#pragma once

#include <optional>
#include <string>

#include "gpu/steps/plan.hpp"
#include "schedule/scheduler.hpp"

namespace foveate::gpu {

class PlannedSchedule {
 public:
  PlannedSchedule() = default;
  // `asked` may be automatic. A multiprocessor runs `resident` of the kernel's CTAs at once. A tile
  // of keys has an item for each of `group_parts` of its query group.
  PlannedSchedule(GpuPlan& plan, const schedule::TileShape& shape, foveate_schedule asked,
                  int resident = 1, int group_parts = 1);

  // For a problem that suits_stream_k(). A `wave` is the CTAs that the GPU runs at once.
  static PlannedSchedule in_stream_k(const Problem& problem, const schedule::Tiling& tiling,
                                     int wave);

  // For the kernel that takes its items from a schedule::Step, which keeps at most `most_results`
  // when it balances. Without `tickets`, the items had better be few and alike.
  static PlannedSchedule in_step(const Problem& problem, const DeviceInfo& device,
                                 const schedule::TileShape& shape, int most_results, bool tickets);

  // 0 when there is nothing to write.
  unsigned ctas() const { return ctas_; }
  const schedule::Tiling& tiling() const { return tiling_; }
  int most_splits() const { return most_splits_; }
  int forced_splits() const { return splitting_.forced; }
  // The most partial results that a run can make.
  int most_split_results() const { return most_split_results_; }
  bool draws_tickets() const { return policy_ == schedule::Policy::kDynamicPersistent; }
  // For tiles of keys. The heads that go together at the end have at least about this many.
  void end_on(int tiles, const Problem& problem);
  // For a dense batch whose CTAs draw tickets for several tiles a head, each streaming `columns`.
  // Items then start in order, and each head's before those of the head `distance` further on.
  void keep_order(int distance, int columns);
  schedule::Schedule bind(const rules::Batch& batch, const Buffers& buffers) const;
  // For a kernel that goes with this one, and has a CTA for each tile of a whole group.
  schedule::Schedule bind_whole_groups(const rules::Batch& batch, const Buffers& buffers) const;
  unsigned whole_group_ctas() const { return whole_group_ctas_; }
  std::string summary() const;

 private:
  void plan_splits(const Problem& problem, int wave, i64 unsplit_items);

  schedule::Tiling tiling_{};
  schedule::Splitting splitting_;
  int most_splits_ = 1;
  int most_split_results_ = 0;
  std::optional<schedule::Policy> policy_;  // none if the kernel runs StreamK, not a Scheduler
  unsigned ctas_ = 0;
  int group_parts_ = 1;
  unsigned whole_group_ctas_ = 0;
  bool in_order_ = false;
  std::optional<Reserved<char>> table_;
};

schedule::Tiling tiling_for(const Problem& problem, const DeviceInfo& device,
                            const schedule::TileShape& shape);

// The most rows that a sequence can have for one head, where tiles pack a query group.
i64 most_packed_rows(const Problem& problem);

// Whether the caller leaves the schedule free, and stream-K can number the batch's blocks of at
// least `columns`, in tiles of `rows`.
bool allows_stream_k(const Problem& problem, int rows, int columns);
// And the batch is dense, and each sequence has one tile.
bool suits_stream_k(const Problem& problem, int rows, int columns);

// `count` work items, or an error if a GPU can't number them.
int checked_items(i64 count, i64 times);

}  // namespace foveate::gpu
