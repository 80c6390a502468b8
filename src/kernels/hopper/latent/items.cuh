// The latent kernel's items, which come from a step's schedule.
#pragma once

#include "kernels/common/teams.cuh"
#include "kernels/hopper/latent/shared.cuh"

namespace foveate::hopper {

// For a whole warp, a word a lane.
template <class T>
FOVEATE_DEVICE void copy_by_lanes(T& to, const T& from) {
  static_assert(sizeof(T) <= 32 * sizeof(int) && alignof(T) == sizeof(int));
  if (ptx::lane() * sizeof(int) < sizeof(T))
    reinterpret_cast<int*>(&to)[ptx::lane()] = reinterpret_cast<const int*>(&from)[ptx::lane()];
  __syncwarp();
}

// As schedule::Scheduler, for a warp that has too few registers to hold an item. So an item leaves
// without its sequence, which complete() adds once it is in shared memory.
class StepItems {
 public:
  FOVEATE_DEVICE StepItems(Shared& shared, const ForwardParams& params)
      : shared_(shared), params_(params) {}

  FOVEATE_DEVICE schedule::WorkItem next() {
    const schedule::Turns turns = params_.step.turns_of(worker());
    if (turns.cta == schedule::Turns::kNone) return {};
    const u32 before = count_++;
    if (before == 0 && turns.first != nullptr) return {.blocks = 1};
    const u32 ticket = before == 0 ? turns.cta
                       : draws()   ? turns.ctas + draw(before - 1)
                                   : turns.item_in(before);
    kernels::WarpTeam team;
    schedule::WorkItem item =
        schedule::find_item<true>(params_.common.schedule.tiling.with(kConfig.tile()),
                                  *params_.step.table, ticket, entry_, team);
    item.sequence = {};
    if (kPaired && item.blocks == 0 && draws()) shared_.tickets.await_receipts(before);
    return item;
  }

  // The first item is ready in the schedule, and is copied whole.
  FOVEATE_DEVICE void complete(schedule::WorkItem& posted) const {
    const schedule::Step& step = params_.step;
    if (count_ == 1 && worker() < step.multiprocessors) {
      copy_by_lanes(posted, step.first_items[worker()]);
    } else {
      copy_by_lanes(posted.sequence, step.table->entries()[entry_].sequence);
    }
  }

 private:
  FOVEATE_DEVICE bool draws() const {
    return params_.common.schedule.policy == schedule::Policy::kDynamicPersistent;
  }

  FOVEATE_DEVICE u32 draw(u32 drawn) const {
    schedule::Table& table = *params_.common.schedule.table;
    if constexpr (kPaired) return shared_.tickets.draw(table, drawn);
    return ptx::from_lane(ptx::lane() == 0 ? schedule::fetch_add(&table.tickets_drawn, 1U) : 0U, 0);
  }

  Shared& shared_;
  const ForwardParams& params_;
  u32 count_ = 0;
  int entry_ = 0;
};

FOVEATE_DEVICE void serve(Shared& shared, const ForwardParams& params) {
  StepItems items(shared, params);
  shared.work.serve<StepItems&>(items, [&](schedule::WorkItem& posted) { items.complete(posted); });
}

// For a spare warp. Lists each part for the step's last launch, and spares that launch the audit.
FOVEATE_DEVICE void list_parts(Shared& shared, const ForwardParams& params) {
  const schedule::Schedule& schedule = params.common.schedule;
  for (auto work = shared.work.first(); work; work = work.next()) {
    const schedule::WorkItem& item = work.item();
    if (ptx::uniform(item.splits) > 1 && first_row() == 0) {
      const rules::Sequence& listed = item.sequence;
      const bool stale =
          ptx::any_lane(!schedule::is_unchanged(listed, schedule.batch.at(listed.index)));
      const bool lacks_a_page = ptx::any_lane(
          !schedule::has_pages(listed, rules::live_keys(listed, schedule.tiling.band, 0),
                               listed.kv_batch, params.cp_async.pages, ptx::lane(), 32));
      schedule::WorkItem& part = params.split_results.items[item.split_result];
      copy_by_lanes(part, item);
      if ((stale || lacks_a_page) && ptx::lane() == 0) part.sequence.spoil();
    }
    work.release();
  }
}

}  // namespace foveate::hopper
