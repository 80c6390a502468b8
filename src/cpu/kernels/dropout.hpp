// rules::Dropout for a vector of queries at once.
#pragma once

#include "cpu/kernels/lanes.hpp"

namespace foveate::cpu::FOVEATE_TARGET {

struct RandomVectors {
  Bits first;
  Bits second;
};

// rules::Dropout::draw, from the counters on. Even and odd lanes go apart, so that each has 64 bits
// for its product; what gathers in the upper half of a word is never used.
FOVEATE_INLINE RandomVectors draw_each(RandomVectors counters) {
  constexpr int kRounds = 7;
  constexpr u64 kMultiplier = rules::philox<1>({1, 0}, 0).second;
  constexpr u32 kKeyStep = rules::philox<2>({0, 0}, 0).first;
  static_assert(rules::Dropout::draw({1, 2}, 0, 0).first ==
                rules::philox<kRounds>({1, 2}, 0).first);

  Longs first[2] = {as<Longs>(counters.first), as<Longs>(counters.first) >> 32U};
  Longs second[2] = {as<Longs>(counters.second), as<Longs>(counters.second) >> 32U};
  FOVEATE_UNROLL
  for (u32 round = 0; round < kRounds; ++round) {
    const u32 key = round * kKeyStep;
    FOVEATE_UNROLL
    for (int i = 0; i < 2; ++i) {
      const Longs product = multiply_halves(first[i], Longs{} + kMultiplier);
      first[i] = (product >> 32U) ^ (second[i] ^ key);
      second[i] = product;
    }
  }
  const auto joined = [](const Longs* words) {
    return as<Bits>((words[0] & 0xffffffffU) | words[1] << 32U);
  };
  return {joined(first), joined(second)};
}

// A draw serves two queries, and two keys, that are this far apart.
constexpr u32 kDrawSpan = 8;

// Bit i of each lane says whether its query keeps key `key + i`.
FOVEATE_INLINE Bits survivors_of_word(const rules::Dropout& dropout, RandomVectors streams,
                                      Bits queries, u32 key) {
  const u32 least = dropout.dropped_steps;
  Bits kept{};
  for (u32 step = 0; step < ScoreBits::kWord / 2; ++step) {
    const u32 i = step + (step & kDrawSpan);
    const RandomVectors drawn =
        draw_each({streams.first ^ (queries & ~kDrawSpan), streams.second ^ (key + i)});
    const Bits word = (queries & kDrawSpan) == 0 ? drawn.first : drawn.second;
    kept |= as<Bits>(word >> 16U >= least) & 1U << i;
    kept |= as<Bits>((word & 0xffffU) >= least) & 1U << (i + kDrawSpan);
  }
  return kept;
}

[[gnu::noinline, gnu::flatten]] inline void find_survivors(const rules::Dropout& dropout,
                                                           const LaneRules& lanes, Range keys,
                                                           ScoreBits& survivors) {
  u32 queries[kPanel] = {};
  u32 first[kPanel] = {};
  u32 second[kPanel] = {};
  rules::RandomBits stream{};
  for (int row = 0; row < lanes.count; ++row) {
    const Query query = lanes.queries[row];
    if (row == 0 || query.head != lanes.queries[row - 1].head) {
      stream = dropout.stream(lanes.sequence, query.head);
    }
    queries[row] = query.position;
    first[row] = stream.first;
    second[row] = stream.second;
  }
  keys = rounded_out(keys, ScoreBits::kWord);
  for (int key = keys.begin; key < keys.end; key += ScoreBits::kWord) {
    u32 words[kPanel] = {};
    for (int row = 0; row < lanes.count; row += kLanes) {
      const RandomVectors streams{load<Bits>(first + row), load<Bits>(second + row)};
      store(words + row, survivors_of_word(dropout, streams, load<Bits>(queries + row), key));
    }
    survivors.set(lanes, key, words);
  }
}

}  // namespace foveate::cpu::FOVEATE_TARGET
