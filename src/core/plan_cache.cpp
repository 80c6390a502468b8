#include "core/plan_cache.hpp"

namespace foveate {

PlanCache::Entry PlanCache::get(const Description& description) {
  const Key key{&description, description.hash()};
  {
    const std::scoped_lock lock(mutex_);
    if (Entry cached = touch(key)) return cached;
  }

  // The new list node is made apart and spliced in last, so that running out of memory can't
  // leave the list and the index at odds.
  std::list<Entry> fresh{std::make_shared<const CheckedPlan>(description, backends_)};
  Entry plan = fresh.front();
  const std::scoped_lock lock(mutex_);
  if (Entry planned_meanwhile = touch(key)) return planned_meanwhile;
  index_.emplace(Key{&plan->description(), key.hash}, fresh.begin());
  newest_first_.splice(newest_first_.begin(), fresh);
  if (index_.size() > capacity_) {
    const Description& oldest = newest_first_.back()->description();
    index_.erase(Key{&oldest, oldest.hash()});
    newest_first_.pop_back();
  }
  return plan;
}

void PlanCache::clear() {
  const std::scoped_lock lock(mutex_);
  index_.clear();
  newest_first_.clear();
}

PlanCache::Entry PlanCache::touch(const Key& key) {
  const auto found = index_.find(key);
  if (found == index_.end()) return nullptr;
  newest_first_.splice(newest_first_.begin(), newest_first_, found->second);
  return *found->second;
}

}  // namespace foveate
