// A key tile meets every query head of its group. Where that leaves too few items, each takes a
// part of the group.
#pragma once

#include "schedule/work.hpp"

namespace foveate::schedule {

// Takes the items of a tiling that has `parts` heads for each KV head, and gives them the KV head
// and their part of its group.
template <AnyScheduler Scheduler>
struct GroupPartScheduler {
  Scheduler scheduler;
  int parts;

  FOVEATE_SHARED WorkItem next() {
    WorkItem item = scheduler.next();
    item.split = item.head % parts;
    item.splits = parts;
    item.head /= parts;
    return item;
  }
};

// The members of a group that such an item takes. No part is empty, as there are at most as many.
FOVEATE_SHARED constexpr Range members_of(const WorkItem& item, int group_size) {
  const int each = group_size / item.splits;
  const int longer = group_size % item.splits;
  const int first = item.split * each + lesser(item.split, longer);
  return {first, first + each + (item.split < longer ? 1 : 0)};
}

}  // namespace foveate::schedule
