// Which weights dropout drops. A function of seed, offset, sequence, head, query and key alone, so
// every back end and both passes agree.
#pragma once

#include "rules/portable.hpp"

#ifdef EXP
#define FOVEATE_ROUNDS (EXP & 2 ? 5 : 7)
#else
#define FOVEATE_ROUNDS 7
#endif
namespace foveate::rules {

struct RandomBits {
  u32 first;
  u32 second;
};

// Philox 2x32 (Salmon and others, 2011).
template <int kRounds>
FOVEATE_SHARED constexpr RandomBits philox(RandomBits x, u32 key) {
  for (int round = 0; round < kRounds; ++round) {
    const u64 product = u64{0xD256D193U} * x.first;
    x = {static_cast<u32>(product >> 32U) ^ key ^ x.second, static_cast<u32>(product)};
    key += 0x9E3779B9U;
  }
  return x;
}

struct Dropout {
  static constexpr u32 kSteps = 1U << 16U;

  u32 dropped_steps = 0;  // the rate, in kSteps; below kSteps
  const i64* state = nullptr;

  FOVEATE_SHARED constexpr bool active() const { return dropped_steps != 0; }
  FOVEATE_SHARED constexpr float survivor_scale() const {
    return static_cast<float>(kSteps) / static_cast<float>(kSteps - dropped_steps);
  }

  // Names the draws of one head of one sequence.
  FOVEATE_SHARED constexpr RandomBits stream(int sequence, int head) const {
    RandomBits x{static_cast<u32>(sequence), static_cast<u32>(head)};
    for (int word = 0; word < 4; ++word) {
      x = philox<5>(x, static_cast<u32>(static_cast<u64>(state[word / 2]) >> (word % 2 * 32)));
    }
    return x;
  }

  // One draw serves four weights: two queries 8 apart, with two keys 8 apart. A thread of a tensor
  // core holds all four whether its rows are queries or keys. The stream enters by the counter, so
  // that the round keys are constants.
  FOVEATE_SHARED static constexpr RandomBits draw(RandomBits stream, int query, int key) {
    return philox<FOVEATE_ROUNDS>({stream.first ^ (static_cast<u32>(query) & ~8U),
                                   stream.second ^ (static_cast<u32>(key) & ~8U)},
                                  0);
  }

  // Only bit 3 of `query` and `key` matters here.
  FOVEATE_SHARED constexpr bool keeps(RandomBits drawn, int query, int key) const {
    const u32 word = (query & 8) == 0 ? drawn.first : drawn.second;
    return ((key & 8) == 0 ? word : word << 16U) >= dropped_steps << 16U;
  }
};

}  // namespace foveate::rules
