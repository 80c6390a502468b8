// Keeps the most recently used plans, for any number of threads.
#pragma once

#include <cstddef>
#include <list>
#include <memory>
#include <mutex>
#include <unordered_map>

#include "core/checked_plan.hpp"

namespace foveate {

class PlanCache {
 public:
  using Entry = std::shared_ptr<const CheckedPlan>;

  PlanCache(std::size_t capacity, Backends backends) : capacity_(capacity), backends_(backends) {}

  // Plans on a miss, without holding the lock: one thread's compile doesn't stall the others.
  Entry get(const Description& description);
  void clear();

 private:
  struct Key {
    const Description* description;
    std::size_t hash;

    bool operator==(const Key& other) const { return *description == *other.description; }
  };

  struct KeyHash {
    std::size_t operator()(const Key& key) const noexcept { return key.hash; }
  };

  // Needs the lock. Null on a miss.
  Entry touch(const Key& key);

  std::size_t capacity_;
  Backends backends_;
  std::mutex mutex_;
  std::list<Entry> newest_first_;
  // Each key points into the plan that it finds.
  std::unordered_map<Key, std::list<Entry>::iterator, KeyHash> index_;
};

}  // namespace foveate
