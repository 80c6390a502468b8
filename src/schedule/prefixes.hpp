// Finds the groups of a step's short requests whose first keys lie on the same pages.
#pragma once

#include "schedule/step.hpp"

namespace foveate::schedule {

struct Prefixes {
  // Fewer save less than joining their results costs.
  static constexpr int kFewestKeys = 256;
  // The search compares each request with every other.
  static constexpr int kMostRequests = 1024;

  const Step& step;
  const rules::Pages& pages;
  const Tiling& tiling;  // the forward kernel's
  int count;

  // Requires that the requests have their sequences, `units` that are empty unless they are short,
  // and no `shared`. The groups fill at most `most_tiles`.
  template <class Team>
  FOVEATE_SHARED void find(int most_tiles, Team& team) const {
    each(team, [&](Request& request, int) { mark(request); });
    each(team, [&](Request& request, int index) { request.leader = first_marked(index); });
    compare_with_leaders(team);
    each(team, [&](Request& request, int) { request.mark = saving_at(request); });
    each(team, [&](Request& request, int index) {
      if (request.leader == index) gather(index);
    });
    Tally listed{};
    for (int index = team.rank(); index - team.rank() < count; index += team.size()) {
      const int tokens = index < count ? step.requests[index].tokens : 0;
      const int tiles = ceil_div(tokens * tiling.pack, tiling.rows);
      const Sums<Tally> sums = team.sums(Tally{tokens, tiles, 0});
      const Tally before = listed + sums.before;
      if (tokens > 0) {
        step.requests[index].first_token = before.entries;
        if (before.units + tiles > most_tiles) step.requests[index].tokens = 0;
      }
      listed = listed + sums.total;
    }
    team.sync();
    each(team, [&](Request& request, int) { list_tokens(request); });
  }

 private:
  static constexpr int kNone = -1;

  template <class Team, class Visit>
  FOVEATE_SHARED void each(Team& team, Visit visit) const {
    FOVEATE_SHORT_LOOP
    for (int index = team.rank(); index < count; index += team.size())
      visit(step.requests[index], index);
    team.sync();
  }

  // The members of a group have the same page for the last of the fewest keys.
  FOVEATE_SHARED void mark(Request& request) const {
    const rules::Sequence& sequence = request.sequence;
    request.common = sequence.k.length - sequence.q.length;  // all of its queries see these
    const bool may_share =
        !request.units.empty() && sequence.q.length > 0 && request.common >= kFewestKeys;
    request.mark =
        may_share ? pages.page(sequence.kv_batch, pages.place_of(kFewestKeys - 1).column) : kNone;
  }

  FOVEATE_SHARED int first_marked(int index) const {
    const int mark = step.requests[index].mark;
    if (mark < 0) return kNone;
    int first = index;
    for (int other = index - 1; other >= 0; --other)
      first = step.requests[other].mark == mark ? other : first;
    return first;
  }

  // Lowers each follower's `common` to the keys that it has in common with its leader.
  template <class Team>
  FOVEATE_SHARED void compare_with_leaders(Team& team) const {
    constexpr int kLanes = 16;   // for a request
    constexpr int kAtOnce = 16;  // columns, for a lane
    FOVEATE_SHORT_LOOP
    for (int job = team.rank(); job < count * kLanes; job += team.size()) {
      Request& request = step.requests[job / kLanes];
      if (request.leader == kNone || request.leader == job / kLanes) continue;
      const rules::Sequence& own = request.sequence;
      const rules::Sequence& led = step.requests[request.leader].sequence;
      int keys = lesser(own.k.length - own.q.length, led.k.length - led.q.length);
      const int last = pages.place_of(keys - 1).column;
      FOVEATE_SHORT_LOOP
      for (int first = job % kLanes; first <= last && first * pages.size < keys;
           first += kLanes * kAtOnce) {
        for (int i = 0; i < kAtOnce; ++i) {
          const int column = lesser(first + i * kLanes, last);
          const bool same = pages.page(own.kv_batch, column) == pages.page(led.kv_batch, column);
          keys = same ? keys : lesser(keys, column * pages.size);
        }
      }
      fetch_min(&request.common, keys);
    }
    team.sync();
  }

  // The reads that are saved if its group shares as much as this request can, in the fewest keys.
  FOVEATE_SHARED int saving_at(const Request& request) const {
    if (request.leader == kNone) return 0;
    int members = 0;
    for (int other = request.leader; other < count; ++other) {
      members += takes_part(other, request.leader, request.common) ? 1 : 0;
    }
    return static_cast<int>(
        lesser<i64>(i64{members - 1} * (request.common / kFewestKeys), kMaxRows));
  }

  FOVEATE_SHARED bool takes_part(int index, int leader, int keys) const {
    const Request& request = step.requests[index];
    return (request.leader == leader) & (request.common >= keys);
  }

  // Takes the length that saves the most, and the requests that have it.
  FOVEATE_SHARED void gather(int leader) const {
    int saving = 0;
    int keys = 0;
    for (int other = leader; other < count; ++other) {
      const Request& request = step.requests[other];
      const bool better = (request.leader == leader) & (request.mark > saving);
      keys = better ? request.common : keys;
      saving = better ? request.mark : saving;
    }
    if (saving == 0) return;
    int tokens = 0;
    for (int other = leader; other < count; ++other) {
      if (!takes_part(other, leader, keys)) continue;
      Request& request = step.requests[other];
      request.shared = keys;
      request.token = tokens;
      tokens += request.sequence.q.span;
    }
    step.requests[leader].tokens = tokens;
  }

  FOVEATE_SHARED void list_tokens(Request& request) const {
    if (request.shared == 0) return;
    const Request& leader = step.requests[request.leader];
    if (leader.tokens == 0) {
      request.shared = 0;
      return;
    }
    const rules::Sequence& sequence = request.sequence;
    FOVEATE_SHORT_LOOP
    for (int i = 0; i < sequence.q.span; ++i) {
      step.tokens[leader.first_token + request.token + i] = {sequence.batch, sequence.q.start + i};
    }
  }
};

}  // namespace foveate::schedule
