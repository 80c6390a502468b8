// The keys that a dynamic mask keeps, as one KV head's queries go by.
#pragma once

#include <algorithm>

#include "rules/rank.hpp"

namespace foveate::cpu {

// A heap, with the worst key on top, in memory that the caller provides.
class KeptKeys {
 public:
  struct Key {
    rules::Rank rank;
    int column;  // the caller's own note
  };

  static constexpr int kNone = -1;

  KeptKeys(Key* keys, int& count, int keep) : keys_(keys), count_(&count), keep_(keep) {}

  Key* begin() const { return keys_; }
  Key* end() const { return keys_ + *count_; }

  bool admits(rules::Rank rank) const {
    return !rules::hidden(rank) && (*count_ < keep_ || rank > keys_->rank);
  }

  // Of a key that it admits. Returns the column of the key that has to go, if one has.
  int add(Key key) const {
    int evicted = kNone;
    if (*count_ == keep_) {
      evicted = keys_->column;
      std::pop_heap(begin(), end(), better);
    } else {
      ++*count_;
    }
    end()[-1] = key;
    std::push_heap(begin(), end(), better);
    return evicted;
  }

 private:
  static constexpr auto better = [](const Key& a, const Key& b) { return a.rank > b.rank; };

  Key* keys_;
  int* count_;
  int keep_;
};

}  // namespace foveate::cpu
