// Teams on the host, and CTAs that take their turns in a random order.
#pragma once

#include <any>
#include <barrier>
#include <functional>
#include <numeric>
#include <random>
#include <thread>
#include <vector>

#include "schedule/scheduler.hpp"

namespace foveate::schedule {

struct ThreadTeam {
  int index;
  std::vector<std::any>* brought;
  std::barrier<>* meeting;

  int rank() const { return index; }
  int size() const { return static_cast<int>(brought->size()); }
  void sync() const { meeting->arrive_and_wait(); }

  template <class T>
  Sums<T> sums(T value) const {
    const std::vector<T> all = gather(value);
    return {std::accumulate(all.begin(), all.begin() + index, T{}),
            std::accumulate(all.begin(), all.end(), T{})};
  }

  u32 either(u32 bits) const {
    for (const u32 other : gather(bits)) bits |= other;
    return bits;
  }

  int count(bool condition) const { return sums(condition ? 1 : 0).total; }

  template <class T>
  std::vector<T> gather(T value) const {
    (*brought)[index] = value;
    sync();
    std::vector<T> all;
    for (const std::any& each : *brought) all.push_back(std::any_cast<T>(each));
    sync();
    return all;
  }
};

struct Alone {
  static int rank() { return 0; }
  static int size() { return 1; }
  static u32 either(u32 bits) { return bits; }
  static int count(bool condition) { return condition ? 1 : 0; }
};

template <class Body>
void on_team(int threads, Body body) {
  std::barrier meeting(threads);
  std::vector<std::any> brought(threads);
  std::vector<std::jthread> members;
  members.reserve(threads);
  for (int i = 0; i < threads; ++i) {
    members.emplace_back([&, i] {
      ThreadTeam team{i, &brought, &meeting};
      body(team);
    });
  }
}

// Every item that the CTAs get. `scheduler_of(cta)` makes a CTA's `next`.
template <class SchedulerOf>
std::vector<WorkItem> items_of(u32 ctas, std::mt19937& random, SchedulerOf scheduler_of) {
  std::vector<std::function<WorkItem()>> running;
  std::vector<WorkItem> items;
  const auto keep = [&](const WorkItem& item) {
    if (item.blocks > 0) items.push_back(item);
    return item.blocks > 0;
  };
  for (u32 cta = 0; cta < ctas; ++cta) {
    if (!keep(running.emplace_back(scheduler_of(cta))())) running.pop_back();
  }
  while (!running.empty()) {
    const auto pick = running.begin() + static_cast<int>(random() % running.size());
    if (!keep((*pick)())) running.erase(pick);
  }
  return items;
}

}  // namespace foveate::schedule
