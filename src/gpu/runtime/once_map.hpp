// Values that are slow to make, each made once and kept.
#pragma once

#include <functional>
#include <map>

#include "problem/fork.hpp"

namespace foveate::gpu {

template <class Key, class Value>
class OnceMap {
 public:
  OnceMap() = default;
  OnceMap(const OnceMap&) = delete;
  OnceMap& operator=(const OnceMap&) = delete;
  ~OnceMap() {
    for (const auto& [key, slot] : slots_) delete slot.made();
  }

  // Threads that want the same key wait for the first; other keys go on in parallel. If `make`
  // throws, the next caller tries again.
  template <class Make>
  const Value& get(const Key& key, const Make& make) {
    return slot_of(key).get(make);
  }

  // Null until the value is made. `key` may be anything that compares with a Key, to spare a copy.
  template <class Like>
  const Value* find(const Like& key) {
    const std::scoped_lock lock(state_mutex());
    const auto found = slots_.find(key);
    return found == slots_.end() ? nullptr : found->second.made();
  }

 private:
  Once<Value>& slot_of(const Key& key) {
    const std::scoped_lock lock(state_mutex());
    return slots_[key];
  }

  std::map<Key, Once<Value>, std::less<>> slots_;
};

}  // namespace foveate::gpu
