// Values that are slow to make, each made once and kept.
#pragma once

#include <map>
#include <mutex>
#include <optional>

namespace foveate::gpu {

template <class Key, class Value>
class OnceMap {
 public:
  // Threads that want the same key wait for the first; other keys go on in parallel. If `make`
  // throws, the next caller tries again.
  template <class Make>
  const Value& get(const Key& key, const Make& make) {
    Slot& slot = slot_of(key);
    const std::scoped_lock lock(slot.mutex);
    if (!slot.value) slot.value.emplace(make());
    return *slot.value;
  }

  // Waits if another thread is making the value.
  bool holds(const Key& key) {
    Slot& slot = slot_of(key);
    const std::scoped_lock lock(slot.mutex);
    return slot.value.has_value();
  }

 private:
  struct Slot {
    std::mutex mutex;
    std::optional<Value> value;
  };

  Slot& slot_of(const Key& key) {
    const std::scoped_lock lock(mutex_);
    return slots_[key];
  }

  std::mutex mutex_;
  std::map<Key, Slot> slots_;
};

}  // namespace foveate::gpu
